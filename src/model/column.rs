//! Delta's types, their Arrow forms, and how field names meet column names.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::{DataType, Field, Fields, TimeUnit};
use serde_json::{Map, Value};

use super::Notes;

/// The zone of every `timestamp` array. An offset needs no zone database.
pub const UTC: &str = "+00:00";
/// The extension name that tells a variant's field from a struct's.
pub const VARIANT: &str = "arrow.parquet.variant";

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Boolean,
    Byte,
    Short,
    Integer,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    Binary,
    Date,
    Timestamp,
    TimestampNtz,
    Struct(Vec<Column>),
    /// The column is named `element`.
    Array(Box<Column>),
    /// The columns are named `key` and `value`.
    Map(Box<[Column; 2]>),
    /// Any JSON value. The columns are `metadata` and `value`, which hold it in a file.
    Variant(Box<[Column; 2]>),
    /// Always null.
    Void,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    pub nullable: bool,
    /// Whatever the table's schema says besides, kept as it is.
    pub metadata: Map<String, Value>,
    pub notes: Arc<Notes>,
}

impl Column {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self { name: name.into(), kind, nullable: true, metadata: Map::new(), notes: Arc::default() }
    }

    /// A new column for a field, whose name it may not be able to have.
    pub fn of_field(field: &str, kind: Type) -> Self {
        Self::for_field(field, column_name(field), kind)
    }

    pub fn for_field(field: &str, name: String, kind: Type) -> Self {
        let field = (name != field).then(|| field.to_owned());
        Self { notes: Arc::new(Notes { field, ..Notes::default() }), ..Self::new(name, kind) }
    }

    pub fn field(&self) -> &str {
        self.notes.field.as_deref().unwrap_or(&self.name)
    }

    pub fn notes_mut(&mut self) -> &mut Notes {
        Arc::make_mut(&mut self.notes)
    }

    /// Its type after the next rewrite.
    pub fn wanted_kind(&self) -> &Type {
        self.notes.wanted_type.as_ref().unwrap_or(&self.kind)
    }

    /// Changes this column and all those inside it.
    pub fn visit(&mut self, change: &mut impl FnMut(&mut Self)) {
        change(self);
        self.kind.children_mut().iter_mut().for_each(|child| child.visit(change));
    }

    /// The column that [`Self::find`] finds.
    pub fn named<'c>(columns: &'c [Column], name: &str) -> Option<&'c Column> {
        Self::find(columns, name).map(|index| &columns[index])
    }

    /// The column that names lead to.
    pub fn at<'c>(columns: &'c [Column], path: &[String]) -> Option<&'c Column> {
        let (name, rest) = path.split_first()?;
        let column = Self::named(columns, name)?;
        if rest.is_empty() { Some(column) } else { Self::at(column.kind.members(), rest) }
    }

    pub fn at_mut<'c>(columns: &'c mut [Column], path: &[String]) -> Option<&'c mut Column> {
        let (name, rest) = path.split_first()?;
        let mut column = &mut columns[Self::find(columns, name)?];
        if rest.is_empty() {
            return Some(column);
        }
        while matches!(column.kind, Type::Array(_)) {
            column = &mut column.kind.children_mut()[0];
        }
        Self::at_mut(column.kind.children_mut(), rest)
    }

    /// Every column at any depth, with its dotted name. An array's items and a map's values go by their holder's.
    pub fn paths(columns: &[Column]) -> Vec<(String, &Column)> {
        fn add<'c>(column: &'c Column, path: String, found: &mut Vec<(String, &'c Column)>) {
            found.push((path.clone(), column));
            for child in column.kind.children() {
                let is_named = matches!(column.kind, Type::Struct(_));
                add(child, if is_named { format!("{path}.{}", child.name) } else { path.clone() }, found);
            }
        }
        let mut found = Vec::new();
        columns.iter().for_each(|column| add(column, column.name.clone(), &mut found));
        found
    }

    pub fn not_null(self) -> Self {
        Self { nullable: false, ..self }
    }

    /// The index of the column that a user means by `name`.
    pub fn find(columns: &[Column], name: &str) -> Option<usize> {
        let find = |holds: &dyn Fn(&Column) -> bool| columns.iter().position(holds);
        find(&|column| column.name == name).or_else(|| find(&|column| column.field() == name)).or_else(|| {
            let folded = fold_name(name);
            find(&|column| fold_name(&column.name) == folded)
                .or_else(|| find(&|column| column.notes.aliases().any(|alias| fold_name(alias) == folded)))
        })
    }

    /// This column and all those inside it.
    pub fn walk(&self) -> Box<dyn Iterator<Item = &Column> + '_> {
        Box::new(std::iter::once(self).chain(self.kind.children().iter().flat_map(Column::walk)))
    }

    pub fn leaves(&self) -> usize {
        self.walk().filter(|column| column.kind.is_primitive()).count()
    }

    pub fn arrow_field(&self) -> Field {
        let field = Field::new(&self.name, self.kind.arrow_type(&Column::arrow_field), self.nullable);
        let extension =
            matches!(self.kind, Type::Variant(_)).then(|| (EXTENSION_TYPE_NAME_KEY.to_owned(), VARIANT.to_owned()));
        field.with_metadata(extension.into_iter().collect::<HashMap<_, _>>())
    }
}

pub fn arrow_fields(columns: &[Column]) -> Fields {
    columns.iter().map(Column::arrow_field).collect()
}

