//! Carries values between JSON and CEL, and weighs them.

use std::collections::HashMap;

use cel::common::{
    types::{
        CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelOptional, CelString, CelUInt,
    },
    value::Val,
};
use serde_json::{Map, Number, Value};

/// For a template, and for an expression's value. The two together must stay within what a JSON parser reads back.
pub(crate) const DEEPEST_VALUE: usize = 48;
const BYTES_PER_UNIT: u64 = 32;

pub(super) fn text_weight(bytes: usize) -> u64 {
    bytes as u64 / BYTES_PER_UNIT
}

/// What it costs to copy or compare a value.
pub(super) fn weight(value: &dyn Val) -> u64 {
    1 + if let Some(text) = value.downcast_ref::<CelString>() {
        text_weight(text.len())
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().map(|(key, member)| weight(key.inner()) + weight(&**member)).sum()
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| weight(&**item)).sum()
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        optional.option().map_or(0, weight)
    } else {
        value.downcast_ref::<CelBytes>().map_or(0, |bytes| text_weight(bytes.inner().len()))
    }
}

pub(super) fn from_json(json: &Value) -> Box<dyn Val> {
    match json {
        Value::Null => Box::new(CelNull),
        Value::Bool(truth) => Box::new(CelBool::from(*truth)),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => Box::new(CelInt::from(signed)),
            (_, Some(unsigned)) => Box::new(CelUInt::from(unsigned)),
            _ => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text.clone())),
        Value::Array(items) => Box::new(CelList::from(items.iter().map(from_json).collect::<Vec<_>>())),
        Value::Object(members) => {
            let members = members.iter().map(|(key, member)| (CelMapKey::from(key.clone()), from_json(member)));
            Box::new(CelMap::from(members.collect::<HashMap<_, _>>()))
        }
    }
}

/// An optional with no value is `None`, and is left out of a list or a map.
pub(super) fn to_json(value: &dyn Val, depth: usize) -> Result<Option<Value>, String> {
    if depth > DEEPEST_VALUE {
        return Err(format!("the value is nested more than {DEEPEST_VALUE} deep"));
    }
    Ok(Some(if let Some(text) = value.downcast_ref::<CelString>() {
        text.inner().into()
    } else if let Some(truth) = value.downcast_ref::<CelBool>() {
        (*truth.inner()).into()
    } else if let Some(number) = value.downcast_ref::<CelInt>() {
        (*number.inner()).into()
    } else if let Some(number) = value.downcast_ref::<CelUInt>() {
        (*number.inner()).into()
    } else if let Some(number) = value.downcast_ref::<CelDouble>() {
        Number::from_f64(*number.inner()).ok_or("the value is not a finite number")?.into()
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        return optional.option().map_or(Ok(None), |inner| to_json(inner, depth));
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        let items = list.inner().iter().filter_map(|item| to_json(&**item, depth + 1).transpose());
        Value::Array(items.collect::<Result<_, _>>()?)
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        let mut members = Map::new();
        for (key, member) in map.inner() {
            let CelMapKey::String(key) = key else { return Err("a map's keys must be strings".into()) };
            members.extend(to_json(&**member, depth + 1)?.map(|member| (key.inner().to_owned(), member)));
        }
        members.sort_keys();
        members.into()
    } else if value.downcast_ref::<CelNull>().is_some() {
        Value::Null
    } else {
        let name = value.get_type().name();
        return Err(format!("an object cannot hold a value of the type {name}: convert it, as with `base64.encode`"));
    }))
}
