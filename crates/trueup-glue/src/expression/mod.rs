//! One CEL expression: parsed within limits, checked against the names in scope, and evaluated on a budget.
//! Its errors hold no value, which could be a Secret's.

mod cost;
mod meter;
mod values;

use std::{collections::BTreeSet, sync::Arc};

use cel::{
    ExecutionError, IdedExpr,
    common::{
        ast::Expr,
        value::{CowVal, Val},
    },
    context::VariableResolver,
    parser::PrattParser,
};
use serde_json::Value;
use trueup::{Failure, Result};

pub(crate) use self::{cost::Budget, values::DEEPEST_VALUE};

const LONGEST: usize = 8192;
/// The parser recurses on chains of operators without counting, so they are counted before it runs.
const MOST_PUNCTUATION: usize = 500;
const DEEPEST: u16 = 32;

/// What a name stands for.
pub(crate) type Variable = Arc<dyn Val>;

#[derive(Default)]
pub(crate) struct Variables<'a>(pub(crate) Vec<(&'a str, Variable)>);

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        let (_, value) = self.0.iter().find(|(name, _)| *name == variable)?;
        Some(CowVal::Borrowed(&**value))
    }
}

pub(crate) struct Expression {
    source: String,
    tree: IdedExpr,
    /// What it costs before any value is looked at.
    steps: u64,
}

/// Whether an expression could refer to something by this name.
pub(crate) fn is_identifier(name: &str) -> bool {
    name.len() <= 63
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && PrattParser::new().parse(name).is_ok_and(|tree| matches!(tree.expr, Expr::Ident(_)))
}

impl Expression {
    /// Reads the expression that `text` starts with, and returns it with what follows its closing brace. The names that
    /// it refers to are added to `used`.
    pub(crate) fn parse<'a>(
        text: &'a str,
        known: &dyn Fn(&str) -> bool,
        used: &mut BTreeSet<String>,
    ) -> Result<(Self, &'a str), String> {
        let (source, rest) = text.split_at(closing_brace(text.as_bytes())?);
        let parser = PrattParser::new().enable_optional_syntax(true).max_recursion_depth(DEEPEST);
        let mut tree = parser.parse(source).map_err(|errors| match errors.errors.first() {
            Some(error) if error.msg.contains("recursion limit") => too_deep(),
            Some(error) => {
                let why = error.msg.trim_start_matches("Syntax error: ");
                format!("syntax error at line {}, column {} of the expression: {why}", error.pos.0, error.pos.1)
            }
            None => "syntax error".into(),
        })?;
        let steps = meter::install(&mut tree, known, used)?;
        Ok((Self { source: source.into(), tree, steps }, &rest[1..]))
    }

    /// `None` for an optional with no value. A field or an item that is not there is a wait, since it may come.
    pub(crate) fn evaluate(&self, path: &str, variables: &Variables<'_>, budget: &Budget) -> Result<Option<Value>> {
        budget.spend(path, self.steps)?;
        let mut context = cel::Context::with_env(cost::ENVIRONMENT.clone());
        context.set_variable_resolver(variables);
        match budget.during(path, || cel::Value::resolve_val(&self.tree, &context))? {
            Ok(value) => values::to_json(value.as_ref(), 0).map_err(|why| refusal(path, why)),
            Err(error) => Err(self.explain(path, &error)),
        }
    }

    fn explain(&self, path: &str, error: &ExecutionError) -> Failure {
        let wait = |what: &str| Failure::waiting(format_args!("{path}: {what}")).reason("MissingField");
        let why = match error {
            // A key that was computed is a value.
            ExecutionError::NoSuchKey(key) if self.spells(key) => return wait(&format!("there is no field {key:?}")),
            ExecutionError::NoSuchKey(_) => return wait("a map lacks the key that was looked up"),
            ExecutionError::IndexOutOfBounds(_) => return wait("a list is shorter than an index into it"),
            ExecutionError::NoSuchOverload(_) | ExecutionError::UnexpectedType { .. } => error.to_string(),
            ExecutionError::UnsupportedBinaryOperator(operator, left, right) => {
                format!("cannot {operator} {} and {}", left.type_of(), right.type_of())
            }
            ExecutionError::ValuesNotComparable(left, right) => {
                format!("cannot compare {} and {}", left.type_of(), right.type_of())
            }
            ExecutionError::FunctionError { function, message } if function == cost::OWN_FUNCTION => message.clone(),
            ExecutionError::FunctionError { function, .. } => format!("`{function}` cannot take these values"),
            ExecutionError::UndeclaredReference(name) => format!("`{name}` cannot be called in this way"),
            ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "division by zero".into(),
            ExecutionError::Overflow(..) => "a number is out of range".into(),
            ExecutionError::DuplicateKey(_) => "a map has the same key twice".into(),
            _ => "an operator cannot take a value of this type".into(),
        };
        refusal(path, why)
    }

    fn spells(&self, key: &str) -> bool {
        let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        self.source.split(|letter| !is_word(letter)).chain(self.source.split(['\'', '"'])).any(|word| word == key)
    }
}

/// A value that the definition cannot use, which only a change can mend.
pub(crate) fn refusal(path: &str, why: impl std::fmt::Display) -> Failure {
    Failure::terminal(format_args!("{path}: {why}")).reason("EvaluationFailed")
}

fn too_deep() -> String {
    format!("the expression is nested more than {DEEPEST} deep")
}

/// Where the expression ends. Braces in its strings, comments and maps do not end it.
fn closing_brace(text: &[u8]) -> Result<usize, String> {
    let (mut at, mut open, mut punctuation) = (0, 0, 0);
    while let Some(&byte) = text.get(at) {
        if at > LONGEST {
            return Err(format!("the expression is longer than {LONGEST} bytes"));
        }
        match byte {
            b'}' if open == 0 => return Ok(at),
            b'}' => open -= 1,
            b'{' => open += 1,
            b'\'' | b'"' => at = closing_quote(text, at),
            b'/' if text.get(at + 1) == Some(&b'/') => {
                at += text[at..].iter().take_while(|byte| **byte != b'\n').count();
            }
            _ => {}
        }
        punctuation += usize::from(byte.is_ascii_punctuation() && byte != b'_');
        if punctuation > MOST_PUNCTUATION {
            return Err(format!("the expression has more than {MOST_PUNCTUATION} operators and brackets"));
        }
        at += 1;
    }
    Err("the expression has no closing `}`: write `$${` for a literal `${`".into())
}

/// The last byte of the string literal that opens at `start`.
fn closing_quote(text: &[u8], start: usize) -> usize {
    let triple = [text[start]; 3];
    let quote = if text[start..].starts_with(&triple) { &triple[..] } else { &triple[..1] };
    let raw = matches!(text[..start], [.., b'r' | b'R'] | [.., b'r' | b'R', b'b' | b'B']);
    let mut at = start + quote.len();
    while at < text.len() && !text[at..].starts_with(quote) {
        at += if text[at] == b'\\' && !raw { 2 } else { 1 };
    }
    at + quote.len() - 1
}
