//! `--where` and `--transform`. A result is spliced into the record's text, so the rest of the
//! record keeps every digit and its order.

mod comparison;
mod expression;
mod functions;
mod lost;

use std::cell::OnceCell;

use bytes::Bytes;
use jmespath::{Rcvar, Variable};
use serde_json::json;

pub use self::expression::Expression;
pub use self::lost::Lost;
use super::DropList;
use super::unpack::Place;
use crate::json::{Object, member, members, minify_into, quote};
use crate::model::{Provenance, fold_name};

/// Stands for the message's own details, as in `kafka.offset`.
pub const KAFKA: &str = "kafka";

#[derive(Clone, Debug)]
pub struct Transform {
    destination: Vec<String>,
    expression: Expression,
}

impl Transform {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (destination, expression) =
            text.split_once(':').ok_or("write 'COLUMN: EXPRESSION', such as 'day: substr(ts, `0`, `10`)'")?;
        let destination: Vec<_> = destination.split('.').map(|name| name.trim().to_owned()).collect();
        if destination.len() > 20 || destination.iter().any(String::is_empty) {
            return Err("before the colon, write a column's name, or a path such as meta.offset".to_owned());
        }
        Ok(Self { destination, expression: Expression::parse(expression)? })
    }

    fn writes(&self, column: &str) -> bool {
        fold_name(&self.destination[0]) == fold_name(column)
    }

    pub fn expression(&self) -> &Expression {
        &self.expression
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub filter: Option<Expression>,
    pub transforms: Vec<Transform>,
}

/// A record, parsed only if an expression needs more than a path.
pub struct Subject<'a> {
    text: &'a [u8],
    place: &'a Place<'a>,
    /// Without the message's details, and with them.
    roots: [OnceCell<Result<Rcvar, String>>; 2],
}

impl<'a> Subject<'a> {
    pub fn new(text: &'a [u8], place: &'a Place<'a>) -> Self {
        Self { text, place, roots: Default::default() }
    }

    fn kafka(&self) -> Option<Variable> {
        let Provenance { source, arrived, has_broker_time, .. } = self.place.provenance;
        let (topic, place) = (source.strip_prefix("kafka://")?, self.place.position(0));
        let [partition, offset] = <[&str; 2]>::from(place.split_once('/')?).map(|number| number.parse::<i64>().ok());
        let (timestamp, kind) = (arrived.0, u8::from(has_broker_time));
        json!({"topic": topic, "partition": partition, "offset": offset, "timestamp": timestamp, "timestamp_type": kind}).try_into().ok()
    }

    fn search(&self, expression: &Expression) -> Result<Rcvar, String> {
        let root = self.roots[usize::from(expression.names(KAFKA))].get_or_init(|| {
            // The second try is for NaN, and for half of an emoji.
            let parsed = serde_json::from_slice(self.text).or_else(|_| {
                let mut strict = Vec::new();
                minify_into(self.text, &mut strict);
                serde_json::from_slice(&strict)
            });
            let mut root: Variable = parsed.map_err(|error| format!("an expression cannot read it: {error}"))?;
            if let (Variable::Object(fields), true) = (&mut root, expression.names(KAFKA)) {
                fields.extend(self.kafka().map(|details| (KAFKA.to_owned(), Rcvar::new(details))));
            }
            Ok(Rcvar::new(root))
        });
        expression.search(root.as_ref().map_err(Clone::clone)?)
    }

    /// A dead letter is not passed over, since it may be the only copy. It fails again.
    pub fn passes(&self, filter: &Expression) -> Result<bool, String> {
        match self.search(filter)?.is_truthy() {
            false if self.place.provenance.letter.is_some() => {
                Err("it does not match --where; redrive with --where @ to land it all the same, or with --discard"
                    .to_owned())
            }
            passes => Ok(passes),
        }
    }

    /// As JSON, unless it is null.
    pub fn value(&self, expression: &Expression) -> Result<Option<Vec<u8>>, String> {
        match &expression.path {
            Some(path) if !expression.names(KAFKA) => Ok(at(self.text, path).map(<[u8]>::to_vec)),
            _ => self.search(expression).map(|found| (!found.is_null()).then(|| found.to_string().into_bytes())),
        }
    }
}

fn at<'t>(text: &'t [u8], path: &[String]) -> Option<&'t [u8]> {
    path.iter().try_fold(text, |object, name| member(&members(object).ok()?, name))
}

