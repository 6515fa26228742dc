//! One planned change, and how it is shown: as a diff of YAML without the server's bookkeeping or a Secret's values.

use std::fmt;

use serde_json::Value;
use similar::TextDiff;

use crate::{
    key::KindId,
    owned::{Planned, STAMP},
};

const MASK: &str = "***";

/// All the writes to one object, from its state before the first to that after the last.
pub(super) struct Change {
    /// `None` for something outside Kubernetes.
    kind: Option<KindId>,
    name: String,
    before: Option<Value>,
    after: Option<Value>,
    was_deleted: bool,
}

impl From<Planned> for Change {
    fn from(Planned { kind, name, before, after }: Planned) -> Self {
        Self { kind, name, was_deleted: after.is_none(), before: before.map(tidy), after: after.map(tidy) }
    }
}

impl Change {
    /// Tells objects apart, and sorts them by kind and name.
    pub(super) fn key(&self) -> (String, u64) {
        (self.subject(), self.kind.as_ref().map_or(0, KindId::identity))
    }

    pub(super) fn then(&mut self, later: Self) {
        self.was_deleted |= later.was_deleted;
        self.after = later.after;
    }

    pub(super) fn is_visible(&self) -> bool {
        self.before != self.after || self.verb() == "replace"
    }

    pub(super) fn verb(&self) -> &'static str {
        match (&self.before, &self.after) {
            (_, None) => "delete",
            (None, Some(_)) => "create",
            _ if self.was_deleted => "replace",
            _ => "change",
        }
    }

    fn subject(&self) -> String {
        format!("{} {}", self.kind.as_ref().map_or_else(|| "external".into(), ToString::to_string), self.name)
    }

    pub(super) fn title(&self) -> String {
        format!("{} {}", self.verb(), self.subject())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# {}", self.title())?;
        let Some(kind) = &self.kind else { return Ok(()) };
        let mut sides = [self.before.clone(), self.after.clone()];
        if kind.is("", "Secret") {
            mask(&mut sides);
        }
        if self.verb() != "change" {
            sides.iter_mut().flatten().filter_map(Value::as_object_mut).for_each(|side| _ = side.remove("status"));
        }
        let [before, after] = sides.map(|side| side.and_then(|side| serde_saphyr::to_string(&side).ok()));
        let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());
        let diff = TextDiff::from_lines(&before, &after);
        write!(f, "{}", diff.unified_diff().missing_newline_hint(false))
    }
}

/// Drops what changes with every write, and the stamp's hash, from which a short password could be guessed.
fn tidy(mut object: Value) -> Value {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        for noise in ["resourceVersion", "generation", "uid", "creationTimestamp", "managedFields"] {
            metadata.remove(noise);
        }
        if let Some(stamp) = metadata.get_mut("annotations").and_then(|annotations| annotations.get_mut(STAMP)) {
            let mut fields: serde_json::Map<_, _> =
                stamp.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
            fields.insert("hash".into(), MASK.into());
            *stamp = Value::from(fields).to_string().into();
        }
    }
    object
}

/// Replaces each value of a Secret, keeping only whether it changes.
fn mask([before, after]: &mut [Option<Value>; 2]) {
    let originals = [after.clone(), before.clone()];
    for ((side, when), other) in [(before, "before"), (after, "after")].into_iter().zip(&originals) {
        for field in ["data", "stringData"] {
            let values = side.as_mut().and_then(|side| side.get_mut(field)?.as_object_mut());
            for (key, value) in values.into_iter().flatten() {
                let differs = other.as_ref().and_then(|other| other.get(field)?.get(key)).is_some_and(|it| it != value);
                *value = if differs { format!("{MASK} ({when})") } else { MASK.into() }.into();
            }
        }
    }
}
