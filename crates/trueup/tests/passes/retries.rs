//! When a pass runs again without a change: backoff, timers, and what a failure may not do to others.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

use crate::stage::*;

fn failing(journal: Journal, healed: Latch) -> Controller<Script> {
    reading(move |widget, cx| {
        journal.note(widget, format!("attempt {}", cx.attempt()));
        if healed.is_open() { Ok(()) } else { Err("the service is down".into()) }
    })
}

#[tokio::test]
async fn a_failure_is_retried_ever_more_slowly_up_to_a_cap_and_for_ever() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let operator = run(&ns, move || failing(journal, healed).backoff(SOON / 10, SOON * 4)).await;
    let began = Instant::now();
    ns.create(&widget("w", "")).await;
    assert_eq!(unready(&ns, "w", "Failed").await, "the service is down");
    journal.wait("w attempt 25").await;
    assert!(began.elapsed() >= Duration::from_millis(1 + 2 + 4 + 8 + 16 + 32 + 18 * 40));
    expect_writes(&operator, &["patch widgets/status w"]).await;

    healed.open();
    ns.wait_ready::<Widget>("w").await;
    journal.take();
    annotate(&ns, "w", "again", Some("")).await;
    journal.expect(&operator, &["w attempt 1"]).await;
}

#[tokio::test]
async fn neither_a_new_error_in_the_status_nor_an_event_defeats_backoff() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            journal.note(widget, format!("attempt {}", cx.attempt()));
            Err(format!("request {} failed", fastrand::u64(..)).into())
        });
        controller.backoff(NEVER, NEVER).max_attempts(2)
    };
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "")).await;
    unready(&ns, "w", "Failed").await;
    journal.expect(&operator, &["w attempt 1"]).await;
    let since = condition(&ns.get("w").await, "Ready").unwrap().last_transition_time;

    for value in ["1", "2", "3"] {
        annotate(&ns, "w", "poke", Some(value)).await;
        journal.expect(&operator, &["w attempt 1"]).await;
    }
    eventually("the clock has moved", async || Timestamp::now().as_second() > since.0.as_second()).await;
    edit(&ns, "w", json!({"count": 1})).await;
    unready(&ns, "w", "Failed").await;
    assert_eq!(condition(&ns.get("w").await, "Ready").unwrap().last_transition_time, since);
}

#[tokio::test]
async fn retries_can_be_capped_and_a_new_spec_starts_them_over() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let operator = run(&ns, move || failing(journal, healed).backoff(SOON, SOON).max_attempts(3)).await;
    ns.create(&widget("w", "")).await;
    for count in 1..=2 {
        let message = ns.wait_condition::<Widget>("w", "Stalled", "True").await;
        assert_eq!(message, "gave up after 3 attempts: the service is down");
        journal.expect(&operator, &["w attempt 1", "w attempt 2", "w attempt 3"]).await;
        if count == 2 {
            healed.open();
        }
        edit(&ns, "w", json!({"count": count})).await;
    }
    ns.wait_ready::<Widget>("w").await;
}

#[tokio::test]
async fn a_pass_runs_again_when_it_asks_to_and_a_terminal_failure_does_not() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            journal.note(widget, "ran");
            match &*widget.name_any() {
                "terminal" => return Err(Failure::terminal("no")),
                name if journal.count(&format!("{name} ran")) == 3 => {}
                "waiting" => return Err(Failure::waiting("soon").retry_after(SOON)),
                _ => [NEVER, SOON, Duration::MAX].into_iter().for_each(|delay| cx.requeue_after(delay)),
            }
            Ok(())
        });
        controller.backoff(SOON, SOON)
    };
    let operator = run(&ns, controller).await;
    create_all(&ns, ["timer", "waiting", "terminal"].map(|name| widget(name, ""))).await;
    journal.expect(&operator, &[&["timer ran"; 3][..], &["waiting ran"; 3], &["terminal ran"]].concat()).await;
}

#[tokio::test]
async fn a_longest_idle_time_brings_a_pass_also_after_retries_ran_out() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let controller = move || failing(journal, healed).backoff(SOON, SOON).max_attempts(2).resync(SOON * 10);
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "")).await;
    ns.wait_condition::<Widget>("w", "Stalled", "True").await;
    healed.open();
    ns.wait_ready::<Widget>("w").await;

    journal.take();
    operator.proxy().clear();
    eventually("it has had three idle passes", async || journal.count("w attempt 1") >= 3).await;
    assert_eq!(operator.proxy().requests(Match::all()).len(), 0);
}

#[tokio::test]
async fn a_pass_that_hangs_or_panics_fails_alone_and_is_retried() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                journal.note(widget, format!("attempt {}", cx.attempt()));
                match &*widget.name_any() {
                    _ if healed.is_open() => Ok(()),
                    "hangs" => std::future::pending().await,
                    "panics" => panic!("out of cheese"),
                    _ => Ok(()),
                }
            }
            .boxed()
        });
        controller.concurrency(1).timeout(SOON * 10).backoff(SOON, SOON * 5)
    };
    let _operator = run(&ns, controller).await;
    for name in ["hangs", "panics", "normal"] {
        ns.create(&widget(name, "")).await;
    }
    assert_eq!(unready(&ns, "hangs", "Timeout").await, "the pass took longer than 100ms");
    assert_eq!(unready(&ns, "panics", "Panicked").await, "panicked: out of cheese");
    ns.wait_ready::<Widget>("normal").await;
    journal.wait("hangs attempt 2").await;
    journal.wait("panics attempt 2").await;

    healed.open();
    ns.wait_ready::<Widget>("hangs").await;
    ns.wait_ready::<Widget>("panics").await;
}

#[tokio::test]
async fn a_successor_of_the_same_name_inherits_no_failures() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let operator = run(&ns, move || failing(journal, healed).backoff(SOON, SOON).max_attempts(2)).await;
    ns.create(&widget("w", "")).await;
    ns.wait_condition::<Widget>("w", "Stalled", "True").await;
    journal.expect(&operator, &["w attempt 1", "w attempt 2"]).await;

    // The relist shows one object turning into the other, with no deletion between.
    let lag = operator.proxy().hold_events(Match::watch("widgets"));
    ns.delete::<Widget>("w").await;
    ns.create(&widget("w", "")).await;
    operator.proxy().expire_watches(Match::watch("widgets"));
    journal.expect(&operator, &["w attempt 1", "w attempt 2"]).await;
    lag.lift();
}
