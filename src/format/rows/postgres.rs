//! Puts one of PostgreSQL's rows into its columns.
//!
//! A value that does not plainly fit is read as JSON, so that conversion and rescue have one set of rules.

use super::json::{Reader, Refusal};
use super::{Extras, Rows};
use crate::format::postgres::{Datum, Value};
use crate::json::{Cursor, Object, quote};
use crate::model::Field;

impl Rows<'_> {
    /// As [`Self::columns_named`].
    pub fn columns_of(&self, fields: &[Field]) -> Vec<Option<usize>> {
        self.columns_named(fields.iter().map(|field| field.name.as_str()))
    }

    /// `columns` are [those of](Self::columns_of) the fields.
    #[inline]
    pub fn push_tuple<'a>(
        &mut self,
        fields: &[Field],
        columns: &[Option<usize>],
        mut row: impl Iterator<Item = Datum<'a>>,
        extras: &Extras,
    ) -> Result<(), Refusal> {
        self.workspace.clear();
        self.workspace.cells += self.fields.builders.len();
        let (length, mut rest) = (self.length, None::<Object>);
        for (field, column) in fields.iter().zip(columns) {
            let Some(datum) = row.next() else {
                return self.settle(Err(Refusal::Bad("the server sent too few values for the row".to_owned())));
            };
            let value = Value::of(datum, field.kind);
            let is_stored = column.is_some_and(|index| {
                let builder = &mut self.fields.builders[index];
                builder.seek(length);
                value.push_to(builder)
            });
            if !is_stored {
                rest.get_or_insert_default().push(&quote(&field.name), &value.json());
            }
        }
        let outcome = rest.map_or(Ok(()), |rest| self.read_rest(&rest.finish()));
        let outcome = outcome.and_then(|()| self.complete(extras));
        self.settle(outcome)
    }

    /// Reads an object with those of the row's fields that have not been stored.
    pub(super) fn read_rest(&mut self, json: &[u8]) -> Result<(), Refusal> {
        let (target, certainty) = (self.target, self.certainty);
        let mut reader = Reader { cursor: Cursor::new(json), target, certainty, workspace: &mut self.workspace };
        reader.record(&mut self.fields, self.length).map_err(|stop| reader.refusal(stop))
    }
}
