//! Puts a line of CSV into its columns. One that does not plainly fit is spelled as JSON instead.

use super::{Extras, Refusal, Rows};
use crate::format::csv::{Cells, is_nothing};
use crate::json::Number;
use crate::model::{CellKind, CsvHeader, DecimalMark, TimeUnit, Type};
use crate::schema::{Builder, time};

#[inline(always)]
fn push(cell: &[u8], kind: CellKind, builder: &mut Builder) -> Option<bool> {
    Some(match (&builder.column.kind, kind) {
        _ if builder.is_strict => false,
        (Type::String, _) => is_nothing(cell, true) || builder.push_bytes(cell),
        (Type::Long | Type::Integer | Type::Double, CellKind::Number(mark)) => {
            let number = Number::scan(cell).filter(|number| number.text.len() == cell.len())?;
            let is_natural = number.is_integer() || (builder.column.kind == Type::Double && mark == DecimalMark::Point);
            is_natural && builder.push_number(number, TimeUnit::Auto)
        }
        (Type::Timestamp, CellKind::Time(_)) => builder.push_integer(time::rfc3339(cell)?),
        (Type::Date, CellKind::Time(order)) => {
            builder.push_integer(time::date(cell, order).filter(|_| !cell.contains(&b':'))?)
        }
        (Type::Boolean, CellKind::Boolean) => {
            matches!(cell, b"true" | b"false") && builder.push_boolean(cell == b"true")
        }
        _ => false,
    })
}

impl Rows<'_> {
    /// `columns` are [those of](Self::columns_named) the header's fields. False, with nothing added, if it does not
    /// fit.
    #[inline]
    pub fn push_cells(
        &mut self,
        cells: &Cells,
        header: &CsvHeader,
        columns: &[Option<usize>],
        extras: &Extras,
    ) -> bool {
        self.workspace.clear();
        let (row, builders) = (self.length, &mut self.fields.builders);
        let fits = !header.is_spaced
            && cells.is_text()
            && cells.iter().zip(&header.fields).zip(columns).all(|((cell, field), column)| {
                cell.is_empty()
                    || column.is_some_and(|index| {
                        builders[index].seek(row);
                        push(cell, field.kind, &mut builders[index]) == Some(true)
                    })
            });
        let outcome = if fits { self.complete(extras) } else { Err(Refusal::NeedsInference) };
        self.settle(outcome).inspect(|()| self.workspace.cells += self.fields.builders.len()).is_ok()
    }
}
