//! Which namespaces are watched: by label, predicate, ConfigMap and handle, for an operator, a controller or a kind.

use trueup_test::Launcher;

use crate::stage::*;

#[tokio::test]
async fn selectors_take_kubectls_syntax_and_pick_out_a_hierarchical_subtree() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let depth = format!("{}.tree.hnc.x-k8s.io/depth", home.name());
    let tree: [(_, &[_]); 4] = [
        ("root", &[(&*depth, "0")]),
        ("child", &[(&depth, "1"), ("tier", "gold")]),
        ("leaf", &[(&depth, "2"), ("tier", "tin")]),
        ("stranger", &[("other.tree.hnc.x-k8s.io/depth", "1"), ("tier", "gold")]),
    ];
    for (name, labels) in tree {
        home.sibling(labels).await.create(&widget(name, "")).await;
    }
    let noted = journal.clone();
    let operator = home.run(launcher(Scope::labelled(&depth), move || operator(noted.inventory()))).await;
    journal.wait_last("child leaf root").await;

    for (selector, expected) in [
        ("DEPTH>0", "child leaf"),
        ("DEPTH<2", "child root"),
        ("DEPTH in (0, 2)", "leaf root"),
        ("DEPTH,!tier", "root"),
        ("DEPTH, tier notin (gold,silver)", "leaf root"),
        ("DEPTH!=2,tier==gold,DEPTH", "child"),
        ("DEPTH=7", ""),
    ] {
        operator.handle().set_scope(Scope::labelled(selector.replace("DEPTH", &depth))).unwrap();
        journal.wait_last(expected).await;
    }
    wait_watched(&operator, "widgets", &[]).await;
}

#[tokio::test]
async fn a_selector_that_matches_nothing_watches_nothing_and_a_malformed_one_is_refused() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    home.create(&widget("w", "")).await;
    let noted = journal.clone();
    let running = home.run(launcher(team(&home), move || operator(noted.inventory()).controller(copier()))).await;
    journal.wait_last("").await;
    assert_eq!(running.proxy().requests(Match::resource("widgets")).len(), 0);

    for (selector, cause) in [("team in (a", "parentheses"), ("team=a,", "malformed"), (" ", "empty")] {
        let refused = TestOperator::start(home.proxy(), launcher(Scope::labelled(selector), || operator(copier())));
        let at_start = refused.failure().await;
        assert!(at_start.contains(cause), "{at_start}");
        assert_eq!(running.handle().set_scope(Scope::labelled(selector)).unwrap_err().to_string(), at_start);
    }

    home.set_label("team", Some(home.name())).await;
    home.wait_ready::<Widget>("w").await;
}

#[tokio::test]
async fn a_predicate_sees_annotations() {
    let home = PLANE.namespace().await;
    let (ns, owner) = (home.sibling(&[]).await, home.name().to_owned());
    let scope = Scope::matching(move |namespace| namespace.annotations().get("served-by") == Some(&owner));
    let operator = home.run(launcher(scope, || operator(copier()))).await;
    ns.create(&widget("w", "")).await;

    let annotate = |value: Value| ns.patch::<Namespace>(ns.name(), json!({"metadata": {"annotations": value}}));
    annotate(json!({"served-by": home.name()})).await;
    ns.wait_ready::<Widget>("w").await;
    wait_watched(&operator, "widgets", &[&ns]).await;
    annotate(json!({"served-by": "another"})).await;
    wait_watched(&operator, "widgets", &[]).await;
}

#[tokio::test]
async fn a_config_map_lists_the_namespaces() {
    let home = PLANE.namespace().await;
    let (a, b) = (home.sibling(&[]).await, home.sibling(&[]).await);
    let operator = home.run(launcher(Scope::from_config_map("scope", "text"), || operator(copier()))).await;
    assert_eq!(operator.proxy().requests(Match::resource("widgets")).len(), 0, "while it is missing there are none");

    home.apply(&config_map("scope", &format!("{}, Not/A/Name # {}", a.name(), b.name()))).await;
    a.create(&widget("w", "")).await;
    a.wait_ready::<Widget>("w").await;
    wait_watched(&operator, "widgets", &[&a]).await;
    operator.wait_log("\"Not/A/Name\" in the ConfigMap").await;

    home.apply(&config_map("scope", b.name())).await;
    wait_watched(&operator, "widgets", &[&b]).await;
    home.delete::<ConfigMap>("scope").await;
    wait_watched(&operator, "widgets", &[]).await;
}

