//! What a pass read decides when it runs again.

use std::time::Duration;

use trueup::{Key, Scope};
use trueup_test::Request;

use crate::stage::*;

fn naming(name: &str, other: &str) -> Widget {
    let mut widget = widget(name, "");
    widget.spec.other = Some(other.into());
    widget
}

fn other(widget: &Widget) -> &str {
    widget.spec.other.as_deref().unwrap_or_default()
}

fn following(journal: Journal) -> Controller<Script> {
    reading(move |widget, cx| {
        journal.note(widget, format!("saw {}", text_or_nothing(cx.get(other(widget))?)));
        tracing::info!("looked");
        Ok(())
    })
}

#[tokio::test]
async fn an_object_wakes_exactly_the_primaries_that_last_asked_for_it() {
    let (ns, journal) = stage().await;
    ns.create(&config_map("shared", "one")).await;
    create_all(&ns, [naming("a", "shared"), naming("b", "shared"), naming("c", "late")]).await;
    let operator = run(&ns, move || following(journal).reads::<ConfigMap>()).await;
    journal.expect(&operator, &["a saw one", "b saw one", "c saw nothing"]).await;

    ns.create(&config_map("unrelated", "noise")).await;
    set_text(&ns, "shared", "two").await;
    journal.expect(&operator, &["a saw two", "b saw two"]).await;
    operator.wait_log(&format!("woken_by=read ConfigMap {}/shared", ns.name())).await;

    ns.create(&config_map("late", "here")).await;
    journal.expect(&operator, &["c saw here"]).await;

    edit(&ns, "a", json!({"other": "late"})).await;
    journal.expect(&operator, &["a saw here"]).await;
    ns.delete::<ConfigMap>("shared").await;
    journal.expect(&operator, &["b saw nothing"]).await;
    assert_eq!(operator.proxy().requests(Match::get("configmaps")).len(), 0);
}

#[tokio::test]
async fn a_missing_input_is_waited_for_and_an_early_failure_forgets_no_read() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            journal.note(widget, "ran");
            if widget.spec.on {
                return Err(Failure::terminal("switched on"));
            }
            cx.require::<ConfigMap>("theme")?;
            Ok(())
        });
        controller.reads::<ConfigMap>().backoff(SOON, SOON)
    };
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "")).await;
    assert_eq!(unready(&ns, "w", "Missing").await, format!("ConfigMap {}/theme does not exist", ns.name()));
    journal.expect(&operator, &["w ran"]).await;

    ns.create(&config_map("theme", "one")).await;
    ns.wait_ready::<Widget>("w").await;
    edit(&ns, "w", json!({"on": true})).await;
    journal.expect(&operator, &["w ran", "w ran"]).await;
    set_text(&ns, "theme", "two").await;
    journal.expect(&operator, &["w ran"]).await;
}

#[tokio::test]
async fn a_list_is_woken_by_what_enters_or_leaves_it_and_by_nothing_else() {
    let (ns, journal) = stage().await;
    let primaries = ["all", "label-a", "label-b", "index-a", "index-b", "index-c", "unlabelled"];
    create_all(&ns, primaries.map(|name| widget(name, ""))).await;
    ns.create(&labelled(config_map("m", "a,b"), "for", "a")).await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            let all = Query::<ConfigMap>::all();
            let query = match widget.name_any().split_once('-') {
                Some(("label", key)) => all.local().label("for", key),
                Some((_, key)) => all.index("targets", key),
                None if widget.name_any() == "all" => all,
                None => all.labels("!for"),
            };
            journal.note(widget, names(&cx.list(query)?));
            Ok(())
        });
        let targets = |map: &ConfigMap| text_of(map).split(',').map(String::from).collect::<Vec<_>>();
        controller.reads_with(Watch::new().index("targets", targets))
    };
    let operator = run(&ns, controller).await;
    let first = ["all [m]", "label-a [m]", "label-b []", "index-a [m]", "index-b [m]", "index-c []", "unlabelled []"];
    journal.expect(&operator, &first).await;

    set_text(&ns, "m", "c").await;
    journal.expect(&operator, &["all [m]", "label-a [m]", "index-a []", "index-b []", "index-c [m]"]).await;
    ns.patch::<ConfigMap>("m", json!({"metadata": {"labels": {"for": "b"}}})).await;
    journal.expect(&operator, &["all [m]", "label-a []", "label-b [m]", "index-c [m]"]).await;
    ns.create(&config_map("n", "a")).await;
    journal.expect(&operator, &["all [m n]", "index-a [n]", "unlabelled [n]"]).await;
    ns.delete::<ConfigMap>("m").await;
    journal.expect(&operator, &["all [n]", "label-b []", "index-c []"]).await;
}

