//! Converts objects between the versions of a CRD, by the shortest chain of the user's functions. It reads no cache,
//! since the caches cannot fill without it.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, core::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{decode, isolated};
use crate::{
    Error, Failure, Object, Result,
    key::{KindId, Name},
    owned::body::drop_nulls,
};

#[derive(Deserialize)]
pub(super) struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired: String,
    /// A whole list may come at once, so only one object at a time is a tree.
    objects: Vec<Box<RawValue>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Response {
    uid: String,
    result: Value,
    converted_objects: Vec<Box<RawValue>>,
}

/// From one version to another.
pub(super) struct Conversion {
    pub(super) from: KindId,
    to: KindId,
    convert: Box<dyn Fn(Value) -> Result<Value> + Send + Sync>,
}

impl Conversion {
    pub(super) fn new<A, B>(convert: impl Fn(A) -> Result<B> + Send + Sync + 'static) -> Self
    where
        A: Object<DynamicType = ()> + CustomResourceExt + Serialize,
        B: Object<DynamicType = ()> + Serialize,
    {
        let schema = json!(A::crd().spec.versions)[0]["schema"]["openAPIV3Schema"].clone();
        let convert = move |mut sent: Value| -> Result<Value> {
            let old: A = decode("it", &sent).or_else(|_| {
                fill_blanks(&mut sent, &schema);
                decode("it", &sent)
            })?;
            let (known, before) = (serde_json::to_value(&old)?, old.meta().clone());
            let new = convert(old)?;
            let mut converted = serde_json::to_value(&new)?;
            // To server-side apply, a null would be a field that somebody has set.
            drop_nulls(&mut converted);
            carry_unknown(&sent, &known, &mut converted);
            let metadata = metadata(sent["metadata"].take(), before, new.meta().clone());
            let members = converted.as_object_mut().ok_or("the function's result is not a JSON object")?;
            members.extend([("metadata".into(), metadata), ("apiVersion".into(), B::api_version(&()).into())]);
            Ok(converted)
        };
        Self { from: KindId::of::<A>(), to: KindId::of::<B>(), convert: Box::new(convert) }
    }

    pub(super) fn find_crd<'a>(
        &self,
        crds: &'a mut [CustomResourceDefinition],
    ) -> Result<&'a mut CustomResourceDefinition, Error> {
        let Self { from, to, .. } = self;
        let pair = format!("the conversion between {from} in {} and {to} in {}", from.api_version(), to.api_version());
        if !from.is(&to.group, &to.kind) || from == to {
            return Err(Error::config(format_args!("{pair} must be between two versions of one kind")));
        }
        let has_both = |crd: &&mut CustomResourceDefinition| {
            let has = |kind: &KindId| crd.spec.versions.iter().any(|version| version.name == kind.version);
            from.is(&crd.spec.group, &crd.spec.names.kind) && has(from) && has(to)
        };
        let missing = || Error::config(format_args!("{pair} needs their CRD: add both with `.crd::<K>()` before it"));
        crds.iter_mut().find(has_both).ok_or_else(missing)
    }
}

/// Checks that an object in any version of a CRD can be had in any other.
pub(super) fn check_linked(conversions: &[Conversion], crd: &CustomResourceDefinition) -> Result<(), Error> {
    let (group, kind) = (&crd.spec.group, &crd.spec.names.kind);
    let versions: Vec<_> = crd.spec.versions.iter().map(|version| format!("{group}/{}", version.name)).collect();
    versions.array_windows().try_for_each(|[from, to]| chain(conversions, kind, from, to).map(drop))
}

fn chain<'a>(conversions: &'a [Conversion], kind: &str, from: &str, to: &str) -> Result<Vec<&'a Conversion>, Error> {
    let (start, goal) = (KindId::named(from, kind), KindId::named(to, kind));
    let (mut paths, mut taken) = (VecDeque::from([(&start, Vec::new())]), BTreeSet::new());
    while let Some((reached, path)) = paths.pop_front() {
        if *reached == goal {
            return Ok(path);
        }
        for (at, step) in conversions.iter().enumerate() {
            if step.from == *reached && taken.insert(at) {
                paths.push_back((&step.to, path.iter().copied().chain([step]).collect()));
            }
        }
    }
    Err(Error::config(format_args!("nothing converts {kind} from {from} to {to}: add a `.conversion(…)`")))
}