/// The object with a value at a path. What is in the way and is no object is replaced.
fn splice(object: &[u8], path: &[String], value: &[u8]) -> Bytes {
    let Some((name, rest)) = path.split_first() else { return Bytes::copy_from_slice(value) };
    let (mut spliced, mut is_placed) = (Object::default(), false);
    for field in members(object).unwrap_or_default() {
        let is_named = field.name == **name || field.name.eq_ignore_ascii_case(name);
        if is_named {
            spliced.push(field.quoted, &splice(field.value, rest, value))
        } else {
            spliced.push(field.quoted, field.value)
        }
        is_placed |= is_named;
    }
    if !is_placed {
        spliced.push(&quote(name), &splice(b"{}", rest, value));
    }
    spliced.finish()
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.filter.is_none() && self.transforms.is_empty()
    }

    /// Whether an expression reads this top-level field.
    pub fn names(&self, field: &str) -> bool {
        self.filter.iter().chain(self.transforms.iter().map(Transform::expression)).any(|it| it.names(field))
    }

    pub fn writes(&self, column: &str) -> bool {
        self.transforms.iter().any(|transform| transform.writes(column))
    }

    /// Those of the fields that any result may depend on.
    pub fn reads(&self, fields: &DropList) -> DropList {
        let expressions = self.transforms.iter().map(|transform| &transform.expression).chain(&self.filter);
        expressions.fold(DropList::default(), |all, expression| all.union(&expression.reads(fields)))
    }

    /// The record after the rules, or `None` if it is not wanted. Each rule sees the record as it came.
    pub fn shape(&self, subject: &Subject, drop: &DropList) -> Result<Option<Bytes>, String> {
        if let Some((lost, record)) = Lost::split(subject.text) {
            let subject = Subject::new(&record, subject.place);
            return if self.makes_up_for(&lost, &subject) { self.shape(&subject, drop) } else { Err(lost.to_string()) };
        }
        members(subject.text)?;
        // An expression was applied to a dead letter before the letter lost the dropped fields that it reads.
        let is_applied = |expression: &Expression| {
            let read = (!drop.is_empty() && subject.place.provenance.letter.is_some()).then(|| expression.reads(drop));
            read.is_some_and(|read| !read.is_empty() && !read.is_in(subject.text))
        };
        if !self.filter.as_ref().filter(|filter| !is_applied(filter)).map_or(Ok(true), |it| subject.passes(it))? {
            return Ok(None);
        }
        let is_carried = |it: &Transform| is_applied(&it.expression) && at(subject.text, &it.destination).is_some();
        self.splice_all(subject, |transform| !is_carried(transform)).map(Some)
    }

    /// Whether every lost column gets a value, and no expression needs a lost field.
    fn makes_up_for(&self, lost: &Lost, subject: &Subject) -> bool {
        let is_made_up = |(column, fields): (&String, &Vec<String>)| {
            let does_without = |expression: &Expression| expression.reads(&DropList::new(fields)).is_empty();
            let last = self.transforms.iter().rfind(|it| fold_name(&it.destination.join(".")) == fold_name(column));
            match (column.as_str(), last.map(|transform| &transform.expression)) {
                (lost::FILTER, _) => self.filter.as_ref().is_none_or(does_without),
                (_, last) => last.is_some_and(|it| does_without(it) && matches!(subject.value(it), Ok(Some(_)))),
            }
        };
        !Lost::is_noted_in(subject.text) && lost.0.iter().all(is_made_up)
    }

    pub fn transform_except(&self, subject: &Subject, columns: &[String]) -> Result<Bytes, String> {
        members(subject.text)?;
        self.splice_all(subject, |transform| !columns.iter().any(|column| transform.writes(column)))
    }

    /// The record with the results of the transforms that read its dropped fields, and a note of the
    /// expressions that fail on those. `None` if it does not parse.
    pub fn carry(&self, subject: &Subject, drop: &DropList) -> Option<(Bytes, Lost)> {
        members(subject.text).ok()?;
        let (mut text, mut lost) = (Bytes::copy_from_slice(subject.text), Lost::default());
        let transforms = self.transforms.iter().map(|it| (Some(&it.destination), &it.expression));
        for (destination, expression) in transforms.chain(self.filter.iter().map(|filter| (None, filter))) {
            let read = expression.reads(drop);
            match (read.is_in(subject.text).then(|| subject.value(expression)), destination) {
                (Some(Ok(Some(value))), Some(destination)) => text = splice(&text, destination, &value),
                (Some(Err(_)), _) => {
                    lost.0.insert(destination.map_or(lost::FILTER.to_owned(), |path| path.join(".")), read.spelled());
                }
                _ => {}
            }
        }
        Some((text, lost))
    }

    fn splice_all(&self, subject: &Subject, is_wanted: impl Fn(&Transform) -> bool) -> Result<Bytes, String> {
        let mut text = Bytes::copy_from_slice(subject.text);
        for transform in self.transforms.iter().filter(|transform| is_wanted(transform)) {
            if let Some(value) = subject.value(&transform.expression)? {
                text = splice(&text, &transform.destination, &value);
            }
        }
        Ok(text)
    }
}
