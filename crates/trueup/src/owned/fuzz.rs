//! Fuzzes what reads `managedFields`, stamps, the ledger and records. Anybody who may edit an object can write these.

use serde_json::Value;

use super::{
    cover::is_covered,
    fields::{Fields, difference},
    graft::{graft, merge_patch},
    ledger::{Data, Pages},
    record::Record,
    stamp::{Marking, Stamp},
};
use crate::{fuzz, key::Name};

#[test]
fn any_field_set_can_be_walked_with_any_object() {
    let fields = r#"{"f:spec":{"f:a":{},"f:ports":{"k:{\"port\":80}":{".":{},"f:port":{}}},"f:set":{"v:\"x\"":{}}}}"#;
    let object = r#"{"metadata":{"name":"a"},"spec":{"a":1,"ports":[{"port":80,"name":"web"}],"set":["x"]}}"#;
    fuzz::run(&[&format!("[{fields},{object},{object}]")], |input, _| {
        let Ok([fields, body, live]) = serde_json::from_slice::<[Value; 3]>(input) else { return false };
        let mut fields = Fields(fields);
        _ = (
            is_covered(&body, fields.0.to_string().as_bytes(), input),
            fields.overlap(&body),
            fields.project(&live),
            merge_patch(&body, &live),
        );
        fields.release("/spec/ports/0/port", &live);
        assert_eq!(difference(&body, &body), None);
        let mut stored = live.clone();
        graft(&mut stored, &body, &body);
        assert_eq!(stored, live);
        graft(&mut stored, &body, &fields.0);
        true
    });
}

#[test]
fn a_stamp_counts_only_on_the_object_that_it_names() {
    let stamp = r#"{"v":1,"installation":"op/a","object":"/apps/Deployment/n/a","primary":"example.com/WebPage","uid":"u","dependent":"d","rank":1,"removal":"reference","hash":"00"}"#;
    fuzz::run(&[stamp], |input, _| {
        let text = String::from_utf8_lossy(input);
        let Marking::Stamped(stamp) = Stamp::parse(Some(&text), "/apps/Deployment/n/a") else { return false };
        assert_eq!(Stamp::parse(Some(&text), "/apps/Deployment/n/b"), Marking::Unstamped);
        assert_eq!(Stamp::parse(Some(&serde_json::to_string(&stamp).unwrap()), &stamp.object), Marking::Stamped(stamp));
        true
    });
}

#[test]
fn a_damaged_page_of_the_ledger_hides_no_other() {
    let kind =
        r#"{"v":1,"controller":"pages","cluster":"","apiVersion":"apps/v1","kind":"Deployment","namespaces":["a"]}"#;
    let record =
        r#"{"v":1,"externals":[{"dependent":"d","identity":"i","uid":"u","key":"k","id":"1","since":5}],"done":["x"]}"#;
    fuzz::run(&[kind, record], |input, _| {
        let text = String::from_utf8_lossy(input).into_owned();
        let data = Data::from([
            ("kind_a".into(), kind.into()),
            ("record".into(), text.clone()),
            (format!("finalizers_{text}"), text),
        ]);
        let kinds = Pages::parse(&data).kinds;
        assert!(kinds.iter().any(|(_, kind)| kind.controller == "pages"));
        kinds.len() > 1 || Record::parse(&data, &Name::singleton()).is_ok()
    });
}
