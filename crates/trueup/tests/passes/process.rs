//! Several controllers in one process, and steering it through its handle.

use trueup::Scope;

use crate::stage::*;

fn watches(proxy: &trueup_test::Proxy, resource: &str) -> usize {
    proxy.open_watches().iter().filter(|watch| watch.resource == resource).count()
}

#[tokio::test]
async fn an_embedded_operator_gains_and_loses_controllers_which_share_its_watches() {
    struct Greeting(&'static str);

    let (ns, journal) = stage().await;
    let proxy = ns.proxy();
    ns.create(&widget("w", "")).await;
    let greeting = move |name: &'static str| {
        let script = <Script>::sync(move |widget, cx| {
            journal.note(widget, format!("{} {name} {}", cx.shared::<Greeting>()?.0, widget.spec.count));
            Ok(())
        });
        Controller::new(name, script)
    };
    let embedded = operator(greeting("first")).setup(async { Ok(Greeting("hello")) }).config(proxy.config());
    let handle = embedded.scope(Scope::namespaces([ns.name()])).leader_election(false).start().await.unwrap();
    handle.ready().await;
    journal.wait("w hello first 0").await;

    handle.add_controller(greeting("second").reads::<Secret>()).unwrap();
    let refusal = handle.add_controller(greeting("second")).unwrap_err().to_string();
    assert!(refusal.contains("give each its own name"), "{refusal}");
    journal.wait("w hello second 0").await;
    assert_eq!([watches(&proxy, "widgets"), watches(&proxy, "secrets")], [1, 1]);

    assert!(handle.remove_controller("second").await);
    assert!(!handle.remove_controller("second").await);
    eventually("the watch that only it used has ended", async || watches(&proxy, "secrets") == 0).await;
    edit(&ns, "w", json!({"count": 1})).await;
    journal.wait("w hello first 1").await;
    assert_eq!(journal.count("w hello second 1"), 0);

    handle.add_controller(greeting("second")).unwrap();
    journal.wait("w hello second 1").await;
    handle.stop().await;
    eventually("no watch is left", async || proxy.open_watches().is_empty()).await;
    assert!(handle.add_controller(greeting("third")).is_err());
}

#[tokio::test]
async fn removing_a_controller_lets_its_running_pass_end_and_leaves_its_objects() {
    let ((ns, journal), latch) = (stage().await, Latch::new_shut());
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                journal.note(widget, "began");
                latch.pass().await;
                cx.apply(config_map("child", "")).await?;
                Ok(())
            }
            .boxed()
        });
        controller.owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "")).await;
    journal.wait("w began").await;

    let handle = operator.handle();
    let mut removal = std::pin::pin!(handle.remove_controller("widgets"));
    assert_eq!(removal.as_mut().now_or_never(), None);
    latch.open();
    assert!(removal.await);
    assert!(ns.exists::<ConfigMap>("child").await && ns.get::<Widget>("w").await.status.is_some());
}

#[tokio::test]
async fn no_wake_up_is_lost_when_a_new_controller_brings_a_wider_watch() {
    let (ns, journal) = stage().await;
    create_all(&ns, [widget("lister", ""), widget("owner", "")]).await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                match &*widget.name_any() {
                    "owner" => _ = cx.apply(secret("child", "Opaque", "")).await?,
                    _ => journal.note(widget, names(&cx.list(Query::<Secret>::all().local().label("team", "red"))?)),
                }
                Ok(())
            }
            .boxed()
        });
        controller.reads_with(Watch::<Secret>::new().labels("team")).owns::<Secret>()
    };
    let operator = run(&ns, controller).await;
    ns.wait_ready::<Widget>("owner").await;
    journal.wait("lister []").await;

    let listing = operator.proxy().once(Match::list("secrets"), Fault::HoldRequest);
    operator.handle().add_controller(Controller::new("wide", <Script>::idle()).reads::<Secret>()).unwrap();
    listing.hit().await;
    ns.delete::<Secret>("child").await;
    listing.lift();
    ns.wait_for::<Secret>("child").await;
    eventually("one watch serves all", async || watches(operator.proxy(), "secrets") == 1).await;

    ns.create(&labelled(secret("late", "Opaque", ""), "team", "red")).await;
    journal.wait("lister [late]").await;
}

#[tokio::test]
async fn a_wider_watch_that_is_slow_to_take_over_the_ledger_is_no_failure() {
    let (ns, journal) = stage().await;
    ns.create(&widget("owner", "one")).await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                journal.note(widget, format_args!("{} in attempt {}", widget.spec.text, cx.attempt()));
                cx.apply(secret(&widget.spec.text, "Opaque", "")).await?;
                Ok(())
            }
            .boxed()
        });
        controller.owns::<Secret>()
    };
    let operator = run(&ns, controller).await;
    ns.wait_ready::<Widget>("owner").await;
    operator.proxy().take_writes().await;

    let listing = operator.proxy().once(Match::list("configmaps"), Fault::HoldRequest);
    operator.handle().add_controller(Controller::new("wide", <Script>::idle()).reads::<ConfigMap>()).unwrap();
    listing.hit().await;
    ns.patch::<Widget>("owner", json!({"spec": {"text": "two"}})).await;
    eventually("it has waited for long", async || journal.count("owner two in attempt 1") > 7).await;
    assert_eq!(operator.proxy().writes().len(), 0);
    listing.lift();
    ns.wait_for::<Secret>("two").await;
}
