//! `erase --match`: finds a value in rows, in the JSON that they hold, and in records that never became rows.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, StructArray};
use arrow_cast::cast;
use arrow_schema::{DataType, Field};
use memchr::memmem;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::inflate::{inflate_into, is_compressed};
use super::{DOCUMENT, Hashing};
use crate::json::{self, quote};
use crate::model::{VARIANT, column_name, fold_name};
use crate::schema::RESCUED;

/// A shorter value is looked for only under its field's name, since by itself it could be anybody's.
const DISTINCT_BYTES: usize = 6;
/// The members by which envelopes and change events hold their records.
const WRAPPERS: [&str; 21] = [
    "after",
    "before",
    "payload",
    "value",
    "key",
    "Message",
    "detail",
    "data",
    "body",
    "Records",
    "logEvents",
    "message",
    "dynamodb",
    "NewImage",
    "OldImage",
    "Keys",
    "Item",
    "updateDescription",
    "updatedFields",
    "patch",
    "$set",
];

/// A field, and the values of which it must have one.
#[derive(Clone, Debug)]
pub struct Condition {
    pub path: Vec<String>,
    pub values: Vec<String>,
}

/// All of its conditions must hold.
#[derive(Clone, Debug)]
pub struct Matcher(pub Vec<Condition>);

fn is_named(name: &str, wanted: &str) -> bool {
    name.eq_ignore_ascii_case(wanted) || fold_name(&column_name(name)) == fold_name(wanted)
}

fn parsed(text: &str) -> Option<Value> {
    text.trim_start().starts_with(['{', '[']).then(|| serde_json::from_str(text).ok()).flatten()
}

