//! CSV's rows become events before their table is known, so a cell may have been read as a number, a date or nothing.
//! Where the table has its column as a string, it gets its own text back.

use std::sync::Arc;

use super::{Body, ChangeEvent, Events};
use crate::format::csv::Cells;
use crate::model::{CellKind, Column, CsvHeader, Type};

fn header(event: &ChangeEvent) -> Option<&Arc<CsvHeader>> {
    event.batch.origin.layout()?.csv.as_ref()
}

pub fn keep_texts(events: &mut Events, columns: &[Column]) {
    let (mut cells, mut known) = (Cells::default(), None::<(Arc<CsvHeader>, Vec<usize>)>);
    for index in 0..events.len() {
        let event = &events[index];
        let Some(header) = header(event) else { continue };
        known.take_if(|(own, _)| !Arc::ptr_eq(own, header));
        let (_, misread) = known.get_or_insert_with(|| {
            let is_text = |name| Column::named(columns, name).is_some_and(|column| column.kind == Type::String);
            let fields = header.fields.iter().enumerate();
            (
                header.clone(),
                fields.filter(|(_, it)| it.kind != CellKind::Text && is_text(&it.name)).map(|it| it.0).collect(),
            )
        });
        if misread.is_empty() || cells.read(event.batch.bytes(event.message()), header) != Ok(true) {
            continue;
        }
        let body = match &event.body {
            Body::Row(row, verb) => cells.as_written(row, header, misread).map(|row| Body::Row(row, *verb)),
            Body::Delete(Some(row)) => cells.as_written(row, header, misread).map(|row| Body::Delete(Some(row))),
            _ => None,
        };
        if let Some(body) = body {
            let event = ChangeEvent { body, ..event.clone() };
            events.set(index, event);
        }
    }
}
