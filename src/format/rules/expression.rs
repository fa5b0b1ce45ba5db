//! One JMESPath expression, and what can be told of it before any message is seen.

use std::sync::Arc;

use jmespath::ast::Ast;
use jmespath::{ErrorReason, JmespathError, Rcvar, Variable};

use super::comparison;
use super::functions::RUNTIME;
use crate::format::DropList;

/// Its parser recurses on every bracket.
const MAX_LENGTH: usize = 2000;

#[derive(Clone)]
pub struct Expression {
    compiled: Arc<jmespath::Expression<'static>>,
    /// The paths that it reads from the message. An empty one is the whole message.
    pub fields: Vec<Vec<String>>,
    /// The pairs of those that it compares with each other.
    pub compared: Vec<[Vec<String>; 2]>,
    /// Its steps, if it is nothing but a path.
    pub path: Option<Vec<String>>,
}

fn reason(error: &JmespathError) -> String {
    match &error.reason {
        ErrorReason::Parse(why) => why.clone(),
        ErrorReason::Runtime(why) => why.to_string(),
    }
}

fn path(ast: &Ast) -> Option<Vec<String>> {
    match ast {
        Ast::Field { name, .. } => Some(vec![name.clone()]),
        Ast::Subexpr { lhs, rhs, .. } => Some([path(lhs)?, path(rhs)?].concat()),
        _ => None,
    }
}

/// Checks the functions, and adds the fields that are read from what `ast` is given.
fn inspect(ast: &Ast, fields: &mut Vec<Vec<String>>) -> Result<(), String> {
    match ast {
        Ast::Field { name, .. } => fields.push(vec![name.clone()]),
        Ast::Subexpr { .. } if let Some(path) = path(ast) => fields.push(path),
        Ast::Identity { .. } => fields.push(Vec::new()),
        Ast::Function { name, .. } if RUNTIME.get_function(name).is_none() => {
            return Err(format!("there is no function {name:?}; check its spelling"));
        }
        Ast::Function { args: parts, .. } | Ast::MultiList { elements: parts, .. } => {
            parts.iter().try_for_each(|part| inspect(part, fields))?
        }
        Ast::MultiHash { elements, .. } => elements.iter().try_for_each(|pair| inspect(&pair.value, fields))?,
        Ast::Subexpr { lhs, rhs, .. } | Ast::Projection { lhs, rhs, .. } => {
            inspect(lhs, fields).and(inspect(rhs, &mut Vec::new()))?
        }
        Ast::Comparison { lhs, rhs, .. }
        | Ast::And { lhs, rhs, .. }
        | Ast::Or { lhs, rhs, .. }
        | Ast::Condition { predicate: lhs, then: rhs, .. } => {
            inspect(lhs, fields).and(inspect(rhs, fields))?;
        }
        Ast::Flatten { node, .. } | Ast::Not { node, .. } | Ast::ObjectValues { node, .. } => inspect(node, fields)?,
        Ast::Expref { ast, .. } => inspect(ast, &mut Vec::new())?,
        Ast::Index { .. } | Ast::Literal { .. } | Ast::Slice { .. } => {}
    }
    Ok(())
}

fn compared(ast: &Ast) -> Vec<[Vec<String>; 2]> {
    match ast {
        Ast::Comparison { lhs, rhs, .. } => Vec::from_iter(path(lhs).zip(path(rhs)).map(Into::into)),
        Ast::Function { name, args, .. } if ["contains", "starts_with", "ends_with"].contains(&name.as_str()) => {
            let [whole, part] = &args[..] else { return Vec::new() };
            let items =
                if let Ast::MultiList { elements, .. } = whole { &elements[..] } else { std::slice::from_ref(whole) };
            items.iter().filter_map(|item| path(item).zip(path(part)).map(Into::into)).collect()
        }
        Ast::And { lhs, rhs, .. } | Ast::Or { lhs, rhs, .. } => [compared(lhs), compared(rhs)].concat(),
        Ast::Not { node, .. } => compared(node),
        _ => Vec::new(),
    }
}

