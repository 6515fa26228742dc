//! The status, the standard conditions, and Events.

use std::time::{Duration, Instant};

use crate::stage::*;

fn states(widget: &Widget) -> [String; 3] {
    ["Ready", "Reconciling", "Stalled"].map(|kind| condition(widget, kind).unwrap().status)
}

#[tokio::test]
async fn a_status_is_written_once_starts_no_pass_and_is_seen_by_the_next_though_the_watch_lags() {
    let (ns, journal) = stage().await;
    ns.create(&config_map("input", "0")).await;
    ns.create(&widget("w", "")).await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            let input = text_or_nothing(cx.get("input")?);
            journal.note(widget, format!("had {}", widget.status.as_ref().map_or(0, |status| status.count)));
            if input != "same" {
                cx.update_status(|status| status.count += 1);
                cx.update_status(|status| status.text = format!("pass {}", status.count));
            }
            Ok(())
        });
        controller.reads::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    journal.expect(&operator, &["w had 0"]).await;
    expect_writes(&operator, &["patch widgets/status w"]).await;

    let lag = operator.proxy().hold_events(Match::watch("widgets"));
    for (input, line) in [("1", "w had 1"), ("2", "w had 2"), ("same", "w had 3")] {
        set_text(&ns, "input", input).await;
        journal.wait(line).await;
    }
    lag.lift();
    journal.expect(&operator, &["w had 1", "w had 2", "w had 3"]).await;
    expect_writes(&operator, &["patch widgets/status w"; 2]).await;
    let status = ns.wait_ready::<Widget>("w").await.status.unwrap();
    assert_eq!((&*status.text, status.observed_generation), ("pass 3", 1));

    operator.restart().await;
    journal.expect(&operator, &["w had 3"]).await;
    expect_writes(&operator, &[]).await;
}

#[tokio::test]
async fn conditions_follow_how_a_pass_ends_and_a_failed_pass_keeps_its_status() {
    let ns = PLANE.namespace().await;
    let controller = || {
        reading(|widget, cx| {
            cx.update_status(|status| status.text.clone_from(&widget.spec.text));
            match &*widget.spec.text {
                "wait" => return Err(Failure::waiting("not yet").reason("Warming")),
                "fail" => return Err(std::io::Error::other("no route").into()),
                "stop" => return Err(Failure::terminal("never")),
                _ => cx.update_status(|status| status.count = 7),
            }
            Ok(())
        })
    };
    let _operator = run(&ns, controller).await;
    ns.create(&widget("w", "fine")).await;
    assert_eq!(states(&ns.wait_ready("w").await), ["True", "False", "False"]);

    for (text, reason, message, expected) in [
        ("wait", "Warming", "not yet", ["False", "True", "False"]),
        ("fail", "Failed", "no route", ["False", "True", "False"]),
        ("stop", "Invalid", "never", ["False", "False", "True"]),
    ] {
        edit(&ns, "w", json!({"text": text})).await;
        assert_eq!(unready(&ns, "w", reason).await, message);
        let widget = ns.get::<Widget>("w").await;
        assert_eq!(states(&widget), expected);
        let status = widget.status.unwrap();
        assert_eq!((&*status.text, status.count), (text, 7));
        assert_eq!(Some(status.observed_generation), widget.metadata.generation);
    }
    edit(&ns, "w", json!({"text": "fine"})).await;
    assert_eq!(states(&ns.wait_ready("w").await), ["True", "False", "False"]);
    assert_eq!(ns.events::<Widget>("w").await.len(), 0, "conditions take the place of Events");
}

#[tokio::test]
async fn a_status_that_meets_a_conflict_or_an_outage_is_sent_again_and_erases_nobodys_condition() {
    let ns = PLANE.namespace().await;
    let controller = || {
        reading(|widget, cx| {
            cx.update_status(|status| status.text.clone_from(&widget.spec.text));
            Ok(())
        })
    };
    let operator = run(&ns, controller).await;
    let held = operator.proxy().once(Match::patch("widgets/status"), Fault::HoldRequest);
    ns.create(&widget("w", "one")).await;
    held.hit().await;
    let theirs = json!({"type": "Audited", "status": "True", "reason": "Ok", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    ns.patch_status::<Widget>("w", json!({"conditions": [theirs]})).await;
    held.lift();
    let widget = ns.wait_ready::<Widget>("w").await;
    assert!(condition(&widget, "Audited").is_some(), "{widget:?}");
    assert_eq!(widget.status.unwrap().text, "one");

    let refused = operator.proxy().once(Match::patch("widgets/status"), Fault::Status(500));
    edit(&ns, "w", json!({"text": "two"})).await;
    assert_eq!(ns.wait_ready::<Widget>("w").await.status.unwrap().text, "two");
    assert_eq!(refused.hits(), 1);
}

#[tokio::test]
async fn a_wait_ends_at_its_deadline_with_a_report_and_still_recovers() {
    let (ns, limit) = (PLANE.namespace().await, Duration::from_millis(500));
    let controller = move || {
        let controller = reading(move |_, cx| match cx.get::<ConfigMap>("answer")? {
            Some(_) => Ok(()),
            None => Err(Failure::waiting("no answer").within(limit)),
        });
        controller.reads::<ConfigMap>()
    };
    let _operator = run(&ns, controller).await;
    let began = Instant::now();
    ns.create(&widget("w", "")).await;
    assert_eq!(unready(&ns, "w", "TimedOut").await, "timed out after 500ms: no answer");
    assert!(began.elapsed() >= limit);
    ns.wait_condition::<Widget>("w", "Stalled", "True").await;

    ns.create(&config_map("answer", "")).await;
    ns.wait_ready::<Widget>("w").await;
}

#[tokio::test]
async fn an_event_is_recorded_once_across_passes_and_restarts_and_stands_in_for_conditions() {
    let (ns, journal) = stage().await;
    ns.create(&config_map("input", "")).await;
    let script = <Script>::sync(move |widget, cx| {
        journal.note(widget, "ran");
        cx.event("Greeted", format_args!("hello {}", widget.spec.text));
        cx.warn_about(&cx.require::<ConfigMap>("input")?, "Unused", "nobody needs it");
        Err(Failure::terminal("out of stock").reason("SoldOut"))
    });
    let operator = run(&ns, move || Controller::new("widgets", script.clone()).reads::<ConfigMap>()).await;
    ns.create(&widget("w", "one")).await;
    assert_eq!(ns.wait_event::<Widget>("w", "hello one").await.type_.unwrap(), "Normal");
    assert_eq!(ns.wait_event::<Widget>("w", "SoldOut").await.type_.unwrap(), "Warning");
    ns.wait_event::<ConfigMap>("input", "nobody needs it").await;
    journal.expect(&operator, &["w ran"]).await;
    operator.proxy().clear();

    edit(&ns, "w", json!({"count": 1})).await;
    journal.expect(&operator, &["w ran"]).await;
    operator.restart().await;
    journal.expect(&operator, &["w ran"]).await;
    expect_writes(&operator, &[]).await;

    edit(&ns, "w", json!({"text": "two"})).await;
    ns.wait_event::<Widget>("w", "hello two").await;
    expect_writes(&operator, &["patch events"]).await;
    assert!(ns.get::<Widget>("w").await.status.is_none());
}
