//! Comparisons that keep every digit, and that order text. The jmespath crate's go through floats, with a tolerance,
//! so neighbouring 64-bit ids would be equal.

use std::cmp::Ordering;

use chrono::DateTime;
use jmespath::ast::{Ast, Comparator};
use jmespath::functions::{ArgumentType, CustomFunction, Signature};
use jmespath::{Context, ErrorReason, JmespathError, Rcvar, Runtime, Variable};

fn order(left: &Variable, right: &Variable) -> Option<Ordering> {
    if let (Variable::String(left), Variable::String(right)) = (left, right) {
        let times = DateTime::parse_from_rfc3339(left).ok().zip(DateTime::parse_from_rfc3339(right).ok());
        return Some(times.map_or_else(|| left.cmp(right), |(left, right)| left.cmp(&right)));
    }
    let (Variable::Number(left), Variable::Number(right)) = (left, right) else { return None };
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}

fn is_equal(left: &Variable, right: &Variable) -> bool {
    match (left, right) {
        (Variable::Number(_), _) => order(left, right).is_some_and(Ordering::is_eq),
        (Variable::Array(left), Variable::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(left, right)| is_equal(left, right))
        }
        (Variable::Object(left), Variable::Object(right)) => {
            left.keys().eq(right.keys()) && left.values().zip(right.values()).all(|(left, right)| is_equal(left, right))
        }
        _ => left == right,
    }
}

fn contains(whole: &Variable, part: &Variable) -> Option<bool> {
    match whole {
        Variable::Array(items) => Some(items.iter().any(|item| is_equal(item, part))),
        _ => Some(whole.as_string().zip(part.as_string()).is_some_and(|(whole, part)| whole.contains(part))),
    }
}

/// Whether some value within the bounds may compare so with another.
pub fn may_hold([least, greatest]: &[Variable; 2], operator: &str, value: &Variable) -> bool {
    if let (Some(least), Some(greatest), Some(text)) = (least.as_string(), greatest.as_string(), value.as_string()) {
        return operator != "==" || (least <= text && (text <= greatest || text.starts_with(greatest.as_str())));
    }
    let Some((low, high)) = order(least, value).zip(order(greatest, value)) else { return true };
    match operator {
        "==" => low.is_le() && high.is_ge(),
        "<" => low.is_lt(),
        "<=" => low.is_le(),
        ">" => high.is_gt(),
        ">=" => high.is_ge(),
        _ => true,
    }
}

/// Each operator is a function under its own symbol, which no expression can spell as a name.
pub fn register(runtime: &mut Runtime) {
    let mut define = |name: &str, first: ArgumentType, test: fn(&Variable, &Variable) -> Option<bool>| {
        let orders = name.starts_with(['<', '>']);
        let call = move |arguments: &[Rcvar], context: &mut Context| {
            if orders && arguments.iter().any(|it| it.is_number()) && arguments.iter().any(|it| it.is_string()) {
                let why = "a number and text have no order; write a number in `backticks`, or use to_number()";
                return Err(JmespathError::from_ctx(context, ErrorReason::Parse(why.to_owned())));
            }
            Ok(Rcvar::new(test(&arguments[0], &arguments[1]).map_or(Variable::Null, Variable::Bool)))
        };
        let signature = Signature::new(vec![first, ArgumentType::Any], None);
        runtime.register_function(name, Box::new(CustomFunction::new(signature, Box::new(call))));
    };
    define("==", ArgumentType::Any, |left, right| Some(is_equal(left, right)));
    define("!=", ArgumentType::Any, |left, right| Some(!is_equal(left, right)));
    define("<", ArgumentType::Any, |left, right| order(left, right).map(Ordering::is_lt));
    define("<=", ArgumentType::Any, |left, right| order(left, right).map(Ordering::is_le));
    define(">", ArgumentType::Any, |left, right| order(left, right).map(Ordering::is_gt));
    define(">=", ArgumentType::Any, |left, right| order(left, right).map(Ordering::is_ge));
    define("contains", ArgumentType::Union(vec![ArgumentType::String, ArgumentType::Array]), contains);
}

/// Turns each comparison into a call of its function.
pub fn make_exact(ast: &mut Ast) {
    match ast {
        Ast::Comparison { offset, comparator, lhs, rhs } => {
            let name = match comparator {
                Comparator::Equal => "==",
                Comparator::NotEqual => "!=",
                Comparator::LessThan => "<",
                Comparator::LessThanEqual => "<=",
                Comparator::GreaterThan => ">",
                Comparator::GreaterThanEqual => ">=",
            };
            let args = vec![(**lhs).clone(), (**rhs).clone()];
            *ast = Ast::Function { offset: *offset, name: name.to_owned(), args };
            make_exact(ast);
        }
        Ast::Function { args: parts, .. } | Ast::MultiList { elements: parts, .. } => {
            parts.iter_mut().for_each(make_exact)
        }
        Ast::MultiHash { elements, .. } => elements.iter_mut().for_each(|pair| make_exact(&mut pair.value)),
        Ast::Subexpr { lhs, rhs, .. }
        | Ast::Projection { lhs, rhs, .. }
        | Ast::And { lhs, rhs, .. }
        | Ast::Or { lhs, rhs, .. }
        | Ast::Condition { predicate: lhs, then: rhs, .. } => {
            make_exact(lhs);
            make_exact(rhs);
        }
        Ast::Flatten { node, .. }
        | Ast::Not { node, .. }
        | Ast::ObjectValues { node, .. }
        | Ast::Expref { ast: node, .. } => make_exact(node),
        Ast::Field { .. } | Ast::Identity { .. } | Ast::Index { .. } | Ast::Literal { .. } | Ast::Slice { .. } => {}
    }
}
