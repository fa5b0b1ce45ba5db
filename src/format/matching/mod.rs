//! `erase --match`: finds a value in rows, in the JSON that they hold, and in records that never became rows.

mod record;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, StructArray};
use arrow_cast::cast;
use arrow_schema::{DataType, Field};
use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::Value;

pub use self::record::Record;
use super::{DOCUMENT, Expression, Hashing, Transform};
use crate::json::{self, quote};
use crate::model::{Column, Recipe, VARIANT, column_name, fold_name};
use crate::schema::RESCUED;

/// A field, and the values of which it must have one.
#[derive(Clone, Debug)]
pub struct Condition {
    pub path: Vec<String>,
    pub values: BTreeSet<String>,
    /// The other paths under which one table has had the field.
    aliases: Vec<Vec<String>>,
    /// What gives that table the field's value.
    transforms: Vec<Expression>,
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

/// Whether a cast would round it to another value.
fn is_too_fine(value: &str, kind: &DataType) -> bool {
    match kind {
        DataType::Decimal128(_, scale) => {
            let fraction = value.split_once('.').map_or("", |(_, digits)| digits.trim_end().trim_end_matches('0'));
            fraction.len() > *scale as usize || value.contains(['e', 'E'])
        }
        DataType::Date32 => value.contains(':'),
        _ => false,
    }
}

impl Condition {
    pub fn new(path: Vec<String>, values: BTreeSet<String>) -> Self {
        Self { path, values, aliases: Vec::new(), transforms: Vec::new() }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write COLUMN=VALUE, such as customer.email=ada@example.com")?;
        let path = Vec::from_iter(name.split('.').map(|step| step.trim().to_owned()));
        match path.iter().any(String::is_empty) || value.trim().is_empty() {
            true => Err("it needs both a column and a value; check that no variable in it is unset".to_owned()),
            false => Ok(Self::new(path, [value.to_owned()].into())),
        }
    }

    pub fn name(&self) -> String {
        self.path.join(".")
    }

    fn paths(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.path].into_iter().chain(&self.aliases)
    }

    /// With the names that one table's columns have and had, and its pipelines' transforms.
    pub fn in_table<'r>(&self, columns: &[Column], recipes: impl Iterator<Item = &'r Recipe>) -> Self {
        let (mut own, mut members, mut paths) = (self.clone(), columns, BTreeSet::from([self.path.clone()]));
        for (at, step) in self.path.iter().enumerate() {
            let Some(index) = Column::find(members, step).or(Column::find(members, &column_name(step))) else { break };
            let column = &members[index];
            let names = [&*column.name, column.field()].into_iter().chain(column.notes.aliases().map(String::as_str));
            for name in names.filter(|name| Column::find(members, name) == Some(index)) {
                let renamed = |path: &Vec<String>| [&path[..at], &[name.to_owned()], &path[at + 1..]].concat();
                paths.extend(Vec::from_iter(paths.iter().map(renamed)));
            }
            own.path[at].clone_from(&column.name);
            members = column.kind.members();
        }
        let sets = |text: &&String| paths.iter().any(|it| Recipe::column_of(text) == Recipe::column_of(&it.join(".")));
        let transforms = recipes.flat_map(|recipe| recipe.values("transform")).filter(sets);
        own.transforms =
            transforms.filter_map(|text| Some(Transform::parse(text).ok()?.expression().clone())).collect();
        own.aliases = paths.into_iter().filter(|path| *path != own.path).collect();
        own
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
        self.values.contains(text)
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

    fn in_struct(&self, rows: &StructArray, path: &[String]) -> Result<Vec<bool>> {
        let fields = || rows.fields().iter().zip(rows.columns());
        let named = |name: &String| {
            fields().find(|it| name == it.0.name()).or_else(|| fields().find(|it| is_named(name, it.0.name())))
        };
        match path.split_first().and_then(|(name, rest)| Some((named(name)?, rest))) {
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
                let exact = self.values.iter().filter(|value| !is_too_fine(value, kind));
                let typed = cast(&StringArray::from_iter(exact.map(Some)), kind)?;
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
        let within = |column: &str, path: &[String]| [&[column.to_owned()], path].concat();
        let documents = rows.column_by_name(&self.path[0]).is_none().then(|| within(DOCUMENT, &self.path));
        let rescued = self.paths().map(|path| within(RESCUED, path));
        for path in [self.path.clone()].into_iter().chain(rescued).chain(documents) {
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
}
