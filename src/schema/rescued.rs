//! The paths in `_rescued_data`, such as `items[1].qty`, and the columns that they lead to.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;

use super::RESCUED;
use crate::json::members;
use crate::model::{Column, Type};

/// The indices of the columns on the way, as far as there are any.
pub fn trail(mut columns: &[Column], mut path: &str) -> Vec<usize> {
    let (mut indices, mut holder) = (Vec::new(), None::<&Type>);
    while !path.is_empty() {
        let end = path.char_indices().skip(1).find(|(_, sign)| matches!(sign, '.' | '[')).map_or(path.len(), |it| it.0);
        let index = match holder {
            Some(Type::Array(_) | Type::Map(_)) => Some(columns.len() - 1),
            Some(_) => Column::find(columns, path[..end].trim_start_matches('.')),
            None => Column::find(columns, &path[..end]),
        };
        let Some(index) = index else { break };
        indices.push(index);
        (holder, columns, path) = (Some(&columns[index].kind), columns[index].kind.children(), &path[end..]);
    }
    indices
}

/// The columns on the way.
pub fn along<'c>(mut columns: &'c [Column], path: &str) -> impl Iterator<Item = &'c Column> + use<'c> {
    trail(columns, path).into_iter().map(move |index| {
        let column = &columns[index];
        columns = column.kind.children();
        column
    })
}

/// The paths in one row's rescued data.
pub fn paths(rescued: &str) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
    members(rescued.as_bytes()).unwrap_or_default().into_iter().map(|member| member.name)
}

/// How many rows have a rescued value that no rewrite is waited for to take.
pub fn count_misfits(rows: &RecordBatch, columns: &[Column]) -> usize {
    let Some(rescued) = rows.column_by_name(RESCUED).and_then(|values| values.as_string_opt::<i32>()) else { return 0 };
    let awaits = |column: &Column| column.notes.wanted_type.is_some() || column.notes.wants_rescued;
    let is_any_waiting = columns.iter().flat_map(Column::walk).any(awaits);
    let is_misfit = |row: &&str| !is_any_waiting || paths(row).any(|path| !along(columns, &path).any(awaits));
    rescued.iter().flatten().filter(is_misfit).count()
}
