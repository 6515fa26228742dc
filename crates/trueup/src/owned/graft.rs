//! Carries an edit that was made on a Rust value over to the stored JSON, which may have fields that the type does not
//! know and items that others have added since. Pure.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::body::drop_nulls;

/// Makes in `stored` the change that leads from `before` to `after`, and no other.
pub(crate) fn graft(stored: &mut Value, before: &Value, after: &Value) {
    match (&mut *stored, after) {
        _ if before == after => {}
        (Value::Object(members), Value::Object(wanted)) => {
            members.retain(|key, _| before[key].is_null() || !after[key].is_null());
            for (key, wanted) in wanted.iter().filter(|(key, wanted)| !wanted.is_null() && before[key] != **wanted) {
                graft(members.entry(key).or_insert(Value::Null), &before[key], wanted);
            }
        }
        (Value::Array(items), Value::Array(wanted)) => {
            *items = graft_items(items, before.as_array().map_or(&[], Vec::as_slice), wanted);
        }
        _ => {
            *stored = after.clone();
            drop_nulls(stored);
        }
    }
}

fn graft_items(stored: &[Value], before: &[Value], after: &[Value]) -> Vec<Value> {
    let grafted = |stored: Option<&Value>, before: Option<&Value>, after: &Value| {
        let mut item = stored.cloned().unwrap_or_default();
        graft(&mut item, before.filter(|_| stored.is_some()).unwrap_or(&Value::Null), after);
        item
    };
    let is_key = |key: &&str| {
        [stored, before, after].iter().all(|items| {
            let distinct: foldhash::HashSet<_> = items.iter().filter_map(|item| item[*key].as_str()).collect();
            distinct.len() == items.len()
        })
    };
    if let Some(key) = ["name", "type"].into_iter().find(is_key) {
        let by_key =
            |items| <[Value]>::iter(items).map(|item| (item[key].as_str(), item)).collect::<foldhash::HashMap<_, _>>();
        let [old, known, new] = [stored, before, after].map(by_key);
        // An item that differs from the one that was in its place by its key alone has been renamed.
        let renamed = |at, item: &Value| {
            let was: &Value = before.get(at).filter(|_| before.len() == after.len())?;
            let same_rest =
                was.as_object()?.len() == item.as_object()?.len() && likeness(was, item) + 1 == likeness(item, item);
            was[key].as_str().filter(|was| same_rest && key == "name" && !new.contains_key(&Some(*was)))
        };
        let ours = after.iter().enumerate().map(|(at, item)| {
            let own = item[key].as_str();
            let was = if known.contains_key(&own) || old.contains_key(&own) { own } else { renamed(at, item).or(own) };
            grafted(old.get(&was).copied(), known.get(&was).copied(), item)
        });
        let theirs =
            stored.iter().filter(|item| [&known, &new].iter().all(|items| !items.contains_key(&item[key].as_str())));
        return ours.chain(theirs.cloned()).collect();
    }
    let origins = if stored.len() == before.len() { origins(before, after) } else { vec![None; after.len()] };
    let item = |(at, item): (Option<usize>, _)| {
        grafted(at.and_then(|at| stored.get(at)), at.and_then(|at| before.get(at)), item)
    };
    origins.into_iter().zip(after).map(item).collect()
}

/// Where in `before` each item of `after` was, in a list without keys. An item is known by its value; else by its place
/// if none came or went; else by what it still has in common with one.
fn origins(before: &[Value], after: &[Value]) -> Vec<Option<usize>> {
    let mut origins: Vec<_> = (0..after.len()).map(|at| (before.get(at) == after.get(at)).then_some(at)).collect();
    let mut free: BTreeSet<_> = (0..before.len()).filter(|at| origins.get(*at).is_none_or(Option::is_none)).collect();
    let mut pair = |find: &dyn Fn(usize, &BTreeSet<usize>) -> Option<usize>| {
        for (at, origin) in origins.iter_mut().enumerate().filter(|(_, origin)| origin.is_none()) {
            *origin = find(at, &free).filter(|found| free.remove(found));
        }
    };
    pair(&|at, free| free.iter().copied().find(|was| before[*was] == after[at]));
    pair(&|at, _| (before.len() == after.len()).then_some(at));
    // The closest pairs go first, so that a new item cannot take the origin of an edited one.
    let most = after.iter().map(|item| likeness(item, item)).max().unwrap_or_default();
    for least in (1..=most).rev() {
        pair(&|at, free| free.iter().copied().find(|was| likeness(&before[*was], &after[at]) >= least));
    }
    pair(&|at, _| (before.len() < after.len()).then_some(at));
    origins
}

/// How many members two objects agree on.
fn likeness(one: &Value, other: &Value) -> usize {
    one.as_object().into_iter().flatten().filter(|(key, value)| !value.is_null() && other[*key] == **value).count()
}

/// The JSON merge patch that leads from `before` to `after`, if they differ.
pub(crate) fn merge_patch(before: &Value, after: &Value) -> Option<Value> {
    match (before, after) {
        _ if before == after => None,
        (Value::Object(old), Value::Object(new)) => {
            let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
            let changed = new.iter().filter_map(|(key, value)| Some((key.clone(), merge_patch(&before[key], value)?)));
            Some(removed.chain(changed).collect::<Map<_, _>>().into())
        }
        _ => Some(after.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_edited_item_keeps_its_unknown_fields_when_others_come_or_it_is_renamed() {
        let mut stored = json!({"plain": [{"k": 1, "v": 1, "x": 1}], "named": [{"name": "a", "v": 1, "x": 1}]});
        let before = json!({"plain": [{"k": 1, "v": 1}], "named": [{"name": "a", "v": 1}]});
        let after = json!({"plain": [{"k": 0, "v": 0}, {"k": 1, "v": 2}], "named": [{"name": "b", "v": 1}]});
        graft(&mut stored, &before, &after);
        assert_eq!(stored["plain"], json!([{"k": 0, "v": 0}, {"k": 1, "v": 2, "x": 1}]));
        assert_eq!(stored["named"], json!([{"name": "b", "v": 1, "x": 1}]));
    }

    #[test]
    fn unknown_fields_and_others_items_survive_an_edit() {
        let mut stored = json!({"x": 1, "gone": 1, "list": [{"type": "A", "v": 1, "x": 1}, {"type": "B"}, {"type": "Theirs"}], "plain": [{"v": 1, "x": 1}, {"v": 2, "x": 2}]});
        let before = json!({"gone": 1, "default": 0, "list": [{"type": "A", "v": 1}, {"type": "B"}], "plain": [{"v": 1}, {"v": 2}]});
        let after = json!({"gone": null, "default": 0, "list": [{"type": "A", "v": 2}], "plain": [{"v": 2}], "new": {"a": null}});
        let original = stored.clone();
        graft(&mut stored, &before, &after);
        assert_eq!(
            stored,
            json!({"x": 1, "list": [{"type": "A", "v": 2, "x": 1}, {"type": "Theirs"}], "plain": [{"v": 2, "x": 2}], "new": {}})
        );

        let mut patched = original.clone();
        json_patch::merge(&mut patched, &merge_patch(&original, &stored).unwrap());
        assert_eq!(patched, stored);
    }
}
