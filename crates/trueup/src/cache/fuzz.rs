//! Fuzzes the framing and the metadata scan, with serde_json as the judge of whatever is valid.

use serde_json::Value;

use super::{
    frames::{Items, Lines},
    scan::Scanned,
};
use crate::{Error, fuzz, key::KindId};

const OBJECT: &str = r#"{"kind":"Secret","metadata":{"name":"a","namespace":"n","uid":"u","resourceVersion":"5","generation":2,"labels":{"k":"v"},"finalizers":["f"],"annotations":{"trueup.dev/primary":"c/n/a","q":"\"}"},"managedFields":[{"manager":"trueup.dev/c","operation":"Apply","fieldsV1":{"f:data":{}}}]},"data":{"x":"\\"}}"#;

type Each<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

/// What comes out of `feed` when the input is cut into chunks of `size`.
fn frames(input: &[u8], size: usize, mut feed: impl FnMut(&[u8], Each<'_>) -> Result<(), Error>) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for chunk in input.chunks(size) {
        let mut keep = |frame: &[u8]| {
            frames.push(frame.to_vec());
            Ok(())
        };
        feed(chunk, &mut keep).unwrap();
    }
    frames
}

#[test]
fn framing_does_not_depend_on_how_the_bytes_arrive() {
    let list = format!(r#"{{"apiVersion":"v1","items":[{OBJECT},{{"a":[]}}],"metadata":{{"resourceVersion":"7"}}}}"#);
    fuzz::run(&[&list, &format!("{list}\n\n")], |input, random| {
        let [whole, cut] = [usize::MAX, random.usize(1..40)].map(|size| {
            let (mut lines, mut items) = (Lines::default(), Items::default());
            (
                frames(input, size, |chunk, each| lines.feed(chunk, each)),
                frames(input, size, |chunk, each| items.feed(chunk, each)),
                items.finish().is_ok(),
            )
        });
        assert_eq!(whole, cut);
        let valid = serde_json::from_slice::<Value>(input).ok();
        let items =
            valid.as_ref().and_then(|list| list["items"].as_array()).filter(|items| items.iter().all(Value::is_object));
        if let Some(items) = items.filter(|_| whole.2 && input.windows(5).filter(|word| word == b"items").count() == 1)
        {
            assert_eq!(
                &whole.1.iter().map(|item| serde_json::from_slice::<Value>(item).unwrap()).collect::<Vec<_>>(),
                items
            );
        }
        items.is_some()
    });
}

#[test]
fn the_scan_changes_nothing_but_what_it_drops() {
    fuzz::run(&[OBJECT], |input, _| {
        let scan = |json| {
            Scanned::new(json).map(|scanned| {
                (
                    scanned.slim(&KindId::named("v1", "Secret")),
                    scanned.owner().len(),
                    scanned.has_fields("data.x=y"),
                    scanned.is_gone(),
                )
            })
        };
        scan(input);
        // The server never repeats a key or escapes a letter, so only what serde_json would write is judged.
        let Ok(mut expected) = serde_json::from_slice::<Value>(input) else { return false };
        let text = expected.to_string();
        let Some(((slim, split), ..)) = scan(text.as_bytes()).filter(|_| !text.starts_with(r#"{"metadata""#)) else {
            return false;
        };
        let keep = |key: &String, value: &mut Value| {
            key != "managedFields" && (key != "annotations" || value.as_object().is_some_and(|all| !all.is_empty()))
        };
        expected["metadata"].as_object_mut().unwrap().retain(keep);
        assert_eq!(serde_json::from_slice::<Value>(&slim[..split]).unwrap(), expected);
        true
    });
}
