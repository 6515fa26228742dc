//! The cost limit, and the functions that charge against it. Cost is counted, not timed, so that a definition is refused
//! or not whatever the load. A unit is one step, one value or 32 bytes; work that could exceed its inputs is paid first.

use std::{
    cell::Cell,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cel::{
    DeclarationError, Env, ExecutionError,
    common::{
        functions::Function,
        types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelString, DYN_TYPE, STRING_TYPE},
        value::{CowVal, Val},
    },
    extensions,
};
use regex_lite::RegexBuilder;
use serde_json::Value;
use trueup::{Failure, Result};

use super::{
    Variable,
    values::{from_json, text_weight, weight},
};

const LIMIT: u64 = 1_000_000;
const LONGEST_RANGE: usize = 10_000;
const LONGEST_PATTERN: usize = 512;
/// The memory that a compiled pattern may take. Each is tried in turn, since that is the only measure of its size.
const PATTERN_SIZES: [usize; 7] = [1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15, 1 << 16];
/// A state of a pattern takes at least 32 bytes, and 16 visits to one take about as long as a step.
const PATTERN_BYTES_PER_UNIT: u64 = 32 * 16;

// No expression can spell these names.
pub(super) const PAY: &str = "@pay";
pub(super) const KEY: &str = "@key";
pub(super) const RANGE: &str = "@range";
pub(super) const PREPAID: &str = "@prepaid";
/// Marks an error whose message holds no value.
pub(super) const OWN_FUNCTION: &str = "@own";
/// The methods that can cost far more than their inputs.
pub(super) const COSTLY: [&str; 6] = ["distinct", "indexOf", "join", "lastIndexOf", "replace", "split"];

pub(super) static ENVIRONMENT: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(environment().expect("no function is declared twice")));

thread_local! {
    /// CEL's functions take no context. An evaluation never yields, so its thread stands for it.
    static LEFT: Cell<u64> = const { Cell::new(0) };
}

/// What one pass may still spend. Once it is empty it refuses everything.
pub(crate) struct Budget(AtomicU64);

impl Default for Budget {
    fn default() -> Self {
        Self(AtomicU64::new(LIMIT))
    }
}

impl Budget {
    pub(crate) fn spend(&self, path: &str, units: u64) -> Result<()> {
        self.during(path, || _ = charge(units))
    }

    /// Pays for making a copy of this text.
    pub(crate) fn spend_on_text(&self, path: &str, text: &str) -> Result<()> {
        self.spend(path, 1 + text_weight(text.len()))
    }

    /// Makes a value fit for expressions, and pays for that.
    pub(crate) fn variable(&self, path: &str, json: &Value) -> Result<Variable> {
        let value = from_json(json);
        self.spend(path, weight(&*value))?;
        Ok(value.into())
    }

    /// The refusal does not depend on `work`'s result, since CEL's `||` and `&&` can swallow an error.
    pub(super) fn during<T>(&self, path: &str, work: impl FnOnce() -> T) -> Result<T> {
        LEFT.set(self.0.load(Relaxed));
        let result = work();
        self.0.store(LEFT.get(), Relaxed);
        if LEFT.get() == 0 {
            let remedy = "use smaller values, or fewer nested loops";
            let why = format!("{path}: evaluation is over its cost limit of {LIMIT} units: {remedy}");
            return Err(Failure::terminal(why).reason("TooCostly"));
        }
        Ok(result)
    }
}

fn charge(units: u64) -> Result<(), ExecutionError> {
    LEFT.set(LEFT.get().saturating_sub(units));
    if LEFT.get() == 0 { Err(ExecutionError::Interrupted) } else { Ok(()) }
}

fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::encoders)?;
    env.add_library(extensions::Lists::default().with_max_range_size(LONGEST_RANGE))?;
    env.add_overload("matches", "matches", vec![STRING_TYPE, STRING_TYPE], matches)?;
    env.add_member_overload("matches", "string.matches", STRING_TYPE, vec![STRING_TYPE], matches)?;
    let own: [(_, _, Function); 4] =
        [(PAY, 1..=1, pay), (KEY, 1..=1, key), (RANGE, 2..=2, range), (PREPAID, 2..=5, prepaid)];
    for (name, arities, function) in own {
        for arity in arities {
            env.add_overload(
                name,
                &format!("{name}{arity}"),
                (0..arity).map(|_| DYN_TYPE).collect::<Vec<_>>(),
                function,
            )?;
        }
    }
    Ok(env)
}

