//! `alluvium show`.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions};

use super::args::Show;
use super::logging::printable;
use super::report::count;
use super::{Session, print};
use crate::delta::Table;
use crate::json;
use crate::model::{Column, VARIANT};

const DEFAULT_ROWS: usize = 20;
const CELL_CHARACTERS: usize = 120;

pub async fn run(arguments: Show) -> Result<()> {
    let table = Table::open(Session::to_read()?.stores(&arguments.table, None).await?.0).await?;
    let mut grid = grid(&table.existing()?.columns);

    let mut room = arguments.limit.unwrap_or(if arguments.json { usize::MAX } else { DEFAULT_ROWS });
    let (mut scan, mut has_more) = (table.scan().await?, false);
    while !has_more && let Some(batch) = scan.next().await? {
        has_more = batch.num_rows() > room;
        let batch = batch.slice(0, batch.num_rows().min(room));
        room -= batch.num_rows();
        if !arguments.json {
            grid.add_rows(cells(&batch)?);
        } else if !print(json::lines(&batch)?)? {
            break;
        }
    }
    if !arguments.json {
        let shown = count(grid.row_count() as u64, "row");
        let version = table.version().map(|version| version.to_string()).unwrap_or_default();
        let footer = if has_more {
            format!("The first {shown} at version {version}; see more with --limit.")
        } else {
            format!("{shown} at version {version}.")
        };
        print(format!("{}\n{footer}\n", grid.trim_fmt()))?;
    }
    Ok(())
}

/// With a heading of names and types.
pub fn grid(columns: &[Column]) -> comfy_table::Table {
    let heading = |column: &Column| format!("{}\n{}", printable(&column.name), cell(&column.kind.to_string(), 30));
    let mut grid = comfy_table::Table::new();
    grid.load_preset("     --            ").set_header(columns.iter().map(heading));
    grid
}

fn cell(text: &str, limit: usize) -> String {
    let ellipsis = if text.chars().nth(limit).is_some() { "…" } else { "" };
    printable(&text.chars().take(limit).collect::<String>()) + ellipsis
}

pub fn cells(batch: &RecordBatch) -> Result<Vec<Vec<String>>> {
    let mut rows = vec![Vec::new(); batch.num_rows()];
    for (field, column) in batch.schema().fields().iter().zip(batch.columns()) {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("null"))?;
        for (index, row) in rows.iter_mut().enumerate() {
            if field.extension_type_name() == Some(VARIANT) && column.is_valid(index) {
                row.push(cell(&json::variant(column, index), CELL_CHARACTERS));
                continue;
            }
            // Bytes are nearly always a message's text.
            let text = column
                .as_binary_opt::<i32>()
                .filter(|_| column.is_valid(index))
                .and_then(|bytes| std::str::from_utf8(bytes.value(index)).ok());
            row.push(cell(
                &text.map_or_else(|| formatter.value(index).try_to_string(), |text| Ok(text.to_owned()))?,
                CELL_CHARACTERS,
            ));
        }
    }
    Ok(rows)
}
