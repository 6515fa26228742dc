//! The example. A CRD has one converter, so this is one test.

use booking_operator::{Booking, operator, v1alpha1};
use kube::{ResourceExt, api::PostParams};
use serde_json::{Value, json};

use crate::{PLANE, assert_refused, kubectl_apply, refusal};

fn booking(version: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("example.com/{version}"), "kind": "Booking", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn bookings_are_checked_labelled_and_served_in_both_versions() {
    let ns = PLANE.namespace().await;
    let old = booking("v1alpha1", "early", json!({"room": "attic", "start": 1, "hours": 1}));
    let early =
        ns.api::<v1alpha1::Booking>().create(&PostParams::default(), &serde_json::from_value(old).unwrap()).await;
    assert_refused(early.map_err(refusal), "operator-has-not-started");

    let operator = ns.run_with_own_rights(operator).await;
    ns.apply_yaml(include_str!("../../samples/day.yaml")).await;
    let standup = ns.wait_ready::<Booking>("standup").await;
    assert_eq!((standup.spec.from, standup.spec.until), (9, 10));
    assert_eq!(standup.labels()["example.com/room"], "attic");
    let review = ns.wait_ready::<v1alpha1::Booking>("review").await;
    assert_eq!((review.spec.start, review.spec.hours), (10, 2));
    assert_eq!(review.labels()["example.com/room"], "attic");
    assert_eq!(ns.names::<v1alpha1::Booking>().await, ["review", "standup"]);

    // The operator has written in v1, so this apply has the server convert the booking without its spec.
    ns.apply_json(booking("v1alpha1", "standup", json!({"room": "attic", "start": 8, "hours": 2}))).await;
    assert_eq!(ns.get::<Booking>("standup").await.spec.from, 8);

    let bad = booking("v1", "bad", json!({"room": "cellar", "from": 30, "until": 3}));
    let (applied, printed) = kubectl_apply(&ns, &bad.to_string()).await;
    let expected = "Warning: there is no room cellar yet\nThe Booking \"bad\" is invalid: \n\
                    * spec.from: must be from 0 to 23\n* spec.until: must be later than 30, and at most 24\n";
    assert_eq!((applied, printed.as_str()), (false, expected));

    let overlap = booking("v1alpha1", "overlap", json!({"room": "attic", "start": 11, "hours": 3}));
    let (applied, printed) = kubectl_apply(&ns, &overlap.to_string()).await;
    assert!(!applied && printed.contains("spec.room: is taken by review"), "{printed}");
    let mut moved = ns.get::<Booking>("review").await;
    moved.spec.room = "cellar".into();
    let moved = ns.api::<Booking>().replace("review", &PostParams::default(), &moved).await;
    assert_refused(moved.map_err(refusal), "422: admission webhook \"check.booking-operator.trueup.dev\" denied");

    ns.wait_ready::<Booking>("standup").await;

    // With the operator gone, only finalizers and owners can change.
    ns.patch::<Booking>("review", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    operator.stop().await;
    let mut edited = ns.get::<Booking>("review").await;
    edited.labels_mut().insert("edited".into(), "yes".into());
    let edited = ns.api::<Booking>().replace("review", &PostParams::default(), &edited).await;
    assert_refused(edited.map_err(refusal), "failed calling webhook");
    ns.delete::<Booking>("review").await;
    ns.patch::<Booking>("review", json!({"metadata": {"finalizers": null}})).await;
    assert!(!ns.exists::<Booking>("review").await);
}
