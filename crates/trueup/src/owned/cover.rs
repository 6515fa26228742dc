//! Whether our `managedFields` entry still holds all of a body that was applied: another's edit or deletion shrinks it.
//! Pure. A restart asks this of every object, so it reads bytes, and looks at live values only where it must.

use std::{borrow::Cow, cell::LazyCell};

use serde_json::Value;

use super::{
    body::is_blank,
    fields::{difference, identifies, identity},
};
use crate::cache::json;

/// Finds the live value at some place, if there is one.
type Live<'a, 'json> = &'a dyn Fn() -> Option<&'json [u8]>;

/// The children of one node of a field set, in order of key.
struct Children<'a>(Vec<(Cow<'a, str>, &'a [u8])>);

impl<'a> Children<'a> {
    fn of(fields: Option<&'a [u8]>) -> Self {
        let members = json::members(fields.unwrap_or_default());
        let mut children: Vec<_> = members.map(|(key, fields)| (json::key_text(key), fields)).collect();
        children.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        Self(children)
    }

    fn member(&self, name: &str) -> Option<&'a [u8]> {
        let order = |key: &str| key.strip_prefix("f:").map_or_else(|| key.cmp("f:"), |member| member.cmp(name));
        self.0.binary_search_by(|(key, _)| order(key)).ok().map(|at| self.0[at].1)
    }

    fn cover(&self, name: &str, wanted: &Value, parent: Live<'_, '_>) -> bool {
        covers(self.member(name), wanted, &|| member(parent, name))
    }
}

fn member<'json>(object: Live<'_, 'json>, name: &str) -> Option<&'json [u8]> {
    json::members(object()?).find(|(key, _)| json::key_text(key) == name).map(|(_, value)| value)
}

fn decode(json: Option<&[u8]>) -> Value {
    json.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
}

/// `fields` is the entry's `fieldsV1`, and `live` the whole object.
pub(super) fn is_covered(body: &Value, fields: &[u8], live: &[u8]) -> bool {
    let fields = Children::of(Some(fields));
    let mut owned =
        body.as_object().into_iter().flatten().filter(|(name, _)| !matches!(&***name, "apiVersion" | "kind"));
    owned.all(|(name, wanted)| fields.cover(name, wanted, &|| Some(live)))
}

fn covers(fields: Option<&[u8]>, wanted: &Value, live: Live<'_, '_>) -> bool {
    match wanted {
        Value::Object(members) if members.is_empty() => true,
        Value::Object(members) => {
            let children = Children::of(fields);
            // An atomic map, or one whose members were all taken from us: only the values can tell which.
            if fields.is_some() && children.0.is_empty() {
                return difference(wanted, &decode(live())).is_none();
            }
            members.iter().all(|(name, wanted)| children.cover(name, wanted, live))
        }
        Value::Array(items) if fields.is_none() => items.is_empty(),
        Value::Array(items) => {
            let children = Children::of(fields).0;
            let owned: Vec<_> = children.iter().filter_map(|(key, fields)| Some((identity(key)?, *fields))).collect();
            let live = LazyCell::new(|| {
                json::items(live().unwrap_or_default()).map(|item| (decode(Some(item)), item)).collect::<Vec<_>>()
            });
            let find = |identity| live.iter().find(|(item, _)| identifies(identity, item)).map(|(_, json)| *json);
            let covered = |wanted: &Value| {
                let mut same = owned.iter().filter(|(identity, _)| identifies(identity, wanted));
                same.any(|(identity, fields)| covers(Some(fields), wanted, &|| find(identity)))
            };
            children.is_empty() || (owned.len() >= items.len() && items.iter().all(covered))
        }
        _ => fields.is_some() || (is_blank(wanted) && is_blank(&decode(live()))),
    }
}
