//! Makes a row of Debezium's into plain JSON, and finds its key.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::connect::Shape;
use super::debezium::DELETED_FLAG;
use super::hashed::unquoted_number;
use super::logical::{Decimals, Logical};
use super::toast;
use crate::format::Hashing;
use crate::json::{self, Names, Object};
use crate::model::{Column, fold_name};

/// What is known of one table's fields apart from schema blocks.
pub struct FieldConverters<'a> {
    types: Types<'a>,
    /// For rows, and for message keys.
    last: [Last; 2],
    pub seen: Seen,
}

/// The fields that the last object had, and the shapes that it came with.
type Last = (Names<Field>, [Option<Arc<Shape>>; 2]);

struct Types<'a> {
    /// The table's columns, and the user's.
    columns: Vec<&'a Column>,
    /// Those whose types can be trusted to match the database's.
    declared: Vec<&'a Column>,
    mode: Option<Decimals>,
    found: HashMap<String, (Option<&'a Column>, Logical)>,
}

#[derive(Clone, Copy)]
struct Field {
    logical: Logical,
    is_flag: bool,
    has_default: bool,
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

#[derive(Default)]
pub struct Values<'t> {
    pub members: Vec<Value<'t>>,
    /// The fields that hold a placeholder.
    pub missing: Vec<String>,
    /// Why a value could not be read. The key may still be.
    pub fault: Option<String>,
    is_rewritten: bool,
}

#[derive(Clone)]
pub struct Value<'t> {
    pub quoted: &'t [u8],
    pub json: Cow<'t, [u8]>,
}

impl<'t> Value<'t> {
    pub fn name(&self) -> Cow<'t, str> {
        json::name(self.quoted)
    }

    /// Whether it has just this name, with no escape in it.
    #[inline]
    pub fn is_named(&self, name: &str) -> bool {
        self.quoted.len() == name.len() + 2 && name.bytes().zip(&self.quoted[1..]).all(|(a, b)| a == *b && a != b'\\')
    }
}

impl<'t> Values<'t> {
    pub fn as_they_are(text: &'t [u8]) -> Result<Self, String> {
        let members = json::members(text)?.into_iter().map(|it| Value { quoted: it.quoted, json: it.value.into() });
        Ok(Self { members: members.collect(), ..Self::default() })
    }

