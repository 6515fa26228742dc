//! Books rooms by the hour. Webhooks refuse a `Booking` that cannot be kept, and serve it in two versions.

pub mod v1alpha1;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trueup::{Admission, Context, Controller, Operator, Query, Reconciler, Result, Webhook};

const ROOM: &str = "example.com/room";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Booking", namespaced, status = "BookingStatus")]
pub struct BookingSpec {
    /// The name of the ConfigMap that stands for the room.
    pub room: String,
    /// The hour at which it begins.
    pub from: i32,
    /// The hour at which the room is free again.
    pub until: i32,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BookingStatus {
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

pub fn operator() -> Operator {
    Operator::new("booking-operator")
        .crd::<Booking>()
        .crd::<v1alpha1::Booking>()
        .conversion(v1alpha1::upgrade, v1alpha1::downgrade)
        .webhook(Webhook::mutating("label", label))
        .webhook(Webhook::validating("check", check).reads::<ConfigMap>().reads::<Booking>())
        .controller(Controller::new("bookings", Bookings).reads::<ConfigMap>().conditions())
}

fn label(booking: &mut Booking, _: &Admission<Booking>) -> Result<()> {
    let room = booking.spec.room.clone();
    booking.labels_mut().insert(ROOM.into(), room);
    Ok(())
}

fn check(booking: &Booking, admission: &Admission<Booking>) -> Result<()> {
    let BookingSpec { room, from, until } = &booking.spec;
    if !(0..24).contains(from) {
        admission.invalid("spec.from", "must be from 0 to 23");
    }
    if until <= from || *until > 24 {
        admission.invalid("spec.until", format!("must be later than {from}, and at most 24"));
    }
    if admission.old()?.is_some_and(|old| old.spec.room != *room) {
        admission.invalid("spec.room", "cannot change: make another booking");
    }
    for other in admission.list(Query::<Booking>::all().local().label(ROOM, room))? {
        if other.name_any() != booking.name_any() && other.spec.from < *until && *from < other.spec.until {
            admission.invalid("spec.room", format!("is taken by {}", other.name_any()));
        }
    }
    // Only a warning: the room may come later in the same `kubectl apply`.
    if admission.get::<ConfigMap>(room)?.is_none() {
        admission.warn(format!("there is no room {room} yet"));
    }
    Ok(())
}

struct Bookings;

impl Reconciler for Bookings {
    type Primary = Booking;

    async fn reconcile(&self, booking: &Booking, cx: &Context<Booking>) -> Result<()> {
        cx.require::<ConfigMap>(&booking.spec.room)?;
        Ok(())
    }
}
