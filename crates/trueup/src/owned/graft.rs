//! Carries an edit that was made on a Rust value over to the stored JSON, which may have fields that the type does not
//! know and items that others have added since. Pure.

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
        let ours = after
            .iter()
            .map(|item| grafted(old.get(&item[key].as_str()).copied(), known.get(&item[key].as_str()).copied(), item));
        let theirs =
            stored.iter().filter(|item| [&known, &new].iter().all(|items| !items.contains_key(&item[key].as_str())));
        return ours.chain(theirs.cloned()).collect();
    }
    // Without keys, an item is known by its value, or else by its place if none came or went.
    let place = |(at, item): (usize, &Value)| {
        let same = Some(at)
            .filter(|at| before.get(*at) == Some(item))
            .or_else(|| before.iter().position(|known| known == item));
        let at = same.or((before.len() == after.len()).then_some(at)).filter(|_| stored.len() == before.len());
        grafted(at.and_then(|at| stored.get(at)), at.and_then(|at| before.get(at)), item)
    };
    after.iter().enumerate().map(place).collect()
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