fn constants(ast: &Ast) -> Vec<(Vec<String>, bool)> {
    match ast {
        Ast::Function { name, args, .. } if name.ends_with(['=', '<', '>']) => match &args[..] {
            [field, Ast::Literal { value, .. }] | [Ast::Literal { value, .. }, field]
                if value.is_number() || value.is_string() =>
            {
                Vec::from_iter(path(field).map(|path| (path, value.is_number())))
            }
            _ => Vec::new(),
        },
        Ast::And { lhs, rhs, .. } | Ast::Or { lhs, rhs, .. } => [constants(lhs), constants(rhs)].concat(),
        Ast::Not { node, .. } => constants(node),
        _ => Vec::new(),
    }
}
type Bounds<'a> = dyn Fn(&[String]) -> Option<[Variable; 2]> + 'a;

fn may_hold(ast: &Ast, bounds: &Bounds) -> bool {
    match ast {
        Ast::And { lhs, rhs, .. } => may_hold(lhs, bounds) && may_hold(rhs, bounds),
        Ast::Or { lhs, rhs, .. } => may_hold(lhs, bounds) || may_hold(rhs, bounds),
        Ast::Function { name, args, .. } => {
            let (field, value, operator) = match &args[..] {
                [field, Ast::Literal { value, .. }] => (field, value, name.clone()),
                [Ast::Literal { value, .. }, field] if name.contains('<') => (field, value, name.replace('<', ">")),
                [Ast::Literal { value, .. }, field] => (field, value, name.replace('>', "<")),
                _ => return true,
            };
            path(field).and_then(|path| bounds(&path)).is_none_or(|it| comparison::may_hold(&it, &operator, value))
        }
        _ => true,
    }
}

/// Whether an index or a slice, which are the numbers outside quotes, could overflow JMESPath's 32 bits.
fn has_large_index(text: &str) -> bool {
    let (mut bare, mut quote, mut characters) = (String::new(), None, text.chars());
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None, '`' | '\'' | '"') => quote = Some(character),
            (None, _) => bare.push(character),
            (Some(_), '\\') => _ = characters.next(),
            (Some(open), _) => quote = (open != character).then_some(open),
        }
    }
    let mut words = bare.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.contains('[') && words.any(|word| word.bytes().take_while(u8::is_ascii_digit).count() > 9)
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH || has_large_index(text) {
            return Err("it is too long, or has an index that is too large; simplify it".to_owned());
        }
        let mut ast = jmespath::parse(text.trim()).map_err(|error| {
            format!(
                "it is not JMESPath at character {}: {}; text goes in 'quotes' and numbers in `backticks`",
                error.offset + 1,
                reason(&error)
            )
        })?;
        let mut fields = Vec::new();
        inspect(&ast, &mut fields)?;
        let compared = compared(&ast);
        comparison::make_exact(&mut ast);
        let (path, compiled) = (path(&ast), Arc::new(jmespath::Expression::new(text.trim(), ast, &RUNTIME)));
        Ok(Self { path, compiled, fields, compared })
    }

    /// Whether a field's name is in double quotes.
    pub fn quotes(&self, name: &str) -> bool {
        self.compiled.as_str().contains(&format!("\"{name}\""))
    }

    pub fn names(&self, field: &str) -> bool {
        self.fields.iter().any(|path| path.first().is_some_and(|name| name == field))
    }

    /// Those of the fields that its result may depend on.
    pub fn reads(&self, fields: &DropList) -> DropList {
        fields.overlapping(&self.fields)
    }

    pub fn is_true_of(&self, json: &[u8]) -> Result<bool, String> {
        let root: Variable = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        self.compiled.search(Rcvar::new(root)).map(|found| found.is_truthy()).map_err(|error| reason(&error))
    }

    /// `None` if it fails.
    pub fn value_of(&self, json: &serde_json::Value) -> Option<serde_json::Value> {
        serde_json::to_value(&*self.compiled.search(json).ok()?).ok()
    }

    /// The paths that it compares with constants, each with whether its constant is a number rather than text.
    pub fn constants(&self) -> Vec<(Vec<String>, bool)> {
        constants(self.compiled.as_ast())
    }

    /// False only if no record can pass whose values are within these least and greatest ones, by their paths.
    pub fn may_hold_within(&self, bounds: &Bounds) -> bool {
        may_hold(self.compiled.as_ast(), bounds)
    }

    pub fn search(&self, root: &Rcvar) -> Result<Rcvar, String> {
        self.compiled.search(root).map_err(|error| {
            format!(
                "{:?} fails on it: {}; redrive it with an expression that allows for that",
                self.compiled.as_str(),
                reason(&error)
            )
        })
    }
}

impl std::fmt::Debug for Expression {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.compiled.as_str().fmt(f)
    }
}
