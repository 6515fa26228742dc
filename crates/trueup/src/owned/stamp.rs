//! The stamp: the annotation that says whose an object is and what may be done to it. A stored format.

use serde::{Deserialize, Serialize};

use crate::{
    cache::{Entry, Text, json},
    key::{KindId, Name},
};

pub(crate) const STAMP: &str = "trueup.dev/stamp";
/// Stands in a stamp for the dependent of an object that cleanup applied. One that `reconcile` applied has none.
pub(crate) const CLEANUP: &str = "(cleanup)";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) v: u32,
    pub(super) installation: String,
    /// `cluster/group/kind/namespace/name` of the object itself, so that a copy on another proves nothing.
    pub(super) object: String,
    /// `group/kind` of the primary. Its name and the controller's are in an annotation of their own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) primary: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) uid: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) dependent: String,
    /// How many dependents come before it, in the longest chain. The highest is deleted first.
    #[serde(default)]
    pub(super) rank: u32,
    pub(super) removal: Removal,
    /// Of the desired body, which holds nothing that the other fields say.
    pub(super) hash: String,
}

/// What removes an object when its primary goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Removal {
    /// The garbage collector, through an owner reference.
    Reference,
    /// We do, under a finalizer.
    Teardown,
    /// Nothing does, and it is never pruned.
    #[default]
    Never,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Marking {
    /// No stamp, or a copy of another object's.
    Unstamped,
    /// Damaged, or written by a later release. Such an object is neither changed nor deleted.
    Unreadable,
    Stamped(Stamp),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Reference {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) controller: bool,
}

impl Stamp {
    pub(super) const VERSION: u32 = 1;

    pub(super) fn binding(kind: &KindId, name: &Name) -> String {
        [&*kind.cluster, &kind.group, &kind.kind, name.as_str()].join("/")
    }

    pub(super) fn parse(text: Option<&str>, binding: &str) -> Marking {
        match text.map(serde_json::from_str::<Self>) {
            None => Marking::Unstamped,
            Some(Ok(stamp)) if stamp.v == Self::VERSION && stamp.object == binding => Marking::Stamped(stamp),
            Some(Ok(stamp)) if stamp.v == Self::VERSION => Marking::Unstamped,
            // A later version may name its object in another way, so it cannot be told from a copy.
            Some(_) => Marking::Unreadable,
        }
    }
}

/// What an existing object says of whose it is.
#[derive(Clone, Debug)]
pub(super) struct Title {
    pub(super) marking: Marking,
    /// `controller/namespace/name`.
    pub(super) owner: String,
    pub(super) controller: Option<Reference>,
}

impl Title {
    pub(super) fn of(kind: &KindId, entry: &Entry, text: &Text) -> Self {
        let references = json::decode::<Vec<Reference>>(text.object(), &["metadata", "ownerReferences"]);
        Self {
            marking: Stamp::parse(text.annotation(STAMP).as_deref(), &Stamp::binding(kind, &entry.name)),
            owner: entry.owner.to_string(),
            controller: references.into_iter().flatten().find(|reference| reference.controller),
        }
    }

    pub(super) fn stamp(&self) -> Option<&Stamp> {
        if let Marking::Stamped(stamp) = &self.marking { Some(stamp) } else { None }
    }
}
