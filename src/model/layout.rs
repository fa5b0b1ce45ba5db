//! What a file says of all of its records: a CSV header, Parquet's rows, and the columns in its path.

use std::sync::Arc;

use arrow_array::RecordBatch;

use super::{Column, DateOrder};

#[derive(Clone, Default)]
pub struct FileLayout {
    pub csv: Option<Arc<CsvHeader>>,
    /// Each message is the row whose index is its start.
    pub rows: Option<(RecordBatch, Arc<[Column]>)>,
    /// From folders such as `region=eu`: the members of a JSON object, each with a final comma.
    pub folders: Arc<[u8]>,
    /// Why each message is a dead letter, whatever it holds.
    pub fault: Option<String>,
}

pub struct CsvHeader {
    pub delimiter: u8,
    /// A space follows each delimiter, and is no part of a cell.
    pub is_spaced: bool,
    pub fields: Vec<CsvField>,
    /// The header itself, which files that were joined repeat.
    pub line: Vec<u8>,
}

pub struct CsvField {
    pub name: String,
    pub quoted: Vec<u8>,
    pub kind: CellKind,
}

/// What the first rows have shown a CSV column to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellKind {
    Text,
    Number(DecimalMark),
    Time(Option<DateOrder>),
    Boolean,
    /// They had no value for it.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalMark {
    Point,
    Comma,
}