const NAMED_TYPES: [(&str, Type); 13] = [
    ("void", Type::Void),
    ("boolean", Type::Boolean),
    ("byte", Type::Byte),
    ("short", Type::Short),
    ("integer", Type::Integer),
    ("long", Type::Long),
    ("float", Type::Float),
    ("double", Type::Double),
    ("string", Type::String),
    ("binary", Type::Binary),
    ("date", Type::Date),
    ("timestamp", Type::Timestamp),
    ("timestamp_ntz", Type::TimestampNtz),
];

impl Type {
    pub const WIDE_INTEGER: Self = Self::Decimal { precision: 38, scale: 0 };
    /// For fractions among integers that no double holds.
    pub const WIDE_FRACTION: Self = Self::Decimal { precision: 38, scale: 18 };

    /// The most digits, if it is an integer type.
    pub fn integer_digits(&self) -> Option<u8> {
        Some(match self {
            Self::Byte => 3,
            Self::Short => 5,
            Self::Integer => 10,
            Self::Long => 19,
            _ => return None,
        })
    }

    pub fn is_time(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampNtz)
    }

    /// A struct's columns, through any arrays around it.
    pub fn members(&self) -> &[Column] {
        match self {
            Self::Array(element) => element.kind.members(),
            Self::Struct(columns) => columns,
            _ => &[],
        }
    }

    pub fn array(element: Type) -> Self {
        Self::Array(Box::new(Column::new("element", element)))
    }

    pub fn map(key: Type, value: Type) -> Self {
        Self::Map(Box::new([Column::new("key", key).not_null(), Column::new("value", value)]))
    }

    pub fn variant() -> Self {
        Self::Variant(Box::new(["metadata", "value"].map(|name| Column::new(name, Self::Binary).not_null())))
    }

    pub fn decimal(precision: u8, scale: u8) -> Option<Self> {
        ((1..=38).contains(&precision) && scale <= precision).then_some(Self::Decimal { precision, scale })
    }

    /// A primitive type by its name in a Delta schema.
    pub fn primitive(name: &str) -> Option<Self> {
        if let Some((_, kind)) = NAMED_TYPES.iter().find(|(known, _)| *known == name) {
            return Some(kind.clone());
        }
        let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
        Self::decimal(precision.trim().parse().ok()?, scale.trim().parse().ok()?)
    }

    pub fn is_primitive(&self) -> bool {
        !matches!(self, Self::Struct(_) | Self::Array(_) | Self::Map(_) | Self::Variant(_))
    }

    pub fn children(&self) -> &[Column] {
        match self {
            Self::Struct(columns) => columns,
            Self::Array(element) => std::slice::from_ref(element),
            Self::Map(pair) | Self::Variant(pair) => &pair[..],
            _ => &[],
        }
    }

    pub fn children_mut(&mut self) -> &mut [Column] {
        match self {
            Self::Struct(columns) => columns,
            Self::Array(element) => std::slice::from_mut(element),
            Self::Map(pair) | Self::Variant(pair) => &mut pair[..],
            _ => &mut [],
        }
    }

    /// The Arrow type, with `field` making the fields inside it.
    pub fn arrow_type(&self, field: &dyn Fn(&Column) -> Field) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Byte => DataType::Int8,
            Self::Short => DataType::Int16,
            Self::Integer => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::String => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::TimestampNtz => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Void => DataType::Null,
            Self::Struct(_) | Self::Variant(_) => DataType::Struct(self.children().iter().map(field).collect()),
            Self::Array(element) => DataType::List(Arc::new(field(element))),
            Self::Map(entry) => {
                let entry = DataType::Struct(entry.iter().map(field).collect());
                DataType::Map(Arc::new(Field::new("key_value", entry, false)), false)
            }
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::Variant(_) => f.write_str("variant"),
            Self::Array(element) => write!(f, "array<{}>", element.kind),
            Self::Map(entry) => write!(f, "map<{},{}>", entry[0].kind, entry[1].kind),
            Self::Struct(columns) => {
                let fields: Vec<_> = columns.iter().map(|column| format!("{}:{}", column.name, column.kind)).collect();
                write!(f, "struct<{}>", fields.join(","))
            }
            named => {
                let entry = NAMED_TYPES.iter().find(|(_, kind)| kind == named);
                f.write_str(entry.map_or("", |(name, _)| name))
            }
        }
    }
}

/// The name of a new column for a field. Spark refuses most of the replaced characters in a table
/// without column mapping, and every engine reads a dot as nesting.
pub fn column_name(field: &str) -> String {
    let awkward = |c: char| c.is_whitespace() || c.is_control() || ",;{}()=.".contains(c);
    match field.trim() {
        "" => "_".to_owned(),
        name => name.replace(awkward, "_"),
    }
}

/// Names that fold alike mean the same column.
pub fn fold_name(name: &str) -> String {
    column_name(name).to_lowercase()
}

pub fn fold_names(names: &[String]) -> BTreeSet<String> {
    names.iter().map(|name| fold_name(name)).collect()
}

/// Whether one name may be a slip of the hand for another. Very short names are too often alike, and so are
/// numbered ones.
pub fn is_near_miss(written: &str, meant: &str) -> bool {
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let (a, b) = (letters(written), letters(meant));
    let unnumbered = |name: &str| name.replace(char::is_numeric, "");
    let allowed = match a.chars().count().max(b.chars().count()) {
        ..4 => return false,
        4..8 => 1,
        _ => 2,
    };
    written != meant && (a == b || (unnumbered(&a) != unnumbered(&b) && strsim::osa_distance(&a, &b) <= allowed))
}
