//! Finds the types of fields that the table has no column for.
//!
//! A field that has only been null, `[]` or `{}` gets no column yet: a type picked now could never
//! be corrected.

use foldhash::HashMap;

use super::time;
use crate::json::{Cursor, Parse};
use crate::model::{Column, MAX_NAME_BYTES, Type, column_name, fold_name};

/// Inference adds no column once the table has this many, nested ones counted.
pub const MAX_COLUMNS: usize = 1000;
/// Deeper values are kept as JSON text. Readers fail on schemas that are nested much further.
const MAX_NESTING: usize = 20;
/// Bounds what is remembered about fields that have no type yet.
const MAX_NAMES: usize = 10 * MAX_COLUMNS;

const WIDE_INTEGER: Type = Type::Decimal { precision: 38, scale: 0 };

#[derive(Clone, Default)]
enum Shape {
    #[default]
    Unknown,
    /// Fixed by the table or the user, or one of our own columns.
    Settled,
    Inferred(Type),
    Struct(Members),
    Array(Box<Shape>),
    Map(Box<Shape>),
}

#[derive(Clone, Default)]
struct Members {
    shapes: Vec<(String, Shape)>,
    /// By folded name, and by the spellings that have been met.
    index: HashMap<Vec<u8>, usize>,
}

impl Members {
    fn of(columns: &[Column]) -> Self {
        let mut members = Self::default();
        for column in columns {
            members.add(&column.name, Shape::of(&column.kind));
        }
        members
    }

    fn add(&mut self, name: &str, shape: Shape) -> usize {
        self.index.entry(fold_name(name).into_bytes()).or_insert(self.shapes.len());
        self.index.insert(name.as_bytes().to_vec(), self.shapes.len());
        self.shapes.push((column_name(name), shape));
        self.shapes.len() - 1
    }

    fn columns(&self, settled: &[Column]) -> Vec<Column> {
        let column = |(index, (name, shape)): (usize, &(String, Shape))| match settled.get(index) {
            Some(settled) => Some(shape.grown(settled)),
            None => Some(Column::new(name, shape.inferred()?)),
        };
        self.shapes.iter().enumerate().filter_map(column).collect()
    }
}

impl Shape {
    fn of(kind: &Type) -> Self {
        match kind {
            Type::Struct(columns) => Self::Struct(Members::of(columns)),
            Type::Array(element) => Self::Array(Box::new(Self::of(&element.kind))),
            Type::Map(entry) => Self::Map(Box::new(Self::of(&entry[1].kind))),
            _ => Self::Settled,
        }
    }

    fn inferred(&self) -> Option<Type> {
        match self {
            Self::Inferred(kind) => Some(kind.clone()),
            Self::Struct(members) => Some(members.columns(&[])).filter(|columns| !columns.is_empty()).map(Type::Struct),
            Self::Array(element) => element.inferred().map(Type::array),
            Self::Unknown | Self::Settled | Self::Map(_) => None,
        }
    }

    /// The settled column with the fields that were found inside it.
    fn grown(&self, settled: &Column) -> Column {
        let mut column = settled.clone();
        match (self, &mut column.kind) {
            (Self::Struct(members), Type::Struct(columns)) => *columns = members.columns(columns),
            (Self::Array(inner), Type::Array(element)) => **element = inner.grown(element),
            (Self::Map(inner), Type::Map(entry)) => entry[1] = inner.grown(&entry[1]),
            _ => {}
        }
        column
    }
}

#[derive(Clone)]
pub struct Inference {
    root: Members,
    room: Room,
}

#[derive(Clone)]
struct Room {
    columns: usize,
    names: usize,
    scratch: Vec<u8>,
}

impl Inference {
    /// Fields with a `reserved` name never become columns.
    pub fn new(settled: &[Column], reserved: &[&str]) -> Self {
        let mut root = Members::of(settled);
        for name in reserved {
            match Column::find(settled, name) {
                Some(index) => root.shapes[index].1 = Shape::Settled,
                None => drop(root.add(name, Shape::Settled)),
            }
        }
        let columns = MAX_COLUMNS.saturating_sub(settled.iter().map(Column::leaves).sum());
        Self { root, room: Room { columns, names: MAX_NAMES, scratch: Vec::new() } }
    }

