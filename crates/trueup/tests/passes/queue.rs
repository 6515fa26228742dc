//! Who runs when: concurrency, coalescing, fairness, and the rate limit.

use std::time::{Duration, Instant};

use trueup::Trigger;

use crate::stage::*;

#[tokio::test]
async fn passes_run_side_by_side_but_one_for_each_primary_and_changes_meanwhile_coalesce() {
    let ((ns, journal), latch, witness) = (stage().await, Latch::new_shut(), Journal::new());
    let controller = move || {
        writing(move |widget, _| {
            journal.note(widget, widget.spec.count);
            latch.pass().map(Ok).boxed()
        })
    };
    let witnessing = <Script>::sync(move |widget, _| {
        witness.note(widget, widget.spec.count);
        Ok(())
    });
    let operator = ns
        .run(move || operator(controller().concurrency(3)).controller(Controller::new("witness", witnessing.clone())))
        .await;
    ns.create(&widget("a", "")).await;
    journal.wait("a 0").await;
    for count in 1..=5 {
        edit(&ns, "a", json!({"count": count})).await;
    }
    for name in ["b", "c", "d"] {
        ns.create(&widget(name, "")).await;
    }
    witness.wait("d 0").await;
    journal.expect(&operator, &["a 0", "b 0", "c 0"]).await;

    latch.open();
    journal.expect(&operator, &["a 5", "d 0"]).await;
}

#[tokio::test]
async fn fresh_changes_go_before_the_backlog_which_still_gets_its_share() {
    let ((ns, journal), latch, witness) = (stage().await, Latch::new_shut(), Journal::new());
    create_all(&ns, (0..60).map(|n| widget(&format!("old-{n:02}"), ""))).await;
    let running = run(&ns, || widgets(Script::idle())).await;
    eventually("all are ready", async || ns.list::<Widget>().await.iter().all(|old| old.status.is_some())).await;
    running.kill();
    edit(&ns, "old-30", json!({"count": 1})).await;

    let trigger = leak(Trigger::new());
    let controller = move || {
        let controller = writing(move |widget, _| {
            journal.note(widget, "ran");
            if widget.spec.text == "busy" && journal.count("old-59 ran") == 0 {
                trigger.wake(&widget.namespace().unwrap(), &widget.name_any());
            }
            latch.pass().map(Ok).boxed()
        });
        controller.concurrency(1).trigger(trigger)
    };
    let witnessing = move || Controller::new("witness", noting::<Widget>(witness, "ran"));
    running.restart_as(move || operator(controller()).controller(witnessing())).await;
    journal.expect(&running, &["old-30 ran"]).await;

    // From here on the fresh lane is never empty.
    for (name, text) in [("new", ""), ("busy-1", "busy"), ("busy-2", "busy"), ("busy-3", "busy")] {
        ns.create(&widget(name, text)).await;
    }
    witness.wait("busy-3 ran").await;
    latch.open();
    journal.wait("old-59 ran").await;
    let order = journal.lines();
    let place = |line| order.iter().position(|noted| noted == line).unwrap();
    assert!(place("new ran") <= 1, "{order:?}");
    assert!((2 * 59..=4 * 59).contains(&place("old-59 ran")), "{order:?}");
}

#[tokio::test]
async fn a_rate_limit_delays_the_passes_of_one_primary_and_loses_none() {
    let ((ns, journal), period) = (stage().await, Duration::from_millis(400));
    let eager = move |name| {
        let script = <Script>::sync(move |widget, cx| {
            journal.note(widget, name);
            cx.requeue_after(Duration::ZERO);
            Ok(())
        });
        Controller::new(name, script)
    };
    let both = move || operator(eager("hourly").rate_limit(2, NEVER)).controller(eager("often").rate_limit(2, period));
    let _operator = ns.run(both).await;
    let began = Instant::now();
    ns.create(&widget("a", "")).await;
    eventually("a third period has begun", async || journal.count("a often") >= 5).await;
    assert!(began.elapsed() >= 2 * period);

    ns.create(&widget("b", "")).await;
    journal.wait("b hourly").await;
    assert_eq!(journal.count("a hourly"), 2);
}
