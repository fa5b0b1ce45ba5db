//! `alluvium show`.

use anyhow::{Result, anyhow, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_select::filter::filter_record_batch;
use clap::Args;
use console::{Term, measure_text_width, truncate_str};

use super::logging::printable;
use super::report::count;
use super::{Session, print};
use crate::delta::log::actions::Add;
use crate::delta::{Location, Scan, Table, Version};
use crate::format::Expression;
use crate::json;
use crate::model::{Column, Type, VARIANT, is_near_miss};

const DEFAULT_ROWS: usize = 20;
const CELL_CHARACTERS: usize = 120;
/// A dead letter's cause and cure, which are never cut.
const ERROR: &str = "error";

#[derive(Args)]
pub struct Arguments {
    /// A folder or s3://bucket/prefix
    table: Location,

    /// Only the rows for which this is true, such as "country == 'DE' && total > `100`"
    #[arg(long = "where", id = "where", value_name = "JMESPATH", value_parser = Expression::parse)]
    filter: Option<Expression>,

    /// Only these columns
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,

    /// As the table was at this version
    #[arg(long, value_name = "N")]
    version: Option<u64>,

    /// The most rows to print [default: 20, or all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    /// Print one JSON object a row
    #[arg(long)]
    json: bool,
}

pub fn unknown_column(columns: &[Column], option: &str, name: &str) -> anyhow::Error {
    let mut names = Vec::from_iter(Column::paths(columns).into_iter().map(|(path, _)| path));
    names.dedup();
    let cure = match names.iter().find(|it| it.eq_ignore_ascii_case(name) || is_near_miss(name, it)) {
        Some(near) if near == name && name.contains('.') => {
            format!("name all of {:?}", name.split('.').next().unwrap_or(name))
        }
        Some(near) => format!("did you mean {near:?}?"),
        None => format!("it has {}", cell(&names.join(", "), 400)),
    };
    anyhow!("{option} names {name:?}, which is not a column of the table; {cure}")
}

/// Those that may have a row which passes, oldest first.
async fn files(table: &Table, filter: Option<&Expression>) -> Result<Vec<Add>> {
    let (definition, mut files) = (table.existing()?, Vec::new());
    let may_pass = |file: &Add, filter: &Expression| {
        let stats = serde_json::from_str(file.stats.as_deref().unwrap_or_default()).unwrap_or_default();
        filter.may_hold_within(&|path| {
            let [least, greatest] = definition.bounds(file, &stats, path)?;
            Some([least.try_into().ok()?, greatest.try_into().ok()?])
        })
    };
    let keep = |file| files.extend(filter.is_none_or(|it| may_pass(&file, it)).then_some(Add { stats: None, ..file }));
    table.log.for_each_file(keep).await?;
    files.reverse();
    files.sort_by_key(|file| file.modification_time);
    Ok(files)
}

fn passing(rows: &RecordBatch, filter: &Expression) -> Result<RecordBatch> {
    let lines = json::split(&json::lines(rows)?.into());
    let passes = lines.iter().map(|line| filter.is_true_of(line).map(Some)).collect::<Result<BooleanArray, _>>();
    Ok(filter_record_batch(rows, &passes.map_err(|why| anyhow!("--where fails on a row: {why}"))?)?)
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut table = Table::open(Session::to_read()?.stores(&arguments.table, None).await?.0).await?;
    if let Some(version) = arguments.version {
        table = table.at(Version(version)).await?;
    }
    let (definition, filter) = (table.existing()?, arguments.filter.as_ref());
    let (all, fields) = (&definition.columns, filter.map_or(&[][..], |filter| &filter.fields));
    let named = |name: &String| Column::named(all, name.trim()).ok_or_else(|| unknown_column(all, "--columns", name));
    let mut shown = arguments.columns.iter().map(|name| named(name).cloned()).collect::<Result<Vec<_>>>()?;
    if shown.is_empty() {
        shown.clone_from(all);
    }
    let mut read = shown.clone();
    for path in fields {
        let is_read = |column: &&Column| path.first().is_none_or(|name| *name == column.name);
        if let Some(name) = path.first().filter(|_| !all.iter().any(|column| is_read(&column))) {
            return Err(unknown_column(all, "--where", name));
        }
        let more = all.iter().filter(is_read).filter(|it| read.iter().all(|known| known.name != it.name));
        read.extend(Vec::from_iter(more.cloned()));
    }

    for (path, is_number) in filter.iter().flat_map(|filter| filter.constants()) {
        let Some(Column { kind, .. }) = Column::at(all, &path) else { continue };
        let holds_numbers = kind.integer_digits().is_some() || matches!(kind, Type::Float | Type::Double);
        let holds_text = *kind == Type::String || kind.is_time();
        let (is_slip, cure) = if is_number { (holds_text, "'quotes'") } else { (holds_numbers, "`backticks`") };
        ensure!(
            !is_slip,
            "--where can never match {:?}, which is of type {kind}; write its value in {cure}",
            path.join(".")
        );
    }
    let files = files(&table, filter).await?.into_iter().map(|file| (file, None)).collect();
    let mut scan = Scan::new(table.store(), definition.clone(), files).of_columns(read);
    let mut room = arguments.limit.unwrap_or(if arguments.json { usize::MAX } else { DEFAULT_ROWS });
    let (mut rows, mut has_more) = (Vec::new(), false);
    while !has_more && let Some(batch) = scan.next().await? {
        let batch = filter.map_or_else(|| Ok(batch.clone()), |filter| passing(&batch, filter))?;
        has_more = batch.num_rows() > room;
        let batch = batch.slice(0, batch.num_rows().min(room)).project(&Vec::from_iter(0..shown.len()))?;
        room -= batch.num_rows();
        if !arguments.json {
            rows.extend(cells(&batch)?);
        } else if !print(json::lines(&batch)?)? {
            break;
        }
    }
    if !arguments.json {
        let (count, version) = (count(rows.len() as u64, "row"), table.version().unwrap_or(Version(0)));
        let footer = match has_more {
            true => format!("The first {count} at version {version}; see more with --limit."),
            false => format!("{count} at version {version}."),
        };
        print(format!("{}\n{footer}\n", fitted(&shown, rows)))?;
    }
    Ok(())
}

/// A grid, or a line for each value if the terminal is too narrow for that.
fn fitted(columns: &[Column], rows: Vec<Vec<String>>) -> String {
    let stated = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
    let width = stated.or(Term::stdout().size_checked().map(|(_, width)| usize::from(width))).unwrap_or(usize::MAX);
    let text = grid(columns).add_rows(&rows).trim_fmt();
    if text.lines().all(|line| measure_text_width(line) <= width) {
        return text;
    }
    let names = Vec::from_iter(columns.iter().map(|column| printable(&column.name)));
    let indent = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let line = |(name, value): (&String, &String)| {
        let line = format!("{name:indent$}  {value}");
        truncate_str(&line, if name == ERROR { usize::MAX } else { width.max(20) }, "…").into_owned() + "\n"
    };
    let types = vec![Vec::from_iter(columns.iter().map(|column| column.kind.to_string()))];
    let records = if rows.is_empty() { types } else { rows };
    Vec::from_iter(records.iter().map(|row| names.iter().zip(row).map(line).collect::<String>())).join("\n")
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
                if field.name() == ERROR { usize::MAX } else { CELL_CHARACTERS },
            ));
        }
    }
    Ok(rows)
}
