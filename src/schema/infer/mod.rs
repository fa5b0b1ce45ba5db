//! What records' values say of their columns: the types of new ones, wider types, and how times are written.
//!
//! A value's effect depends only on those before it, so the outcome is the same wherever flushes end.

mod maps;
mod node;

use std::sync::Arc;

pub use self::node::free_name;
use self::node::{Members, Node, Shape};
use super::numbers::{Holders, holds_integer};
use super::time;
use crate::json::{self, Cursor, Number, Parse};
use crate::model::{CellKind, Column, CsvHeader, MAX_NAME_BYTES, TimeUnit, Type, fold_name};

/// Inference adds no column once the table has this many, nested ones counted.
pub const MAX_COLUMNS: usize = 1000;
/// Deeper values are kept as JSON text. Readers fail on schemas that are nested much further.
const MAX_NESTING: usize = 20;
/// Bounds what is remembered about fields that have no type yet.
const MAX_NAMES: usize = 10 * MAX_COLUMNS;

#[derive(Clone, Copy)]
pub struct Powers {
    pub adds: bool,
    /// Types may widen, objects may become maps, and fields that fold alike may each get a column.
    pub follows: bool,
    pub settles_units: bool,
}

#[derive(Clone)]
pub struct Inference {
    root: Members,
    observer: Observer,
    has_wide_struct: bool,
}

#[derive(Clone)]
struct Observer {
    powers: Powers,
    /// How many more columns, and how many more names, there is room for.
    columns: usize,
    names: usize,
    scratch: Vec<u8>,
    /// That of the file which the record is from.
    csv: Option<Arc<CsvHeader>>,
}

impl Inference {
    /// Fields with a `reserved` name never become columns. `expected` are new columns, which have no type yet.
    pub fn new(settled: &[Column], expected: Vec<Column>, reserved: &[&str], powers: Powers) -> Self {
        let mut root = Members::of(settled);
        for name in reserved {
            let index = Column::find(settled, name).unwrap_or_else(|| root.add(Node::unknown(name)));
            root.nodes[index].shape = Shape::Reserved;
        }
        expected.into_iter().for_each(|column| _ = root.add(Node { column, ..Node::unknown("") }));
        let columns = MAX_COLUMNS.saturating_sub(root.nodes.iter().map(Node::leaves).sum());
        let has_wide_struct = powers.follows && settled.iter().flat_map(Column::walk).any(maps::is_candidate);
        let names = if powers.adds { MAX_NAMES } else { 0 };
        Self { root, has_wide_struct, observer: Observer { powers, columns, names, scratch: Vec::new(), csv: None } }
    }

    /// Takes in one JSON object. Text that is anything else teaches nothing, and gives false.
    pub fn observe(&mut self, text: &[u8], csv: Option<Arc<CsvHeader>>) -> bool {
        self.observer.csv = csv;
        let mut cursor = Cursor::new(text);
        let valid = simdutf8::basic::from_utf8(text).is_ok()
            && cursor.peek() == b'{'
            && cursor.skip().and_then(|_| cursor.end()).is_ok();
        valid && self.observer.members(&mut self.root, &mut Cursor::new(text.trim_ascii_start()), 1).is_ok()
    }

    /// The settled columns with what they want, then the new ones. Partitions are derived from the `timed` paths.
    pub fn columns(&self, timed: &[&[String]]) -> Vec<Column> {
        self.root.columns(timed)
    }

    /// Whether a field with no column could change anything.
    pub fn may_grow(&self) -> bool {
        self.observer.powers.adds && (self.observer.columns > 0 || self.has_wide_struct)
    }
}

