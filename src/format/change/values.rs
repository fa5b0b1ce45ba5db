//! Makes a row of Debezium's into plain JSON, and finds its key.

use std::borrow::Cow;

use bytes::Bytes;
use foldhash::HashMap;

use super::connect::Shape;
use super::debezium::DELETED_FLAG;
use super::logical::{Decimals, Logical};
use super::toast;
use crate::json::{Member, Object, members};
use crate::model::{Column, Type, fold_name};

/// What is known of one table's fields apart from schema blocks.
pub struct FieldConverters<'a> {
    /// The table's columns, and the user's.
    columns: Vec<&'a Column>,
    /// Those whose types can be trusted to match the database's.
    declared: Vec<&'a Column>,
    mode: Option<Decimals>,
    found: HashMap<String, (Option<&'a Type>, Logical)>,
    pub seen: Seen,
}

/// What a flush's values have shown of their connector's settings.
#[derive(Clone, Default)]
pub struct Seen {
    /// By field.
    pub decimals: HashMap<String, Decimals>,
    /// A decimal could be read in two ways.
    pub has_doubt: bool,
    /// Of the fields that allow nulls and have a default: whether one has had that value, and one a null.
    has_default: bool,
    has_kept_null: bool,
}

impl Seen {
    pub fn add(&mut self, other: &Self) {
        self.decimals.extend(other.decimals.clone());
        self.has_default |= other.has_default;
        self.has_kept_null |= other.has_kept_null;
    }

    /// A warning, if the converter may have put defaults in place of nulls.
    pub fn notice(&self) -> Option<String> {
        (self.has_default && !self.has_kept_null).then(|| {
            "a column that allows nulls has its default value, which Kafka Connect's JSON converter also writes in place of \
             a null; make sure that the converter has replace.null.with.default=false"
                .to_owned()
        })
    }
}

pub struct Values<'t> {
    pub members: Vec<Value<'t>>,
    /// The fields that hold a placeholder.
    pub missing: Vec<String>,
    /// Why a value could not be read. The key may still be.
    pub fault: Option<String>,
    is_rewritten: bool,
}

pub struct Value<'t> {
    pub name: Cow<'t, str>,
    pub quoted: &'t [u8],
    pub json: Cow<'t, [u8]>,
}

impl<'t> From<Member<'t>> for Value<'t> {
    fn from(Member { name, quoted, value }: Member<'t>) -> Self {
        Self { name, quoted, json: value.into() }
    }
}

impl<'t> Values<'t> {
    pub fn as_they_are(text: &'t [u8]) -> Result<Self, String> {
        Ok(Self {
            members: members(text)?.into_iter().map(Value::from).collect(),
            missing: Vec::new(),
            fault: None,
            is_rewritten: false,
        })
    }

    /// The value for a column, unless it is null.
    pub fn get(&self, column: &str) -> Option<&Value<'t>> {
        let exact = self.members.iter().rfind(|value| value.name == column);
        let found = exact.or_else(|| self.members.iter().rfind(|value| fold_name(&value.name) == fold_name(column)));
        found.filter(|value| *value.json != *b"null")
    }

    pub fn add(&mut self, value: &Value<'t>) {
        self.members.push(Value { name: value.name.clone(), quoted: value.quoted, json: value.json.clone() });
        self.is_rewritten = true;
    }

    /// `None` if it is the text that the values were read from.
    pub fn rewritten(&self) -> Option<Bytes> {
        self.is_rewritten.then(|| {
            let mut row = Object::default();
            self.members.iter().for_each(|value| row.push(value.quoted, &value.json));
            row.finish()
        })
    }
}

impl<'a> FieldConverters<'a> {
    pub fn new(columns: Vec<&'a Column>, declared: Vec<&'a Column>, mode: Option<Decimals>) -> Self {
        Self { columns, declared, mode, found: HashMap::default(), seen: Seen::default() }
    }

    fn logical(&mut self, name: &str, shapes: [Option<&Shape>; 2]) -> Logical {
        let (kind, declared) = self.found.get(name).copied().unwrap_or_else(|| {
            let folded = fold_name(name);
            let find = |columns: &[&'a Column]| {
                columns.iter().find(|column| fold_name(&column.name) == folded).map(|column| &column.kind)
            };
            let (kind, declared) = (find(&self.columns), find(&self.declared));
            // A type that is not the user's gives no scale, but still tells an infinite time.
            let undeclared = match kind.map(|kind| Logical::declared(kind, None)) {
                Some(Logical::DeclaredDecimal(..)) => Logical::UnscaledDecimal,
                other => other.unwrap_or(Logical::Unknown),
            };
            let found = (kind, declared.map_or(undeclared, |kind| Logical::declared(kind, self.mode)));
            if self.found.len() < 10_000 {
                self.found.insert(name.to_owned(), found);
            }
            found
        });
        match shapes.into_iter().flatten().find_map(|shape| shape.logical.get(name)) {
            Some(logical) => kind.map_or(*logical, |kind| logical.for_column(kind)),
            None => declared,
        }
    }

    /// The first of the `shapes` that has a field gives its type.
    pub fn read<'t>(&mut self, text: &'t [u8], shapes: [Option<&Shape>; 2]) -> Result<Values<'t>, String> {
        let found = members(text)?;
        let mut values =
            Values { members: Vec::with_capacity(found.len()), missing: Vec::new(), fault: None, is_rewritten: false };
        for member in found {
            if member.name == DELETED_FLAG || toast::is_placeholder(member.value) {
                values.missing.extend((member.name != DELETED_FLAG).then(|| member.name.into_owned()));
                values.is_rewritten = true;
                continue;
            }
            let mut logical = self.logical(&member.name, shapes);
            if let Some(default) = shapes[0].and_then(|shape| shape.defaults.get(&*member.name)) {
                self.seen.has_default |= member.value == default.as_bytes();
                self.seen.has_kept_null |= member.value == b"null";
            }
            if let Logical::DeclaredDecimal(_, mode @ None) = &mut logical {
                *mode = self.seen.decimals.get(&*member.name).copied();
                if mode.is_none() {
                    let shown = Decimals::of(member.value);
                    self.seen.has_doubt |= shown.is_none() && member.value.starts_with(b"\"");
                    self.seen.decimals.extend(shown.map(|shown| (member.name.to_string(), shown)));
                }
            }
            let converted = logical.convert(member.value).unwrap_or_else(|why| {
                values.fault = Some(format!("{:?} {why}", member.name));
                None
            });
            values.is_rewritten |= converted.is_some();
            values.members.push(Value { json: converted.map_or(member.value.into(), Cow::Owned), ..member.into() });
        }
        Ok(values)
    }
}
