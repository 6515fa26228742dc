//! A structured value with `${…}` in its strings. An expression's value takes the place of the one string that held it,
//! and is never parsed or evaluated again, so it cannot change what is around it.

use std::{collections::BTreeSet, fmt::Write};

use serde_json::{Map, Value};
use trueup::Result;

use crate::expression::{Budget, DEEPEST_VALUE, Expression, Variables, refusal};

const LONGEST_PATH: usize = 300;

pub(crate) struct Template {
    /// Its place in the definition.
    pub(crate) path: String,
    /// The variables that it refers to.
    pub(crate) names: BTreeSet<String>,
    root: Node,
}

enum Node {
    Plain(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
    /// A string with expressions in it, and its path.
    Text(Vec<Piece>, String),
}

enum Piece {
    Literal(String),
    Expression(Expression),
}

impl Template {
    /// A mistake is named by its path.
    pub(crate) fn parse(path: String, value: &Value, known: &dyn Fn(&str) -> bool) -> Result<Self, String> {
        let mut parser = Parser { path: path.clone(), known, names: BTreeSet::new() };
        let root = parser.node(value, 0).map_err(|why| format!("{}: {why}", parser.place()))?;
        Ok(Self { path, names: parser.names, root })
    }

    /// For a field that takes one expression and no text.
    pub(crate) fn parse_whole(path: String, text: &str, known: &dyn Fn(&str) -> bool) -> Result<Self, String> {
        let template = Self::parse(path, &text.trim().into(), known)?;
        match &template.root {
            Node::Text(pieces, _) if pieces.len() == 1 => Ok(template),
            _ => Err(format!("{}: this must be one expression, written `${{…}}`", template.path)),
        }
    }

    /// `None` if it is one expression, which gave an optional with no value.
    pub(crate) fn render(&self, variables: &Variables<'_>, budget: &Budget) -> Result<Option<Value>> {
        self.render_node(&self.root, variables, budget)
    }

    fn render_node(&self, node: &Node, variables: &Variables<'_>, budget: &Budget) -> Result<Option<Value>> {
        budget.spend_on_text(&self.path, if let Node::Plain(Value::String(text)) = node { text } else { "" })?;
        Ok(Some(match node {
            Node::Plain(value) => value.clone(),
            Node::List(items) => {
                let items = items.iter().filter_map(|item| self.render_node(item, variables, budget).transpose());
                Value::Array(items.collect::<Result<_>>()?)
            }
            Node::Map(members) => {
                let mut rendered = Map::new();
                for (key, member) in members {
                    budget.spend_on_text(&self.path, key)?;
                    rendered.extend(self.render_node(member, variables, budget)?.map(|value| (key.clone(), value)));
                }
                rendered.into()
            }
            Node::Text(pieces, path) => match &pieces[..] {
                [Piece::Expression(whole)] => return whole.evaluate(path, variables, budget),
                pieces => join(pieces, path, variables, budget)?.into(),
            },
        }))
    }
}

fn join(pieces: &[Piece], path: &str, variables: &Variables<'_>, budget: &Budget) -> Result<String> {
    let mut joined = String::new();
    for piece in pieces {
        match piece {
            Piece::Literal(text) => {
                budget.spend_on_text(path, text)?;
                joined += text;
            }
            Piece::Expression(expression) => match expression.evaluate(path, variables, budget)? {
                Some(Value::String(text)) => joined += &text,
                Some(scalar @ (Value::Number(_) | Value::Bool(_))) => joined += &scalar.to_string(),
                _ => return Err(refusal(path, "only a string, a number or a boolean can be part of a text")),
            },
        }
    }
    Ok(joined)
}

struct Parser<'a> {
    /// After a mistake, where it is.
    path: String,
    known: &'a dyn Fn(&str) -> bool,
    names: BTreeSet<String>,
}

impl Parser<'_> {
    fn place(&self) -> &str {
        &self.path[..self.path.floor_char_boundary(LONGEST_PATH)]
    }

    fn node(&mut self, value: &Value, depth: usize) -> Result<Node, String> {
        if depth > DEEPEST_VALUE {
            return Err(format!("the value is nested more than {DEEPEST_VALUE} deep"));
        }
        Ok(match value {
            Value::String(text) => self.text(text)?,
            Value::Array(items) => {
                let item = |(at, item)| self.inside(format_args!("[{at}]"), item, depth);
                Node::List(items.iter().enumerate().map(item).collect::<Result<_, _>>()?)
            }
            Value::Object(members) => {
                let member = |(key, member): (&String, _)| {
                    if key.contains("${") {
                        return Err("a key cannot hold an expression: make the whole map one".to_owned());
                    }
                    Ok((key.clone(), self.inside(format_args!(".{key}"), member, depth)?))
                };
                Node::Map(members.iter().map(member).collect::<Result<_, _>>()?)
            }
            scalar => Node::Plain(scalar.clone()),
        })
    }

    fn inside(&mut self, step: std::fmt::Arguments<'_>, value: &Value, depth: usize) -> Result<Node, String> {
        let outside = self.path.len();
        _ = self.path.write_fmt(step);
        let node = self.node(value, depth + 1)?;
        self.path.truncate(outside);
        Ok(node)
    }

    fn text(&mut self, mut text: &str) -> Result<Node, String> {
        let (mut pieces, mut literal) = (Vec::new(), String::new());
        while let Some((before, after)) = text.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                literal.extend([before, "${"]);
                text = after;
                continue;
            }
            literal += before;
            pieces.extend((!literal.is_empty()).then(|| Piece::Literal(std::mem::take(&mut literal))));
            let (expression, rest) = Expression::parse(after, self.known, &mut self.names)?;
            pieces.push(Piece::Expression(expression));
            text = rest;
        }
        literal += text;
        if pieces.is_empty() {
            return Ok(Node::Plain(literal.into()));
        }
        pieces.extend((!literal.is_empty()).then_some(Piece::Literal(literal)));
        Ok(Node::Text(pieces, self.place().into()))
    }
}