impl Observer {
    /// Gives how many of the object's fields have values, and how many of those had no type.
    fn members(&mut self, members: &mut Members, cursor: &mut Cursor, depth: usize) -> Parse<(usize, usize)> {
        let (mut object, mut valued, mut fresh) = (Some(*cursor).filter(|_| self.powers.follows), 0, 0);
        let mut more = cursor.open(b'}')?;
        while more {
            let mut scratch = std::mem::take(&mut self.scratch);
            let name = cursor.name(&mut scratch)?;
            let mut index = self.find(members, name);
            if index.is_some_and(|index| members.nodes[index].column.field().as_bytes() != name)
                && let Some(mut object) = object.take()
            {
                self.split(members, object.value()?);
                index = self.find(members, name);
            }
            self.scratch = scratch;
            cursor.colon()?;
            if cursor.peek() != b'n' {
                valued += 1;
                fresh += usize::from(index.is_none_or(|index| !members.nodes[index].has_type()));
            }
            match index {
                Some(index) => self.value(&mut members.nodes[index], cursor, depth)?,
                None => drop(cursor.skip()?),
            }
            more = cursor.more(b'}')?;
        }
        Ok((valued, fresh))
    }

    fn find(&mut self, members: &mut Members, name: &[u8]) -> Option<usize> {
        if let Some(index) = members.exact.get(name) {
            return Some(*index);
        }
        let text = String::from_utf8_lossy(Some(name).filter(|name| name.len() <= MAX_NAME_BYTES)?);
        let found = members.folded.get(&fold_name(&text)).copied();
        let Some(names) = self.names.checked_sub(1) else { return found };
        let index = found.unwrap_or_else(|| members.add(Node::unknown(&text)));
        self.names = names;
        members.exact.insert(name.to_vec(), index);
        Some(index)
    }

    /// Gives a column of its own to each of an object's fields that would share one.
    fn split(&mut self, members: &mut Members, object: &[u8]) {
        let fields = json::members(object).unwrap_or_default();
        let mut found: Vec<_> =
            fields.iter().filter_map(|field| Some((self.find(members, field.name.as_bytes())?, &field.name))).collect();
        found.sort_by_key(|(index, name)| (*index, members.nodes[*index].column.field() != **name));
        for sharing in found.chunk_by(|a, b| a.0 == b.0) {
            let (index, first) = sharing[0];
            for (_, name) in sharing.iter().filter(|(_, name)| *name != first) {
                let is_shared = members.exact.get(name.as_bytes()).is_none_or(|known| *known == index);
                if is_shared && self.names > 0 && !matches!(members.nodes[index].shape, Shape::Reserved) {
                    self.names -= 1;
                    members.add_twin(name);
                }
            }
        }
    }

    fn value(&mut self, node: &mut Node, cursor: &mut Cursor, depth: usize) -> Parse<()> {
        let first = cursor.peek();
        // An empty object or array says nothing against what comes after it.
        let is_open = matches!(node.shape, Shape::Unknown) || (self.powers.follows && !node.has_type());
        match (first, &node.shape) {
            (b'n', _) | (_, Shape::Reserved) => return cursor.skip().map(drop),
            (b'{', Shape::Struct(_)) | (b'[', Shape::Array(_)) => {}
            _ if !is_open || depth >= MAX_NESTING => {}
            (b'{', _) => node.shape = Shape::Struct(Members::default()),
            (b'[', _) => node.shape = Shape::Array(Box::new(Node::unknown("element"))),
            _ => node.shape = Shape::Unknown,
        }
        match (first, &mut node.shape) {
            (b'{', Shape::Struct(members)) => {
                let start = *cursor;
                let (valued, fresh) = self.members(members, cursor, depth + 1)?;
                let (may_change, is_full) = (self.powers.follows && !node.column.notes.is_fixed, self.columns == 0);
                if may_change
                    && fresh > 0
                    && let Some(value) = maps::value_of(members, valued, fresh, is_full)
                {
                    let before = node.leaves();
                    node.shape = Shape::Map(Box::new(value));
                    self.columns = (self.columns + before).saturating_sub(node.leaves());
                    return self.value(node, &mut { start }, depth);
                }
                Ok(())
            }
            (b'[', Shape::Array(item)) | (b'{', Shape::Map(item)) => {
                let closer = if first == b'[' { b']' } else { b'}' };
                let mut more = cursor.open(closer)?;
                while more {
                    if first == b'{' {
                        cursor.name(&mut self.scratch)?;
                        cursor.colon()?;
                    }
                    self.value(item, cursor, depth + 1)?;
                    more = cursor.more(closer)?;
                }
                Ok(())
            }
            _ => self.plain(node, cursor),
        }
    }

