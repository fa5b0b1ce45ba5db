//! What inference knows of one column so far.
//!
//! A field that has only been null, `[]` or `{}` gets no column yet, since nothing shows its type.

use foldhash::HashMap;

use crate::model::{Column, DateOrder, TimeUnit, Type, column_name, fold_name};
use crate::schema::granted;
use crate::schema::numbers::Holders;

#[derive(Clone)]
pub struct Node {
    /// As it was before inference. A new one's type is void.
    pub column: Column,
    /// The table or the user has given it its type, so another can only be wanted.
    pub is_settled: bool,
    pub shape: Shape,
    /// What the first of its values that could tell has shown.
    pub unit: Option<TimeUnit>,
    pub order: Option<DateOrder>,
}

#[derive(Clone)]
pub enum Shape {
    Unknown,
    /// One of our own columns.
    Reserved,
    Plain(Type, Holders),
    Struct(Members),
    Array(Box<Node>),
    Map(Box<Node>),
}

#[derive(Clone, Default)]
pub struct Members {
    pub nodes: Vec<Node>,
    /// By the spellings that have been met.
    pub exact: HashMap<Vec<u8>, usize>,
    pub folded: HashMap<String, usize>,
}

impl Members {
    pub fn of(columns: &[Column]) -> Self {
        let mut members = Self::default();
        columns.iter().for_each(|column| _ = members.add(Node::settled(column)));
        for (index, column) in columns.iter().enumerate().rev() {
            members.folded.insert(fold_name(&column.name), index);
        }
        members
    }

    pub fn add(&mut self, node: Node) -> usize {
        let (index, column) = (self.nodes.len(), &node.column);
        self.exact.insert(column.field().as_bytes().to_vec(), index);
        for name in [&column.name].into_iter().chain(column.notes.aliases()) {
            self.folded.entry(fold_name(name)).or_insert(index);
        }
        self.nodes.push(node);
        index
    }

    /// For a field whose name leads to another field's column.
    pub fn add_twin(&mut self, field: &str) -> usize {
        let name = free_name(field, self.nodes.iter().map(|node| &node.column));
        let index = self.add(Node { column: Column::for_field(field, name.clone(), Type::Void), ..Node::unknown("") });
        self.folded.insert(fold_name(&name), index);
        index
    }

    pub fn columns(&self, timed: &[&[String]]) -> Vec<Column> {
        let column = |node: &Node| {
            let own = |path: &&[String]| Column::find(std::slice::from_ref(&node.column), &path[0]).is_some();
            let inside = timed.iter().copied().filter(|path| !path.is_empty()).filter(own).map(|path| &path[1..]);
            node.column(&inside.collect::<Vec<_>>())
        };
        self.nodes.iter().filter_map(column).collect()
    }
}

/// The field's own column name, or that with the first number that no other column has.
pub fn free_name<'c>(field: &str, columns: impl Iterator<Item = &'c Column> + Clone) -> String {
    let (name, is_free) =
        (column_name(field), |name: &String| columns.clone().all(|it| fold_name(&it.name) != fold_name(name)));
    [name.clone()].into_iter().chain((2..).map(|number| format!("{name}_{number}"))).find(is_free).unwrap_or_default()
}

impl Node {
    pub fn unknown(field: &str) -> Self {
        let column = Column::of_field(field, Type::Void);
        Self { column, is_settled: false, shape: Shape::Unknown, unit: None, order: None }
    }

    fn settled(column: &Column) -> Self {
        let shape = match column.wanted_kind() {
            Type::Struct(columns) => Shape::Struct(Members::of(columns)),
            Type::Array(element) => Shape::Array(Box::new(Self::settled(element))),
            Type::Map(entry) => Shape::Map(Box::new(Self::settled(&entry[1]))),
            plain => Shape::Plain(plain.clone(), Holders::of_column(column)),
        };
        Self { column: column.clone(), is_settled: true, shape, unit: None, order: None }
    }

    pub fn has_type(&self) -> bool {
        self.is_settled
            || match &self.shape {
                Shape::Unknown | Shape::Reserved => false,
                Shape::Plain(..) => true,
                Shape::Struct(members) => members.nodes.iter().any(Self::has_type),
                Shape::Array(item) | Shape::Map(item) => item.has_type(),
            }
    }

    pub fn leaves(&self) -> usize {
        match &self.shape {
            Shape::Unknown => 0,
            Shape::Reserved => self.column.leaves() * usize::from(self.is_settled),
            Shape::Plain(..) => 1,
            Shape::Struct(members) => members.nodes.iter().map(Self::leaves).sum(),
            Shape::Array(item) => item.leaves(),
            Shape::Map(value) => 1 + value.leaves(),
        }
    }

    /// An empty one among the `timed` paths is its own.
    fn column(&self, timed: &[&[String]]) -> Option<Column> {
        let mut column = self.column.clone();
        let kind = match &self.shape {
            _ if !self.has_type() => return None,
            Shape::Unknown | Shape::Reserved => return Some(column),
            Shape::Plain(kind, _) => kind.clone(),
            Shape::Struct(members) => Type::Struct(members.columns(timed)),
            Shape::Array(item) => Type::Array(Box::new(item.column(&[])?)),
            Shape::Map(value) => {
                let key = if let Type::Map(entry) = &column.kind { Some(entry[0].clone()) } else { None };
                let key = key.unwrap_or_else(|| Column::new("key", Type::String).not_null());
                Type::Map(Box::new([key, value.column(&[])?]))
            }
        };
        let is_source = timed.iter().any(|path| path.is_empty());
        if (kind.is_time() || is_source) && (self.unit.is_some() || self.order.is_some()) {
            let notes = column.notes_mut();
            let (has_unit, has_order) =
                (kind != Type::Date && kind != Type::String, kind.is_time() || kind == Type::String);
            notes.time_unit = notes.time_unit.or(self.unit.filter(|_| has_unit));
            notes.date_order = notes.date_order.or(self.order.filter(|_| has_order));
        }
        let has_grown = !kind.is_primitive() && std::mem::discriminant(&kind) == std::mem::discriminant(&column.kind);
        if !self.is_settled || has_grown {
            column.kind = kind;
        } else if kind != *column.wanted_kind() {
            // What is inside a type that is only wanted is in no file, and need not wait.
            column.notes_mut().wanted_type = granted(&[Column::new("", kind)]).pop().map(|column| column.kind);
        }
        Some(column)
    }
}
