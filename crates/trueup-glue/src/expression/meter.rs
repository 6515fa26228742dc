//! One walk over a parsed expression, which checks its names and depth, and weaves in the calls that charge for it.
//!
//! A value is paid for by its size where it comes into being, so whatever takes linear time in its inputs is paid for.
//! A path into a variable only borrows, and is paid for by what it ends at.

use std::collections::BTreeSet;

use cel::{
    IdedExpr,
    common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators},
};

use super::{
    DEEPEST,
    cost::{COSTLY, ENVIRONMENT, KEY, PAY, PREPAID, RANGE},
    too_deep,
    values::text_weight,
};

const TYPES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

/// Returns the steps of one evaluation, with each loop's body counted once.
pub(super) fn install(
    tree: &mut IdedExpr,
    known: &dyn Fn(&str) -> bool,
    used: &mut BTreeSet<String>,
) -> Result<u64, String> {
    let mut meter = Meter { known, used, locals: Vec::new(), steps: 0 };
    meter.paid(tree, 0)?;
    Ok(meter.steps)
}

struct Meter<'a> {
    known: &'a dyn Fn(&str) -> bool,
    used: &'a mut BTreeSet<String>,
    locals: Vec<String>,
    steps: u64,
}

#[derive(PartialEq)]
enum Yields {
    /// A value that is paid for, or a part of one.
    Paid,
    /// A part of a variable.
    Borrowed,
    Unpaid,
}

fn wrap(node: &mut IdedExpr, function: &str, more: Option<LiteralValue>) {
    let args = [std::mem::take(node)].into_iter().chain(more.map(literal)).collect();
    node.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args });
}

fn literal(value: LiteralValue) -> IdedExpr {
    IdedExpr { id: 0, expr: Expr::Literal(value) }
}

/// A macro's running result. CEL appends to it in place only while its step keeps the shape that the macro gave it.
fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name.starts_with('@'))
}

impl Meter<'_> {
    fn paid(&mut self, node: &mut IdedExpr, depth: u16) -> Result<(), String> {
        if self.operand(node, depth)? == Yields::Borrowed {
            wrap(node, PAY, None);
        }
        Ok(())
    }

    /// Leaves a borrowed value unpaid, for a caller that takes only a part of it.
    fn operand(&mut self, node: &mut IdedExpr, depth: u16) -> Result<Yields, String> {
        let yields = self.visit(node, depth + 1)?;
        if yields == Yields::Unpaid {
            wrap(node, PAY, None);
            return Ok(Yields::Paid);
        }
        Ok(yields)
    }

    fn visit(&mut self, node: &mut IdedExpr, depth: u16) -> Result<Yields, String> {
        if depth > DEEPEST {
            return Err(too_deep());
        }
        self.steps += 1;
        if is_accumulator(node) {
            return Ok(Yields::Paid);
        }
        match &mut node.expr {
            Expr::Literal(LiteralValue::String(text)) => self.steps += text_weight(text.len()),
            Expr::Literal(LiteralValue::Bytes(bytes)) => self.steps += text_weight(bytes.inner().len()),
            Expr::Literal(_) => {}
            Expr::Ident(name) if self.locals.contains(name) => return Ok(Yields::Unpaid),
            Expr::Ident(name) if (self.known)(name) => {
                self.used.insert(name.clone());
                return Ok(Yields::Borrowed);
            }
            Expr::Ident(name) if TYPES.contains(&name.as_str()) => {}
            Expr::Ident(name) => return Err(format!("unknown name `{name}` (write `$${{` for a literal `${{`)")),
            Expr::Select(select) => {
                self.steps += text_weight(select.field.len());
                return self.operand(&mut select.operand, depth);
            }
            Expr::Call(call) => return self.call(call, depth),
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.paid(item, depth))?,
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.paid(&mut entry.key, depth)?;
                        self.paid(&mut entry.value, depth)?;
                    }
                }
            }
            Expr::Comprehension(comprehension) => self.comprehension(comprehension, depth)?,
            Expr::Struct(_) | Expr::Unspecified => return Err("there are no message types: write a map".into()),
        }
        Ok(Yields::Paid)
    }

    fn comprehension(&mut self, comprehension: &mut ComprehensionExpr, depth: u16) -> Result<(), String> {
        let ComprehensionExpr { iter_range, iter_var, accu_init, loop_cond, loop_step, result, .. } = comprehension;
        [&mut *iter_range, accu_init, result].into_iter().try_for_each(|part| self.paid(part, depth))?;
        let before = self.steps;
        self.locals.push(iter_var.clone());
        [loop_cond, loop_step].into_iter().try_for_each(|part| self.paid(part, depth))?;
        self.locals.pop();
        wrap(iter_range, RANGE, Some(LiteralValue::Int((self.steps - before).cast_signed().into())));
        Ok(())
    }

    fn call(&mut self, call: &mut CallExpr, depth: u16) -> Result<Yields, String> {
        if let Some(Expr::Ident(library)) = call.target.as_deref().map(|target| &target.expr)
            && let qualified = format!("{library}.{}", call.func_name)
            && ENVIRONMENT.function(&qualified).is_some()
        {
            (call.func_name, call.target) = (qualified, None);
        }
        let name = call.func_name.as_str();
        if let (operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT, [whole, key]) =
            (name, &mut call.args[..])
        {
            let yields = self.operand(whole, depth)?;
            self.paid(key, depth)?;
            if name != operators::OPT_SELECT {
                wrap(key, KEY, None);
            }
            // An optional holds a copy.
            return Ok(if name == operators::INDEX { yields } else { Yields::Unpaid });
        }
        let is_operator = name.contains(|letter: char| letter.is_ascii_punctuation() && !"_.".contains(letter));
        if !is_operator && ENVIRONMENT.function(name).is_none() {
            return Err(format!("unknown function `{name}`"));
        }
        call.target.as_deref_mut().into_iter().chain(&mut call.args).try_for_each(|input| self.paid(input, depth))?;
        if is_operator {
            let copies = name == operators::ADD && !call.args.first().is_some_and(is_accumulator);
            return Ok(if copies { Yields::Unpaid } else { Yields::Paid });
        }
        if COSTLY.contains(&name)
            && let Some(target) = call.target.take()
        {
            if call.args.len() > 3 {
                return Err(format!("`{name}` has too many arguments"));
            }
            let method = std::mem::replace(&mut call.func_name, PREPAID.into());
            call.args.insert(0, *target);
            call.args.push(literal(LiteralValue::String(method.into())));
        }
        Ok(Yields::Unpaid)
    }
}