/// The `response` of a ConversionReview. If one object fails they all do, as the protocol has it.
pub(super) async fn answer(conversions: Arc<[Conversion]>, Request { uid, desired, objects }: Request) -> Response {
    let convert_all = move || objects.iter().map(|object| convert(&conversions, object, &desired)).collect();
    match isolated(convert_all).await {
        Ok(converted_objects) => Response { uid, result: json!({"status": "Success"}), converted_objects },
        Err(failure) => {
            tracing::error!("a conversion failed: {failure}");
            let result = json!({"status": "Failure", "message": failure.to_string()});
            Response { uid, result, converted_objects: Vec::new() }
        }
    }
}

fn convert(conversions: &[Conversion], object: &RawValue, desired: &str) -> Result<Box<RawValue>> {
    let object: Value = serde_json::from_str(object.get())?;
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let subject = format!("{} {}", text("/kind"), Name::new(text("/metadata/namespace"), text("/metadata/name")));
    let steps = chain(conversions, text("/kind"), text("/apiVersion"), desired)?;
    let converted = steps.iter().try_fold(object, |object, step| (step.convert)(object));
    let converted = converted.map_err(|failure: Failure| failure.about(subject))?;
    Ok(serde_json::value::to_raw_value(&converted)?)
}

/// A conversion may change only labels and annotations. A function that made its metadata afresh removes none.
fn metadata(mut sent: Value, before: ObjectMeta, after: ObjectMeta) -> Value {
    let [(old, old_rest), (new, new_rest)] =
        [before, after].map(|mut meta| ([meta.labels.take(), meta.annotations.take()], meta));
    for ((key, old), new) in ["labels", "annotations"].into_iter().zip(old).zip(new) {
        let kept = old.filter(|_| old_rest != new_rest);
        let entries: serde_json::Map<_, _> =
            kept.into_iter().chain(new).flatten().map(|(key, value)| (key, value.into())).collect();
        match sent.as_object_mut() {
            Some(members) if entries.is_empty() => _ = members.remove(key),
            Some(members) => _ = members.insert(key.into(), entries.into()),
            None => {}
        }
    }
    sent
}

/// Keeps nulls, and fields that the old type does not know, where they were.
/// In a rolling update, a newer replica may know them.
fn carry_unknown(sent: &Value, known: &Value, converted: &mut Value) {
    match (sent, known, converted) {
        (Value::Object(sent), Value::Object(known), Value::Object(converted)) => {
            for (key, value) in sent {
                match (known.get(key), converted.get_mut(key)) {
                    (Some(known), Some(converted)) => carry_unknown(value, known, converted),
                    (None | Some(Value::Null), None) => _ = converted.insert(key.clone(), value.clone()),
                    _ => {}
                }
            }
        }
        (Value::Array(sent), Value::Array(known), Value::Array(converted)) if sent.len() == converted.len() => {
            for ((sent, known), converted) in sent.iter().zip(known).zip(converted) {
                carry_unknown(sent, known, converted);
            }
        }
        _ => {}
    }
}

/// Gives each missing required field a blank value. To work out what an apply removes, the API server converts the
/// object without the applier's fields, and looks only at which fields come back.
fn fill_blanks(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(members) => {
            for key in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                members.entry(key).or_insert_with(|| blank(&schema["properties"][key]));
            }
            for (key, member) in members {
                fill_blanks(member, schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill_blanks(item, &schema["items"])),
        _ => {}
    }
}

fn blank(schema: &Value) -> Value {
    let given = schema.get("default").or(schema["enum"].get(0));
    given.cloned().unwrap_or_else(|| match schema["type"].as_str() {
        Some("object") => json!({}),
        Some("array") => json!([]),
        Some("boolean") => json!(false),
        Some("integer" | "number") => json!(schema["minimum"].as_f64().map_or(0, |least| least.max(0.0) as i64)),
        _ if schema["format"] == "date-time" => json!("1970-01-01T00:00:00Z"),
        _ => json!(""),
    })
}
