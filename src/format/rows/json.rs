//! Walks one record's text and its columns side by side.

use std::collections::BTreeSet;

use crate::json::{Cursor, Number, Syntax, minify_into, non_finite};
use crate::model::{MAX_NAME_BYTES, TimeUnit, Type};
use crate::schema::{Builder, Fields, Found, STEP, SchemaChanges, Target, Values, time};

/// Bounds the warnings about input whose field names never repeat.
const MOST_REMARKS: usize = 100;

/// What the user is to be told of a field, by its path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remark {
    Ignored(String),
    /// A value was rescued, since only this option could say how to read it.
    Unsettled(String, &'static str),
}

impl Remark {
    pub fn words(&self, table: &str) -> String {
        match self {
            Self::Ignored(field) => format!(
                "the field {field:?} is not a column of {table}, and is left out; use --schema-changes add to keep it"
            ),
            Self::Unsettled(field, option) => format!(
                "no value of {field:?} in {table} has shown how to read its times, so they are in _rescued_data until one \
                 does; say it with {option}, here and in `alluvium rewrite`"
            ),
        }
    }
}

/// A null takes as much memory as a value, so a short text can fill a great deal of it. No text
/// of 16 MiB has this many values.
pub const MESSAGE_CELLS: usize = 9 << 20;

pub fn too_many_cells() -> String {
    format!(
        "with their nulls, its columns would hold over {MESSAGE_CELLS} values; split it, or make its sparse objects a map with --schema"
    )
}

/// Whether inference has seen the text that is being decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    /// It has not: stop at anything that might change the schema.
    Tentative,
    /// It has: what still does not fit never will.
    Inferred,
}

/// Why a record did not become a row.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Bad(String),
    NeedsInference,
    NeedsRescueColumn,
}

/// A [`Refusal`] that is cheap to return. Its words wait in the workspace.
#[derive(Clone, Copy)]
pub enum Stop {
    Syntax(Syntax),
    Misfit,
    NeedsInference,
}

impl From<Syntax> for Stop {
    #[inline(always)]
    fn from(syntax: Syntax) -> Self {
        Self::Syntax(syntax)
    }
}

/// Buffers that outlive a record, so that a record allocates nothing.
#[derive(Default)]
pub struct Workspace {
    /// The row's `_rescued_data`, without its closing brace.
    pub rescued: Vec<u8>,
    pub remarks: BTreeSet<Remark>,
    pub time_unit: TimeUnit,
    /// The values and nulls that the current message has added to the columns.
    pub cells: usize,
    pub scratch: Vec<u8>,
    /// The array indices and map keys that lead to the cursor.
    steps: Vec<PathStep>,
    misfit: String,
}

impl Workspace {
    #[inline]
    pub fn clear(&mut self) {
        self.rescued.clear();
        self.steps.clear();
    }
}

#[derive(Clone, Copy)]
enum PathStep {
    Index(usize),
    Key(usize, usize),
}

pub struct Reader<'a> {
    pub cursor: Cursor<'a>,
    pub target: &'a Target,
    pub certainty: Certainty,
    pub workspace: &'a mut Workspace,
}

