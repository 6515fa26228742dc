//! The first version of `Booking`, which had a length instead of an end.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trueup::Result;

use crate::BookingStatus;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1alpha1", kind = "Booking", namespaced, status = "BookingStatus")]
pub struct BookingSpec {
    pub room: String,
    pub start: i32,
    pub hours: i32,
}

// A conversion runs before validation, so it takes any numbers.
pub fn upgrade(Booking { metadata, spec, status }: Booking) -> Result<crate::Booking> {
    let spec = crate::BookingSpec { room: spec.room, from: spec.start, until: spec.start.saturating_add(spec.hours) };
    Ok(crate::Booking { metadata, spec, status })
}

pub fn downgrade(crate::Booking { metadata, spec, status }: crate::Booking) -> Result<Booking> {
    let spec = BookingSpec { room: spec.room, start: spec.from, hours: spec.until.saturating_sub(spec.from) };
    Ok(Booking { metadata, spec, status })
}