#[tokio::test]
async fn on_demand_fetches_only_the_bodies_that_are_read_and_many_in_one_request() {
    let (ns, journal) = stage().await;
    create_all(&ns, (0..25).map(|n| secret(&format!("s{n}"), "Opaque", "one"))).await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            let secrets = match &widget.spec.other {
                Some(name) => vec![cx.require::<Secret>(name)?],
                None => cx.list(Query::all())?,
            };
            let text = |secret: &Secret| secret.data.as_ref().unwrap()["text"].0.clone();
            journal.note(widget, format!("{} {}", secrets.len(), String::from_utf8(text(&secrets[0]))?));
            Ok(())
        });
        controller.reads_with(Watch::<Secret>::new().on_demand())
    };
    let operator = run(&ns, controller).await;
    let with_bodies = || {
        let whole = |request: &Request| !request.headers["accept"].to_str().unwrap().contains("PartialObjectMetadata");
        let requests = operator.proxy().requests(Match::resource("secrets").when(whole));
        requests.iter().map(ToString::to_string).collect::<Vec<_>>()
    };

    ns.create(&naming("w", "s0")).await;
    journal.expect(&operator, &["w 1 one"]).await;
    for name in ["s1", "s0"] {
        ns.patch::<Secret>(name, json!({"stringData": {"text": "two"}})).await;
    }
    journal.expect(&operator, &["w 1 two"]).await;
    assert_eq!(with_bodies(), ["get secrets s0"; 2]);
    // The wait for a body shows nowhere.
    expect_writes(&operator, &["patch widgets/status w"]).await;

    ns.create(&widget("all", "")).await;
    journal.wait("all 25 two").await;
    assert_eq!(with_bodies(), ["list secrets"]);
}

#[tokio::test]
async fn a_filter_narrows_the_updates_of_a_read_kind_and_a_selector_its_objects() {
    let (ns, journal) = stage().await;
    create_all(&ns, [labelled(config_map("m", "one"), "theme", "yes"), config_map("plain", "one")]).await;
    create_all(&ns, [naming("a", "m"), naming("b", "plain")]).await;
    let watch = || Watch::<ConfigMap>::new().labels("theme").wake_when(|_, new| text_of(new) != "draft");
    let operator = run(&ns, move || following(journal).reads_with(watch())).await;
    journal.expect(&operator, &["a saw one", "b saw nothing"]).await;

    set_text(&ns, "plain", "two").await;
    set_text(&ns, "m", "draft").await;
    journal.expect(&operator, &[]).await;
    set_text(&ns, "m", "two").await;
    journal.expect(&operator, &["a saw two"]).await;
    ns.delete::<ConfigMap>("m").await;
    journal.expect(&operator, &["a saw nothing"]).await;
}

#[tokio::test]
async fn the_first_pass_sees_full_caches_and_overlapping_declarations_give_one_copy() {
    let (ns, journal) = stage().await;
    let next_door = ns.sibling(&[]).await;
    ns.create(&secret("here", "Opaque", "")).await;
    next_door.create(&secret("there", "Opaque", "")).await;
    ns.create(&widget("w", "")).await;
    let proxy = ns.proxy();
    proxy.always(Match::list("secrets"), Fault::DelayResponse(Duration::from_millis(300)));
    let both = leak([ns.name().to_owned(), next_door.name().to_owned()]);
    let controller = move || {
        let controller = reading(move |widget, cx| {
            journal.note(widget, "ran");
            let there = cx.require::<Secret>(Key::new("there").in_namespace(&both[1]))?;
            let (all, local) = (cx.list(Query::<Secret>::all())?, cx.list(Query::<Secret>::all().local())?);
            journal.note(widget, format!("{} {} {:?}", all.len(), names(&local), there.labels().get("v")));
            Ok(())
        });
        controller.reads::<Secret>().reads_with(Watch::<Secret>::new().scope(Scope::namespaces(both))).owns::<Secret>()
    };
    let running = TestOperator::start(proxy, move || operator(controller()));
    journal.expect(&running, &["w ran", "w 2 [here] None"]).await;

    next_door.patch::<Secret>("there", json!({"metadata": {"labels": {"v": "2"}}})).await;
    journal.expect(&running, &["w ran", "w 2 [here] Some(\"2\")"]).await;
    let watches = running.proxy().open_watches();
    assert_eq!(watches.iter().filter(|watch| watch.resource == "secrets").count(), 2, "one for each namespace");
}