#[tokio::test]
async fn the_handle_changes_the_scope_without_making_a_standby_act() {
    let home = PLANE.namespace().await;
    let (old, new) = (home.sibling(&[]).await, home.sibling(&[]).await);
    let replica = |journal: &Journal| {
        let (journal, scope) = (journal.clone(), only(&[&old]));
        Launcher::custom(move |namespace| operator(journal.roll_call()).namespace(namespace).scope(scope.clone()))
    };
    let (led, stood_by) = (Journal::default(), Journal::default());
    let leader = home.run(replica(&led)).await;
    old.create(&widget("old", "")).await;
    led.wait_any("old").await;
    let standby = home.run(replica(&stood_by)).await;
    new.create(&widget("new", "")).await;

    for replica in [&standby, &leader] {
        replica.handle().set_scope(only(&[&new])).unwrap();
        wait_watched(replica, "widgets", &[&new]).await;
    }
    new.wait_ready::<Widget>("new").await;
    standby.proxy().assert_no_writes().await;
    assert_eq!(stood_by.entries(), [""; 0]);

    leader.stop().await;
    stood_by.wait_any("new").await;
    assert!(!stood_by.entries().contains(&"old".into()));
}

#[tokio::test]
async fn a_controller_or_one_kind_has_a_scope_of_its_own() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let (usual, special, vault) = (member(&home).await, home.sibling(&[]).await, home.sibling(&[]).await);
    let (noted, special_scope, vault_scope) = (journal.clone(), only(&[&special]), only(&[&vault]));
    let operator = home
        .run(launcher(team(&home), move || {
            let look = |cx: &Context<()>| {
                Ok(names(&cx.list(Query::<Widget>::all())?) + " " + &names(&cx.list(Query::<Secret>::all())?))
            };
            let secrets = Watch::<Secret>::new().scope(vault_scope.clone());
            operator(noted.survey(look).reads::<Widget>().reads_with(secrets))
                .controller(copier().scope(special_scope.clone()))
        }))
        .await;

    for (ns, name) in [(&usual, "usual"), (&special, "special"), (&vault, "vault")] {
        ns.create(&widget(name, "")).await;
        ns.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}})).await;
    }
    journal.wait_last("usual vault").await;
    special.wait_ready::<Widget>("special").await;
    wait_watched(&operator, "widgets", &[&usual, &special]).await;
    wait_watched(&operator, "secrets", &[&vault]).await;
    assert!(!usual.exists::<ConfigMap>("usual").await);
}

#[tokio::test]
async fn rights_in_each_namespace_suffice_and_a_forbidden_one_holds_back_no_other() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let (open, shut, identity) = (member(&home).await, member(&home).await, home.identity("operator").await);
    let rights = || [rule("", &["configmaps", "events"], &["*"]), rule("example.com", &["*"], &["*"])];
    identity.grant_cluster_wide([rule("", &["namespaces"], &["list", "watch"])]).await;
    identity.grant(rights()).await;
    identity.grant_in(&open, rights()).await;
    open.create(&widget("open", "")).await;
    shut.create(&widget("shut", "")).await;
    let noted = journal.clone();
    let build = move || operator(noted.inventory()).controller(copier());
    let operator = TestOperator::start(identity.proxy(), launcher(team(&home), build));

    open.wait_ready::<Widget>("open").await;
    journal.wait_last("open").await;
    operator.wait_log(&format!("forbidden to list Widget in the namespace {}", shut.name())).await;
    let report = health(&operator);
    assert_eq!((&report["degraded"], &report["watches"][0]["namespace"]), (&json!(true), &json!(shut.name())));

    identity.grant_in(&shut, rights()).await;
    shut.wait_ready::<Widget>("shut").await;
    journal.wait_last("open shut").await;
    eventually("it is healthy", async || health(&operator)["degraded"] == false).await;
}

#[tokio::test]
async fn a_forbidden_watch_of_the_whole_cluster_does_not_take_the_place_of_an_allowed_one() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let identity = ns.identity("operator").await;
    identity.grant([rule("", &["configmaps", "events"], &["*"]), rule("example.com", &["*"], &["*"])]).await;
    let noted = journal.clone();
    let build = move || {
        let look = |cx: &Context<()>| Ok(names(&cx.list(Query::<Widget>::all().local())?));
        operator(noted.survey(look).reads::<Widget>().scope(Scope::cluster())).controller(copier())
    };
    let operator = TestOperator::start(identity.proxy(), launcher(Scope::own_namespace(), build));
    ns.create(&widget("w", "")).await;
    ns.wait_ready::<Widget>("w").await;

    identity.grant_cluster_wide([rule("example.com", &["widgets"], &["list", "watch"])]).await;
    journal.wait_last("w").await;
    wait_watches(&operator, Match::watch("widgets").in_namespace(ns.name()), 0).await;
    edit(&ns, "w", json!({"text": "shared"})).await;
    wait_text(&ns, "w", "shared").await;
}