impl Reader<'_> {
    #[inline]
    pub fn record(&mut self, fields: &mut Fields, row: usize) -> Result<(), Stop> {
        if self.cursor.peek() != b'{' {
            let text = excerpt(self.cursor.rest());
            return Err(self.fail(format!("the text `{text}` is not a JSON object; a record must be one")));
        }
        self.object(fields, row)?;
        Ok(self.cursor.end()?)
    }

    #[cold]
    pub fn refusal(&mut self, stop: Stop) -> Refusal {
        match stop {
            Stop::Syntax(syntax) => Refusal::Bad(self.cursor.explain(syntax)),
            Stop::Misfit => Refusal::Bad(std::mem::take(&mut self.workspace.misfit)),
            Stop::NeedsInference => Refusal::NeedsInference,
        }
    }

    fn object(&mut self, fields: &mut Fields, row: usize) -> Result<(), Stop> {
        let mut previous = fields.start();
        let mut more = self.cursor.open(b'}')?;
        while more {
            self.cursor.peek();
            let index = match fields.predict(previous, self.cursor.rest()) {
                Some((index, length)) => {
                    self.cursor.at += length;
                    Some(index)
                }
                None => self.unexpected_name(fields, previous, row)?,
            };
            if let Some(index) = index {
                self.cursor.colon()?;
                self.member(&mut fields.builders[index], row)?;
                previous = index;
            }
            more = self.cursor.more(b'}')?;
        }
        Ok(())
    }

    /// Reads a name that was not predicted. If no column takes it, deals with its value too.
    #[inline(never)]
    fn unexpected_name(&mut self, fields: &mut Fields, previous: usize, row: usize) -> Result<Option<usize>, Stop> {
        let start = self.cursor.at;
        let name = self.cursor.name(&mut self.workspace.scratch)?;
        let found = match fields.find(previous, self.cursor.since(start), name, row) {
            Found::Column(index) => return Ok(Some(index)),
            other => other,
        };
        self.cursor.colon()?;
        self.cursor.peek();
        let start = self.cursor.at;
        let may_split =
            matches!(found, Found::Taken) && self.certainty == Certainty::Tentative && self.target.follows();
        if may_split && self.target.may_grow() {
            return Err(Stop::NeedsInference);
        }
        if !self.cursor.skip()? {
            return Ok(None);
        }
        if name.len() > MAX_NAME_BYTES {
            let name = excerpt(name);
            return Err(self.fail(format!(
                "the name of its field {name:?} is longer than {MAX_NAME_BYTES} bytes; shorten it, or make its object a map with --schema"
            )));
        }
        let path = format!("{}{}", fields.path, String::from_utf8_lossy(name).replace(STEP, "\\0"));
        match (found, self.target.settings.changes) {
            _ if self.certainty == Certainty::Tentative && self.target.may_grow() => return Err(Stop::NeedsInference),
            (_, SchemaChanges::Follow | SchemaChanges::Add) => self.rescue(&path, start),
            (Found::Taken, _) => {
                let path = self.path(&path);
                return Err(self.fail(format!(
                    "{path:?} and another field mean the same column; redrive with --schema-changes add to rescue it"
                )));
            }
            (_, SchemaChanges::Ignore) => self.remark(Remark::Ignored(path.replace(STEP, ""))),
            (_, SchemaChanges::Reject) => {
                let path = self.path(&path);
                return Err(
                    self.fail(format!("{path:?} is not a column; add it, or redrive with --schema-changes add"))
                );
            }
        }
        Ok(None)
    }

    /// Reads the value for one row of a column.
    #[inline(always)]
    pub fn member(&mut self, builder: &mut Builder, row: usize) -> Result<(), Stop> {
        builder.seek(row);
        let first = self.cursor.peek();
        let start = self.cursor.at;
        let unit = self.workspace.time_unit;
        // An inferred type changes where a settled one converts.
        let open = (builder.provisional && self.certainty == Certainty::Tentative) || builder.is_strict;
        let stored = match (first, &mut builder.values) {
            (b'"', Values::Bytes { offsets, data }) if matches!(builder.column.kind, Type::String) => {
                self.cursor.string_into(data)?;
                offsets.push(data.len() as i32);
                builder.nulls.push_value();
                true
            }
            (b'"', _) => {
                let text = self.cursor.string(&mut self.workspace.scratch)?;
                match builder.column.kind {
                    Type::Timestamp
                        if !builder.is_strict
                            && let Some(micros) = time::rfc3339(text) =>
                    {
                        builder.push_integer(micros)
                    }
                    _ => !open && builder.push_text(text, unit),
                }
            }
            (b'-' | b'0'..=b'9', _) if let Ok(number) = self.cursor.number() => {
                let natural = match builder.column.kind {
                    Type::Long | Type::Integer | Type::Short | Type::Byte | Type::Decimal { .. } => number.is_integer(),
                    Type::Double => !builder.is_strict,
                    Type::String => true,
                    _ => false,
                };
                (natural || !(open || builder.may_widen)) && builder.push_number(number, unit)
            }
            (b'N' | b'I' | b'-', _) => {
                self.cursor.non_finite()?;
                let takes_it = matches!(builder.column.kind, Type::Float | Type::Double | Type::String);
                takes_it && builder.push_text(self.cursor.since(start), unit)
            }
            (b't' | b'f', _) => builder.push_boolean(self.cursor.boolean()?),
            (b'n', _) => {
                builder.null_row = Some(row);
                return Ok(self.cursor.word(b"null")?);
            }
            _ => self.container(first, builder, row)?,
        };
        if stored || builder.push_variant(self.cursor.since(start)) { Ok(()) } else { self.misfit(builder, start) }
    }

    fn container(&mut self, first: u8, builder: &mut Builder, row: usize) -> Result<bool, Stop> {
        match (first, &mut builder.values) {
            (b'{', Values::Struct(fields)) if matches!(builder.column.kind, Type::Struct(_)) => {
                self.object(fields, row)?;
                if let Some(index) = fields.required.iter().find(|index| !fields.builders[**index].has_value(row)) {
                    return Err(self.fail(fields.builders[*index].missing()));
                }
            }
            (b'[', Values::Repeated { offsets, children }) if children.len() == 1 => {
                self.array(&mut children[0])?;
                offsets.push(children[0].len() as i32);
            }
            (b'{', Values::Repeated { offsets, children }) if children.len() == 2 => {
                let (keys, values) = children.split_at_mut(1);
                self.map(&mut keys[0], &mut values[0])?;
                offsets.push(children[0].len() as i32);
            }
            (_, values) => {
                let start = self.cursor.at;
                self.cursor.skip()?;
                let (Values::Bytes { offsets, data }, Type::String) = (values, &builder.column.kind) else {
                    return Ok(false);
                };
                minify_into(self.cursor.since(start), data);
                offsets.push(data.len() as i32);
            }
        }
        builder.nulls.push_value();
        Ok(true)
    }

    fn array(&mut self, items: &mut Builder) -> Result<(), Stop> {
        let first = items.len();
        let mut more = self.cursor.open(b']')?;
        while more {
            self.item(items, PathStep::Index(items.len() - first))?;
            more = self.cursor.more(b']')?;
        }
        Ok(())
    }

    fn map(&mut self, keys: &mut Builder, values: &mut Builder) -> Result<(), Stop> {
        let mut more = self.cursor.open(b'}')?;
        while more {
            self.cursor.peek();
            let start = self.cursor.at;
            let key = self.cursor.name(&mut self.workspace.scratch)?;
            let step = PathStep::Key(start + 1, self.cursor.at - 1);
            if !keys.push_text(key, self.workspace.time_unit) {
                let (key, path) = (excerpt(self.cursor.since(start)), keys.path.replace(STEP, ""));
                return Err(self.fail(format!("{path:?} has the key {key}, but its keys are {}", keys.column.kind)));
            }
            self.cursor.colon()?;
            self.item(values, step)?;
            more = self.cursor.more(b'}')?;
        }
        Ok(())
    }

    #[inline(always)]
    fn item(&mut self, items: &mut Builder, step: PathStep) -> Result<(), Stop> {
        let index = items.len();
        self.workspace.cells += items.leaves;
        if self.workspace.cells > MESSAGE_CELLS {
            return Err(self.fail(too_many_cells()));
        }
        self.workspace.steps.push(step);
        self.member(items, index)?;
        if items.len() == index {
            if !items.column.nullable {
                return Err(self.fail(items.missing()));
            }
            items.pad(index + 1);
        }
        self.workspace.steps.pop();
        Ok(())
    }

    #[cold]
    fn misfit(&mut self, builder: &Builder, start: usize) -> Result<(), Stop> {
        let (json, unit) = (self.cursor.since(start), self.workspace.time_unit);
        let (text, is_tentative) = (crate::json::string(json), self.certainty == Certainty::Tentative);
        let is_number = Number::scan(json).is_some() || non_finite(json).is_some();
        let option = match &builder.column.kind {
            kind if !kind.is_time() => None,
            kind => {
                unsettled_by(builder, text.as_ref().map_or(json, |text| text.as_bytes()), *kind != Type::Date, unit)
            }
        };
        let may_widen = builder.may_widen && (is_number || builder.column.kind == Type::Date);
        if is_tentative && (builder.provisional || may_widen || option.is_some()) {
            return Err(Stop::NeedsInference);
        }
        if self.target.settings.changes.adds() && !builder.essential {
            option
                .into_iter()
                .for_each(|option| self.remark(Remark::Unsettled(builder.path.replace(STEP, ""), option)));
            self.rescue(&builder.path, start);
            return Ok(());
        }
        let (path, value) = (self.path(&builder.path), excerpt(self.cursor.since(start)));
        let redrive = option.map(|option| format!("nothing in it shows how that is meant, so redrive with {option}"));
        let cure = match (&builder.column.kind, builder.essential) {
            _ if let Some(redrive) = &redrive => redrive,
            _ if builder.column.notes.wanted_type.is_some() => "run `alluvium rewrite` to widen it, and then redrive",
            (Type::Date | Type::Timestamp | Type::TimestampNtz, _) => "write it as 2024-03-25 or 2024-03-25T14:05:00Z",
            (_, true) => "correct it at its producer",
            (_, false) => "redrive with --schema-changes add to rescue the value",
        };
        Err(self.fail(format!("{path:?} is {value}, but the column is {}; {cure}", builder.column.kind)))
    }

    fn remark(&mut self, remark: Remark) {
        if self.workspace.remarks.len() < MOST_REMARKS {
            self.workspace.remarks.insert(remark);
        }
    }

    fn rescue(&mut self, path: &str, start: usize) {
        let path = serde_json::Value::String(self.path(path)).to_string();
        let rescued = &mut self.workspace.rescued;
        rescued.push(if rescued.is_empty() { b'{' } else { b',' });
        rescued.extend_from_slice(path.as_bytes());
        rescued.push(b':');
        minify_into(self.cursor.since(start), rescued);
    }

    /// A column's path with the indices and keys of this place in it.
    fn path(&self, path: &str) -> String {
        let mut parts = path.split(STEP);
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for (step, part) in self.workspace.steps.iter().zip(parts) {
            filled += &match *step {
                PathStep::Index(index) => format!("[{index}]{part}"),
                PathStep::Key(start, end) => {
                    format!(".{}{part}", String::from_utf8_lossy(&self.cursor.text[start..end]))
                }
            };
        }
        filled
    }

    #[cold]
    fn fail(&mut self, why: String) -> Stop {
        self.workspace.misfit = why;
        Stop::Misfit
    }
}

/// The option that would say how to read a time, if its column has not settled that.
pub fn unsettled_by(builder: &Builder, text: &[u8], takes_numbers: bool, unit: TimeUnit) -> Option<&'static str> {
    if builder.column.notes.date_order.is_none() && time::orders(text).next().is_some() {
        return Some("--date-order");
    }
    (takes_numbers && builder.unit(unit).is_none() && Number::in_string(text).is_some()).then_some("--time-unit")
}

/// The start of some input, safe to put on one line of a log.
fn excerpt(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(&text[..text.len().min(400)]);
    let mut shown: String = text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if text.chars().nth(60).is_some() {
        shown.push('…');
    }
    shown
}
