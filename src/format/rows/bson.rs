//! Walks one of MongoDB's documents and its columns side by side.
//!
//! It takes only what plainly fits. A document with a new field or a misfit is spelled as JSON instead, so that
//! inference, conversion and rescue have one set of rules.

use ::bson::{RawBsonRef, RawDocument};

use super::{Extras, MESSAGE_CELLS, Refusal, Rows};
use crate::format::bson::{MAX_DEPTH, hex, write_canonical};
use crate::format::{DOCUMENT, DOCUMENT_ID};
use crate::json::spell;
use crate::model::{Column, Type};
use crate::schema::{Builder, Fields, Found, Values, time};

struct Reader<'a> {
    cells: usize,
    quoted: &'a mut Vec<u8>,
    /// The top-level columns that no field fills.
    ours: [usize; 2],
}

impl Rows<'_> {
    /// The columns of a document's key and of its text.
    pub fn document_columns(&self) -> Option<[usize; 2]> {
        let find = |name| Column::find(&self.target.columns, name);
        Some([find(DOCUMENT_ID)?, find(DOCUMENT)?])
    }

    /// False, with nothing added, if the document does not plainly fit.
    pub fn push_document(&mut self, document: &RawDocument, key: &[u8], ours: [usize; 2], extras: &Extras) -> bool {
        self.workspace.clear();
        let (row, cells) = (self.length, self.workspace.cells + self.fields.builders.len());
        let mut reader = Reader { cells, quoted: &mut self.workspace.scratch, ours };
        let read = reader.fields(document, &mut self.fields, row, 0).and_then(|()| {
            let [id, text] = self.fields.builders.get_disjoint_mut(ours).ok()?;
            id.seek(row);
            text.seek(row);
            let Values::Bytes { offsets, data } = &mut text.values else { return None };
            let is_whole = write_canonical(document.into(), data);
            offsets.push(data.len() as i32);
            text.nulls.push_value();
            (is_whole && id.push_bytes(key)).then_some(())
        });
        let cells = reader.cells;
        let outcome = read.ok_or(Refusal::NeedsInference).and_then(|()| self.complete(extras));
        self.settle(outcome).inspect(|()| self.workspace.cells = cells).is_ok()
    }
}

impl Reader<'_> {
    /// After `None`, the row is half written.
    fn fields(&mut self, document: &RawDocument, columns: &mut Fields, row: usize, depth: usize) -> Option<()> {
        let mut previous = columns.start();
        for element in document {
            let (name, value) = element.ok()?;
            let name = name.as_str();
            if depth == 0 && name == DOCUMENT_ID {
                continue;
            }
            let found = columns.predict_name(previous, name.as_bytes()).map(Found::Column).unwrap_or_else(|| {
                self.quoted.clear();
                spell(name, self.quoted);
                columns.find(previous, self.quoted, name.as_bytes(), row)
            });
            match found {
                Found::Column(index) if depth > 0 || !self.ours.contains(&index) => {
                    self.value(value, &mut columns.builders[index], row, depth)?;
                    previous = index;
                }
                Found::Unknown if value == RawBsonRef::Null => {}
                _ => return None,
            }
        }
        Some(())
    }

    #[inline]
    fn value(&mut self, value: RawBsonRef, builder: &mut Builder, row: usize, depth: usize) -> Option<()> {
        builder.seek(row);
        let is_stored = match (value, &builder.column.kind) {
            (RawBsonRef::Null, _) => {
                builder.null_row = Some(row);
                true
            }
            _ if builder.is_strict || depth >= MAX_DEPTH => false,
            (RawBsonRef::String(text), Type::String) => builder.push_bytes(text.as_bytes()),
            (RawBsonRef::String(text), Type::Timestamp) => builder.push_integer(time::rfc3339(text.as_bytes())?),
            (RawBsonRef::Int32(number), Type::Long | Type::Integer) => builder.push_integer(number.into()),
            (RawBsonRef::Int64(number), Type::Long | Type::Integer) => builder.push_integer(number),
            (RawBsonRef::Int32(number), Type::Double) => builder.push_real(number.into()),
            (RawBsonRef::Double(number), Type::Double) => builder.push_real(number),
            (RawBsonRef::Boolean(truth), Type::Boolean) => builder.push_boolean(truth),
            (RawBsonRef::ObjectId(id), Type::String) => builder.push_bytes(&hex(id.bytes())),
            (RawBsonRef::Decimal128(number), Type::String) => builder.push_bytes(number.to_string().as_bytes()),
            (RawBsonRef::DateTime(time), Type::Timestamp) => {
                builder.push_integer(time.timestamp_millis().checked_mul(1000)?)
            }
            (RawBsonRef::Binary(binary), Type::Binary) => builder.push_bytes(binary.bytes),
            (RawBsonRef::Document(_) | RawBsonRef::Array(_), _) => {
                return self.container(value, builder, row, depth + 1).map(|()| builder.nulls.push_value());
            }
            _ => false,
        };
        is_stored.then_some(())
    }

    fn container(&mut self, value: RawBsonRef, builder: &mut Builder, row: usize, depth: usize) -> Option<()> {
        match (value, &mut builder.values, &builder.column.kind) {
            (RawBsonRef::Document(document), Values::Struct(columns), Type::Struct(_)) => {
                self.fields(document, columns, row, depth)?;
                columns.required.iter().all(|index| columns.builders[*index].has_value(row)).then_some(())
            }
            (RawBsonRef::Array(items), Values::Repeated { offsets, children }, Type::Array(_)) => {
                let values = children.last_mut()?;
                for item in items {
                    let index = values.len();
                    self.cells += values.leaves;
                    self.value(item.ok()?, values, index, depth)?;
                    let is_allowed = (values.column.nullable || values.len() > index) && self.cells <= MESSAGE_CELLS;
                    is_allowed.then(|| values.pad(index + 1))?;
                }
                offsets.push(values.len() as i32);
                Some(())
            }
            _ => None,
        }
    }
}