impl Condition {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write COLUMN=VALUE, such as customer.email=ada@example.com")?;
        let path = Vec::from_iter(name.split('.').map(|step| step.trim().to_owned()));
        match path.iter().any(String::is_empty) || value.trim().is_empty() {
            true => Err("it needs both a column and a value; check that no variable in it is unset".to_owned()),
            false => Ok(Self { path, values: vec![value.trim().to_owned()] }),
        }
    }

    pub fn name(&self) -> String {
        self.path.join(".")
    }

    /// Also looks for the hashes that stand for its values.
    pub fn add_hashes(&mut self, hashing: &Hashing) {
        let hash =
            |value: &String| serde_json::from_slice(&hashing.field(&self.name(), &quote(value), false).ok()??).ok();
        self.values.extend(Vec::<String>::from_iter(self.values.iter().filter_map(hash)));
    }

    fn is_value(&self, text: &str) -> bool {
        // A dead letter's hash has a tag.
        let text =
            if Hashing::is_tagged(text) { text.rsplit(':').next().unwrap_or(text).trim_end_matches('#') } else { text };
        self.values.iter().any(|value| value == text)
    }

    /// `None` if it has no such field.
    fn in_json(&self, json: &Value, path: &[String]) -> Option<bool> {
        match (json, path) {
            (Value::Array(items), _) => items.iter().filter_map(|item| self.in_json(item, path)).max(),
            (Value::String(text), []) => Some(self.is_value(text)),
            (Value::String(text), _) => self.in_json(&parsed(text)?, path),
            // MongoDB and DynamoDB put a type's name around a value.
            (Value::Object(typed), []) => {
                Some(typed.len() == 1 && typed.values().any(|it| self.in_json(it, path) == Some(true)))
            }
            (Value::Object(members), _) => {
                let inside = |(name, value): (&String, &Value)| {
                    let steps = (1..=path.len()).find(|steps| is_named(name, &path[..*steps].join(".")))?;
                    self.in_json(value, &path[steps..])
                };
                members.iter().filter_map(inside).max()
            }
            (Value::Null, _) | (_, [_, ..]) => None,
            (plain, []) => Some(self.is_value(&plain.to_string())),
        }
    }

    fn in_wrapped(&self, json: &Value) -> Option<bool> {
        match json {
            Value::String(text) => self.in_wrapped(&parsed(text)?),
            Value::Array(items) => items.iter().filter_map(|item| self.in_wrapped(item)).max(),
            _ => WRAPPERS
                .iter()
                .filter_map(|it| self.in_wrapped(json.get(it)?))
                .max()
                .max(self.in_json(json, &self.path)),
        }
    }

    /// Whether it is there as a word of its own: after its field's name, or anywhere if it is distinct.
    fn in_text(&self, text: &[u8]) -> bool {
        let name = self.path.last().map_or(&[][..], |name| name.as_bytes());
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_-".contains(byte);
        self.values.iter().any(|value| {
            memmem::find_iter(text, value).any(|at| {
                let (before, after) = (&text[..at], &text[at + value.len()..]);
                let is_dotted =
                    |near: Option<&u8>, far: Option<&u8>| near == Some(&b'.') && far.is_some_and(is_in_word);
                let label =
                    &before[..before.iter().rposition(|byte| !b"\"\\':= ".contains(byte)).map_or(0, |it| it + 1)];
                let word = &label[label.iter().rposition(|byte| !is_in_word(byte)).map_or(0, |it| it + 1)..];
                !before.last().into_iter().chain(after.first()).any(is_in_word)
                    && !is_dotted(before.last(), before.iter().nth_back(1))
                    && !is_dotted(after.first(), after.get(1))
                    && (value.len() >= DISTINCT_BYTES || word.eq_ignore_ascii_case(name))
            })
        })
    }

    fn in_record(&self, bytes: &[u8]) -> bool {
        let mut plain = Vec::new();
        let bytes = if is_compressed(bytes) && inflate_into(bytes, &mut plain, true) { &plain } else { bytes };
        match serde_json::from_slice::<Value>(bytes) {
            Ok(json) => self.in_wrapped(&json).unwrap_or_else(|| self.in_text(json.to_string().as_bytes())),
            Err(_) => self.in_text(bytes),
        }
    }

    fn in_struct(&self, rows: &StructArray, path: &[String]) -> Result<Vec<bool>> {
        let mut fields = rows.fields().iter().zip(rows.columns());
        match path.split_first().and_then(|(name, rest)| Some((fields.find(|it| is_named(name, it.0.name()))?, rest))) {
            Some(((field, values), rest)) => self.in_column(field, values, rest),
            None => Ok(vec![false; rows.len()]),
        }
    }

    fn in_column(&self, field: &Field, values: &ArrayRef, path: &[String]) -> Result<Vec<bool>> {
        let any_of = |offsets: &[i32], found: Vec<bool>| {
            Vec::from_iter(offsets.windows(2).map(|span| found[span[0] as usize..span[1] as usize].contains(&true)))
        };
        let in_json = |text: &str| serde_json::from_str(text).is_ok_and(|it| self.in_json(&it, path) == Some(true));
        let found = match (values.data_type(), path) {
            _ if field.extension_type_name() == Some(VARIANT) => {
                (0..values.len()).map(|row| values.is_valid(row) && in_json(&json::variant(values, row))).collect()
            }
            (DataType::Struct(_), _) => self.in_struct(values.as_struct(), path)?,
            (DataType::List(item), _) => {
                let lists = values.as_list::<i32>();
                any_of(lists.offsets(), self.in_column(item, lists.values(), path)?)
            }
            (DataType::Map(..), [key, rest @ ..]) => {
                let (maps, keys) = (values.as_map(), cast(values.as_map().keys(), &DataType::Utf8)?);
                let found = self.in_column(&maps.entries().fields()[1], maps.values(), rest)?;
                let entries = keys.as_string::<i32>().iter().zip(found);
                any_of(maps.offsets(), entries.map(|(own, is_found)| is_found && own == Some(key)).collect())
            }
            (DataType::Utf8, [_, ..]) => {
                values.as_string::<i32>().iter().map(|text| text.is_some_and(in_json)).collect()
            }
            (DataType::Map(..) | DataType::Null, []) | (_, [_, ..]) => vec![false; values.len()],
            (kind, []) => {
                // Both are spelled as their type is, so that 7.50 finds 7.5.
                let typed = cast(&StringArray::from_iter_values(&self.values), kind)?;
                let (wanted, texts) = (cast(&typed, &DataType::Utf8)?, cast(values, &DataType::Utf8)?);
                let is_wanted = |text: &str| {
                    wanted.as_string::<i32>().iter().flatten().any(|value| value == text)
                        || (field.name() == super::DOCUMENT_ID && in_json(text))
                };
                texts.as_string::<i32>().iter().map(|text| text.is_some_and(is_wanted)).collect()
            }
        };
        Ok(found.into_iter().enumerate().map(|(row, is_found)| is_found && values.is_valid(row)).collect())
    }

    fn in_rows(&self, rows: &RecordBatch, file: &str) -> Result<Vec<bool>> {
        let is_its_folder = |folder: &str| {
            let folder = percent_decode_str(folder).decode_utf8_lossy();
            folder.split_once('=').is_some_and(|(name, value)| is_named(&self.name(), name) && self.is_value(value))
        };
        if file.split('/').any(is_its_folder) {
            return Ok(vec![true; rows.num_rows()]);
        }
        let (rows, mut found) = (StructArray::from(rows.clone()), vec![false; rows.num_rows()]);
        let within = |column: &str| [&[column.to_owned()], &self.path[..]].concat();
        let documents = rows.column_by_name(&self.path[0]).is_none().then(|| within(DOCUMENT));
        for path in [self.path.clone(), within(RESCUED)].into_iter().chain(documents) {
            found.iter_mut().zip(self.in_struct(&rows, &path)?).for_each(|(any, is_found)| *any |= is_found);
        }
        Ok(found)
    }
}

impl Matcher {
    /// `file` is their file's path, whose folders may hold values that they do not.
    pub fn rows(&self, rows: &RecordBatch, file: &str) -> Result<Vec<bool>> {
        let mut all = vec![true; rows.num_rows()];
        for condition in &self.0 {
            all.iter_mut().zip(condition.in_rows(rows, file)?).for_each(|(all, is_found)| *all &= is_found);
        }
        Ok(all)
    }

    /// A record as its source sent it, in any number of parts.
    pub fn record(&self, parts: &[&[u8]]) -> bool {
        self.0.iter().all(|condition| parts.iter().any(|part| condition.in_record(part)))
    }

    /// Whether some text of the log may hold the start of a value, as a bound that was cut short does.
    pub fn may_be_in(&self, text: &str) -> bool {
        let text = percent_decode_str(&percent_decode_str(text).decode_utf8_lossy()).decode_utf8_lossy().into_owned();
        self.0.iter().any(|condition| {
            let mut starts = condition.values.iter().filter_map(|value| value.get(..value.floor_char_boundary(24)));
            condition.in_text(text.as_bytes()) || starts.any(|start| start.len() > 20 && text.contains(start))
        })
    }
}