type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
type Answer<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

fn refuse(why: impl ToString) -> ExecutionError {
    ExecutionError::function_error(OWN_FUNCTION, why)
}

fn text<'a>(arguments: &'a [CowVal<'_, '_>], at: usize) -> &'a str {
    arguments.get(at).and_then(|value| value.downcast_ref::<CelString>()).map_or("", |text| text.inner())
}

fn count(value: &dyn Val) -> u64 {
    value.as_sizer().map_or(0, |sizer| sizer.size().inner().unsigned_abs())
}

fn last<'b, 'v>(arguments: &mut Arguments<'b, 'v>) -> Answer<'b, 'v> {
    arguments.pop().ok_or(ExecutionError::MissingArgumentOrTarget)
}

fn pay<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Answer<'b, 'v> {
    let value = last(&mut arguments)?;
    charge(weight(value.as_ref()))?;
    Ok(value)
}

/// CEL's own refusal of a fractional index copies the list, which nobody has paid for.
fn key<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Answer<'b, 'v> {
    let key = last(&mut arguments)?;
    if key.downcast_ref::<CelDouble>().is_some() {
        return Err(refuse("an index cannot be a double: convert it with `int`"));
    }
    Ok(key)
}

/// Pays for every turn of a loop. It also sorts a map's keys, or each pass would yield another object.
fn range<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Answer<'b, 'v> {
    let steps = last(&mut arguments)?.downcast_ref::<CelInt>().map_or(0, |steps| steps.inner().unsigned_abs());
    let range = last(&mut arguments)?;
    charge(count(range.as_ref()).saturating_mul(steps))?;
    let Some(map) = range.downcast_ref::<CelMap>() else { return Ok(range) };
    let mut keys: Vec<_> = map.inner().keys().collect();
    keys.sort();
    let keys: Vec<Box<dyn Val + 'v>> = keys.into_iter().map(|key| key.inner().clone_as_boxed()).collect();
    Ok(CowVal::owned(CelList::from(keys)))
}

/// Calls one of the [`COSTLY`] methods, whose name is the last argument, once its worst case is paid for.
fn prepaid<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Answer<'b, 'v> {
    let name = last(&mut arguments)?;
    let name = name.downcast_ref::<CelString>().map_or("", |name| name.inner());
    let target = arguments.first().ok_or(ExecutionError::MissingArgumentOrTarget)?.as_ref();
    let [subject, first, second] = [0, 1, 2].map(|at| text(&arguments, at));
    charge(match name {
        "distinct" => count(target).saturating_mul(weight(target)) / 8,
        "join" => count(target).saturating_mul(first.len() as u64) / 32,
        "split" => subject.matches(first).count() as u64,
        "replace" => (subject.matches(first).count() as u64).saturating_mul(1 + text_weight(second.len())),
        _ => text_weight(subject.len().saturating_mul(first.len().max(1))),
    })?;
    let Some(method) = ENVIRONMENT.function(name).and_then(|function| function.find_overload(true, &arguments)) else {
        let types = arguments.iter().map(|argument| argument.get_type().name().to_owned()).collect();
        return Err(ExecutionError::no_such_member_overload(name, types));
    };
    method(arguments)
}

/// Matching never backtracks: at worst it visits each state of the pattern once for each byte.
fn matches<'b, 'v>(arguments: Arguments<'b, 'v>) -> Answer<'b, 'v> {
    let (subject, pattern) = (text(&arguments, 0), text(&arguments, 1));
    if pattern.len() > LONGEST_PATTERN {
        return Err(refuse(format_args!("a regular expression is longer than {LONGEST_PATTERN} bytes")));
    }
    let mut why = String::new();
    for size in PATTERN_SIZES {
        charge((pattern.len() + size / 32) as u64)?;
        match RegexBuilder::new(pattern).size_limit(size).build() {
            Ok(regex) => {
                charge((subject.len() + pattern.len()) as u64 * size as u64 / PATTERN_BYTES_PER_UNIT)?;
                return Ok(CowVal::owned(CelBool::from(regex.is_match(subject))));
            }
            // These messages are fixed, and quote nothing.
            Err(error) => why = error.to_string(),
        }
    }
    Err(refuse(format_args!("a regular expression is refused: {why}")))
}