    /// Takes in one JSON object. Text that is anything else teaches nothing, and gives false.
    pub fn observe(&mut self, text: &[u8], settled: &[Column]) -> bool {
        let mut cursor = Cursor::new(text);
        let valid = simdutf8::basic::from_utf8(text).is_ok()
            && cursor.peek() == b'{'
            && cursor.skip().and_then(|_| cursor.end()).is_ok();
        valid && self.room.members(&mut self.root, settled, &mut Cursor::new(text.trim_ascii_start()), 1).is_ok()
    }

    pub fn columns(&self, settled: &[Column]) -> Vec<Column> {
        self.root.columns(settled)
    }

    pub fn is_full(&self) -> bool {
        self.room.columns == 0
    }
}

impl Room {
    fn members(&mut self, members: &mut Members, settled: &[Column], cursor: &mut Cursor, depth: usize) -> Parse<()> {
        let mut more = cursor.open(b'}')?;
        while more {
            let name = cursor.name(&mut self.scratch)?;
            let mut index = members.index.get(name).copied();
            if index.is_none() && name.len() <= MAX_NAME_BYTES {
                let name = String::from_utf8_lossy(name);
                index = members.index.get(fold_name(&name).as_bytes()).copied();
                if self.names > 0 {
                    self.names -= 1;
                    let found = *index.get_or_insert_with(|| members.add(&name, Shape::Unknown));
                    members.index.insert(name.as_bytes().to_vec(), found);
                }
            }
            cursor.colon()?;
            match index {
                Some(index) => self.value(&mut members.shapes[index].1, settled.get(index), cursor, depth)?,
                None => drop(cursor.skip()?),
            }
            more = cursor.more(b'}')?;
        }
        Ok(())
    }

    fn value(&mut self, shape: &mut Shape, settled: Option<&Column>, cursor: &mut Cursor, depth: usize) -> Parse<()> {
        let first = cursor.peek();
        if matches!(shape, Shape::Unknown) && depth < MAX_NESTING {
            match first {
                b'{' => *shape = Shape::Struct(Members::default()),
                b'[' => *shape = Shape::Array(Box::default()),
                _ => {}
            }
        }
        let inner = settled.map_or(&[][..], |column| column.kind.children());
        let seen = match (first, &mut *shape) {
            (b'{', Shape::Struct(members)) => return self.members(members, inner, cursor, depth + 1),
            (b'[', Shape::Array(item)) | (b'{', Shape::Map(item)) => {
                let closer = if first == b'[' { b']' } else { b'}' };
                let mut more = cursor.open(closer)?;
                while more {
                    if first == b'{' {
                        cursor.name(&mut self.scratch)?;
                        cursor.colon()?;
                    }
                    self.value(item, inner.last(), cursor, depth + 1)?;
                    more = cursor.more(closer)?;
                }
                return Ok(());
            }
            (_, Shape::Settled | Shape::Inferred(Type::String)) | (b'n', _) => return cursor.skip().map(drop),
            _ if settled.is_some() => return cursor.skip().map(drop),
            (b'"', _) => time::rfc3339(cursor.string(&mut self.scratch)?).map_or(Type::String, |_| Type::Timestamp),
            (b'-' | b'0'..=b'9', _) => match cursor.number()? {
                number if !number.is_integer() => number.to_double().map_or(Type::String, |_| Type::Double),
                number if number.to_long().is_some() => Type::Long,
                number => number.scaled(0).map_or(Type::String, |_| WIDE_INTEGER),
            },
            (b't' | b'f', _) => cursor.skip().map(|_| Type::Boolean)?,
            _ => cursor.skip().map(|_| Type::String)?,
        };
        *shape = Shape::Inferred(match &*shape {
            Shape::Inferred(kind) => widen(kind, seen),
            other if other.inferred().is_some() => Type::String,
            _ if self.columns == 0 => return Ok(()),
            other => {
                self.columns -= 1;
                if matches!(other, Shape::Unknown) { seen } else { Type::String }
            }
        });
        Ok(())
    }
}

fn widen(known: &Type, seen: Type) -> Type {
    match (known, &seen) {
        _ if *known == seen => seen,
        (Type::Long, Type::Double | Type::Decimal { .. }) => seen,
        (Type::Double | Type::Decimal { .. }, Type::Long) => known.clone(),
        _ => Type::String,
    }
}