    /// One value does not show that a column holds dates, but a CSV file's first rows do.
    fn kind_of_text(&self, text: &[u8], column: &Column) -> Type {
        let holds_times = || {
            let field = self.csv.as_ref()?.fields.iter().find(|field| field.name == column.field())?;
            Some(matches!(field.kind, CellKind::Time(_) | CellKind::Unknown))
        };
        let is_date = || self.csv.is_some() && matches!(text, [_, _, _, _, b'-', _, _, b'-', _, _]);
        match time::rfc3339(text) {
            Some(_) if holds_times() != Some(false) => Type::Timestamp,
            None if is_date() && time::date(text, None).is_some() && holds_times() == Some(true) => Type::Date,
            _ => Type::String,
        }
    }

    /// A value that is not taken apart.
    fn plain(&mut self, node: &mut Node, cursor: &mut Cursor) -> Parse<()> {
        let (follows, mut scratch) = (self.powers.follows, std::mem::take(&mut self.scratch));
        let (mut number, mut holders, mut is_finer_than_date) = (None, Holders::default(), false);
        let seen = match cursor.peek() {
            b'"' => {
                let text = cursor.string(&mut scratch)?;
                node.order = node.order.or_else(|| time::order_shown(text));
                if node.column.kind.is_time() {
                    let order = node.column.notes.date_order.or(node.order);
                    node.see_number(Number::in_string(text).filter(|_| text.len() > 8 && self.powers.settles_units));
                    is_finer_than_date = node.column.kind == Type::Date
                        && time::timestamp(text, order).is_some()
                        && time::date(text, order).is_none();
                }
                if node.column.kind == Type::String { Type::String } else { self.kind_of_text(text, &node.column) }
            }
            b't' | b'f' => cursor.skip().map(|_| Type::Boolean)?,
            b'{' | b'[' => cursor.skip().map(|_| Type::String)?,
            _ => {
                number = cursor.number().ok();
                holders = match number {
                    Some(number) => Holders::of_number(number, follows),
                    None => cursor.non_finite().map(|_| Holders::DOUBLE)?,
                };
                node.see_number(number.filter(|_| self.powers.settles_units));
                holders.narrowest().unwrap_or(Type::String)
            }
        };
        let is_text = cursor.text[cursor.at - 1] == b'"';
        self.scratch = scratch;
        let Shape::Plain(known, held_by) = &mut node.shape else {
            if node.is_settled || (node.has_type() && follows) || (self.columns == 0 && !node.has_type()) {
                return Ok(());
            }
            self.columns -= usize::from(!node.has_type());
            let is_first = matches!(node.shape, Shape::Unknown);
            node.shape = Shape::Plain(if is_first { seen } else { Type::String }, holders);
            return Ok(());
        };
        let (notes, is_new) = (&node.column.notes, !node.is_settled);
        if *known == Type::String || (!is_new && (!follows || notes.is_fixed)) {
            return Ok(());
        }
        match held_by.and(holders).narrowest() {
            Some(_) if number.is_some_and(|number| holds_integer(known, number)) => {}
            Some(Type::WIDE_FRACTION) if notes.is_typed => *known = Type::String,
            Some(wider) => (*known, *held_by) = (wider, held_by.and(holders)),
            None if is_finer_than_date => *known = Type::Timestamp,
            None if is_new && *known == Type::Date && seen == Type::Timestamp => *known = seen,
            None if *known == Type::Timestamp && seen == Type::Date => {}
            None if is_new && !follows && *known != seen => *known = Type::String,
            // Text among a new column's numbers may as well be the rule as the exception.
            None if is_new && is_text && held_by.narrowest().is_some() => *known = Type::String,
            None => {}
        }
        Ok(())
    }
}

impl Node {
    fn see_number(&mut self, number: Option<Number>) {
        if self.unit.is_none() {
            let whole = number.and_then(|number| number.to_long().or_else(|| number.shifted(0)?.0.try_into().ok()));
            self.unit = whole.and_then(TimeUnit::shown_by);
        }
    }
}