    /// The value for a column, unless it is null.
    pub fn get(&self, column: &str) -> Option<&Value<'t>> {
        let exact = self.members.iter().rfind(|value| value.is_named(column));
        let found = exact.or_else(|| self.members.iter().rfind(|value| fold_name(&value.name()) == fold_name(column)));
        found.filter(|value| *value.json != *b"null")
    }

    pub fn get_any(&self, column: &str, aliases: &[String]) -> Option<&Value<'t>> {
        self.get(column).or_else(|| aliases.iter().find_map(|alias| self.get(alias)))
    }

    pub fn hash(&mut self, hashing: &Hashing) -> Result<(), String> {
        for value in self.members.iter_mut().filter(|value| hashing.touches(&value.name())) {
            let json = if let Cow::Owned(converted) = &value.json { unquoted_number(converted) } else { &value.json };
            if let Some(hashed) = hashing.field(&value.name(), json, false)? {
                (value.json, self.is_rewritten) = (hashed.into(), true);
            }
        }
        Ok(())
    }

    pub fn add(&mut self, value: &Value<'t>) {
        self.members.push(value.clone());
        self.is_rewritten = true;
    }

    fn convert_last(&mut self, mut logical: Logical, seen: &mut Seen) {
        let Some(value) = self.members.last_mut() else { return };
        if let Logical::DeclaredDecimal(_, mode @ None) = &mut logical {
            *mode = seen.decimals.get(&*value.name()).copied();
            if mode.is_none() {
                let shown = Decimals::of(&value.json);
                seen.has_doubt |= shown.is_none() && value.json.starts_with(b"\"");
                seen.decimals.extend(shown.map(|shown| (value.name().into_owned(), shown)));
            }
        }
        match logical.convert(&value.json) {
            Ok(None) => {}
            Ok(Some(converted)) => (value.json, self.is_rewritten) = (converted.into(), true),
            Err(why) => self.fault = Some(format!("{:?} {why}", value.name())),
        }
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

impl<'a> Types<'a> {
    fn logical(&mut self, name: &str, shapes: [Option<&Shape>; 2]) -> Logical {
        let (column, declared) = self.found.get(name).copied().unwrap_or_else(|| {
            let folded = fold_name(name);
            let find = |columns: &[&'a Column]| {
                let is_alike =
                    |it: &&&Column| [&it.name].into_iter().chain(it.notes.aliases()).any(|it| fold_name(it) == folded);
                columns.iter().find(|it| it.field() == name).or_else(|| columns.iter().find(is_alike)).copied()
            };
            let (column, declared) = (find(&self.columns), find(&self.declared));
            // A type that is not the user's gives no scale, but still tells an infinite time.
            let undeclared = match column.map(|column| Logical::declared(&column.kind, None)) {
                Some(Logical::DeclaredDecimal(..)) => Logical::UnscaledDecimal,
                other => other.unwrap_or(Logical::Unknown),
            };
            let found = (column, declared.map_or(undeclared, |column| Logical::declared(&column.kind, self.mode)));
            if self.found.len() < 10_000 {
                self.found.insert(name.to_owned(), found);
            }
            found
        });
        match shapes.into_iter().flatten().find_map(|shape| shape.logical.get(name)) {
            Some(logical) => column.map_or(*logical, |column| logical.for_column(column)),
            None => declared,
        }
    }
}

impl<'a> FieldConverters<'a> {
    pub fn new(columns: Vec<&'a Column>, declared: Vec<&'a Column>, mode: Option<Decimals>) -> Self {
        let types = Types { columns, declared, mode, found: HashMap::default() };
        Self { types, last: Default::default(), seen: Seen::default() }
    }

    /// Reads a row, or a message key with its own shape. The first of the `shapes` that has a field gives its type.
    pub fn read<'t>(
        &mut self,
        text: &'t [u8],
        shapes: [Option<&Arc<Shape>>; 2],
        is_key: bool,
    ) -> Result<Values<'t>, String> {
        let (types, seen, (names, last)) = (&mut self.types, &mut self.seen, &mut self.last[usize::from(is_key)]);
        if last.iter().zip(shapes).any(|(last, shape)| last.as_ref().map(Arc::as_ptr) != shape.map(Arc::as_ptr)) {
            (*names, *last) = (Names::default(), shapes.map(Option::<&_>::cloned));
        }
        let shapes = shapes.map(|shape| shape.map(|shape| &**shape));
        let default = |name: &str| shapes[0]?.defaults.get(name);
        let mut values = Values { members: Vec::with_capacity(16), ..Values::default() };
        json::object(text, |cursor, _| {
            let (mut more, mut place) = (cursor.open(b'}')?, 0);
            while more {
                let (quoted, field) = names.read(cursor, place, |name| Field {
                    logical: types.logical(name, shapes),
                    is_flag: name == DELETED_FLAG,
                    has_default: default(name).is_some(),
                })?;
                let value = cursor.value()?;
                (more, place) = (cursor.more(b'}')?, place + 1);
                if field.is_flag || toast::is_placeholder(value) {
                    values.missing.extend((!field.is_flag).then(|| json::name(quoted).into_owned()));
                    values.is_rewritten = true;
                    continue;
                }
                if field.has_default {
                    seen.has_default |= default(&json::name(quoted)).is_some_and(|it| value == it.as_bytes());
                    seen.has_kept_null |= value == b"null";
                }
                values.members.push(Value { quoted, json: value.into() });
                if field.logical.may_convert(value) {
                    values.convert_last(field.logical, seen);
                }
            }
            Ok(())
        })?;
        Ok(values)
    }
}
