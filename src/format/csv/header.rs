//! Finds a file's delimiter and header, and what each column holds, from its first rows.

use std::collections::BTreeSet;

use super::cell::{boolean, instant, is_code, is_nothing, number, unspaced};
use super::{Cells, frame};
use crate::json::quote;
use crate::model::{CellKind, CsvField, CsvHeader, DateOrder, DecimalMark, fold_name};

pub const SAMPLE_BYTES: usize = 256 << 10;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows choose the delimiter and the header.
const FIRST_ROWS: usize = 50;

/// What the user has said.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub delimiter: Option<u8>,
    pub date_order: Option<DateOrder>,
    pub decimal_mark: Option<DecimalMark>,
    /// The columns that are declared as strings.
    pub texts: Vec<String>,
}

struct Row {
    span: std::ops::Range<usize>,
    cells: Vec<Vec<u8>>,
    is_spaced: bool,
    follows_empty_row: bool,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

/// Those that are not empty.
fn rows(sample: &[u8], delimiter: u8, has_more: bool) -> impl Iterator<Item = Row> {
    let (mut from, mut cells, mut was_empty) = (0, Cells::default(), false);
    let all = std::iter::from_fn(move || {
        let span = frame(&sample[from..], delimiter, has_more).map(|span| from + span.start..from + span.end)?;
        let follows_empty_row = was_empty || !matches!(sample[from..span.start], [] | [_] | [b'\r', b'\n']);
        from = span.end;
        cells.split(&sample[span.clone()], delimiter);
        let is_spaced = cells.iter().count() > 1 && cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        let cells = cells.iter().map(|cell| unspaced(cell).trim_ascii().to_vec()).collect();
        let row = Row { span, cells, is_spaced, follows_empty_row };
        was_empty = row.filled() == 0;
        Some(row)
    });
    all.filter(|row| row.filled() > 0)
}

fn starts_as_number(cell: &[u8]) -> bool {
    cell.iter().take(2).any(u8::is_ascii_digit)
}

/// Whether the first row has a word above a column of numbers or dates.
fn stands_out(rows: &[Row]) -> bool {
    let Some((first, rest)) = rows.split_first() else { return false };
    let has_digit = |row: &&Row, index: usize| row.cells.get(index).is_some_and(|it| starts_as_number(it));
    (0..first.cells.len()).any(|index| {
        !is_nothing(&first.cells[index], false)
            && !has_digit(&first, index)
            && rest.iter().filter(|row| has_digit(row, index)).count() * 2 > rest.len()
    })
}

/// The header's index among the rows, and how well the delimiter does: by how many rows agree, and then by their width.
fn judge(rows: &[Row]) -> Option<(usize, (usize, usize))> {
    let agreeing = |width: usize| rows.iter().filter(|row| row.cells.len() == width).count();
    let width = rows.iter().map(|row| row.cells.len()).max_by_key(|width| (agreeing(*width), *width))?;
    // A title has a cell or two, though a spreadsheet pads it.
    let fullest = rows.iter().filter(|row| row.cells.len() == width).map(Row::filled).max()?;
    let is_header = |row: &Row| {
        row.filled() * 2 > fullest || (row.cells.len() == width && row.filled() > 1 && row.cells[0].is_empty())
    };
    let is_as_wide = |row: &Row| {
        row.cells.len() >= width
            || rows.iter().all(|row| row.cells.len() <= width && row.filled() < width) && row.filled() >= fullest
    };
    let mut header = rows.iter().position(|row| is_header(row) && is_as_wide(row))?;
    // A row that looks like those under it may be one of them, so the names just above it are not dropped as a title.
    while header > 0 && !rows[header].follows_empty_row && rows[header - 1].filled() > 1 && !stands_out(&rows[header..])
    {
        header -= 1;
    }
    // A title may by chance have as many cells as the header.
    while let [title, next, ..] = &rows[header..]
        && (next.follows_empty_row || title.cells[0].starts_with(b"#"))
        && next.filled() == width
        && !next.cells.iter().any(|cell| starts_as_number(cell))
        && stands_out(&rows[header + 1..])
    {
        header += 1;
    }
    Some((
        header,
        (if width > 1 { rows[header..].iter().filter(|it| it.cells.len() == width).count() } else { 0 }, width),
    ))
}

/// The header, and where its line ends. `None` if the sample has no row yet. Fails with the cause and the cure.
pub fn header(sample: &[u8], has_more: bool, hints: &Hints) -> Result<Option<(CsvHeader, usize)>, String> {
    if std::str::from_utf8(sample).is_err_and(|error| error.error_len().is_some() || !has_more) || sample.contains(&0) {
        return Err("is not UTF-8 text; name its encoding with --encoding, such as windows-1252 or utf-16le".to_owned());
    }
    // Excel takes this line for the delimiter.
    let (stated, start) = match sample {
        [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => (Some(*delimiter), 5),
        _ => (None, 0),
    };
    let (text, given) = (&sample[start..], hints.delimiter.or(stated));
    let judged = |delimiter: u8| {
        let (index, score) = judge(&Vec::from_iter(rows(text, delimiter, has_more).take(FIRST_ROWS)))?;
        Some((score, delimiter, index))
    };
    let mut scores =
        Vec::from_iter(given.map_or(DELIMITERS.to_vec(), |only| vec![only]).into_iter().filter_map(judged));
    scores.sort_by_key(|(score, ..)| std::cmp::Reverse(*score));
    let Some((score, delimiter, index)) = scores.first().copied() else { return Ok(None) };
    if let Some((_, other, _)) = scores.get(1).filter(|second| second.0 == score && score.1 > 1) {
        return Err(format!(
            "could have {:?} or {:?} between its cells; say which with --delimiter",
            delimiter as char, *other as char
        ));
    }
    let mut all = rows(text, delimiter, has_more).skip(index);
    let Some(mut head) = all.next() else { return Ok(None) };
    let (line, data) = (text[head.span.clone()].to_vec(), Vec::from_iter(all));
    let data = Vec::from_iter(data.iter().filter(|row| row.cells.len() >= score.1 && text[row.span.clone()] != line));
    while head.cells.len() > score.1 && head.cells.pop_if(|last| last.is_empty()).is_some() {}
    let column = |index: usize| {
        Vec::from_iter(
            data.iter().filter_map(|row| Some(&row.cells.get(index)?[..])).filter(|it| !is_nothing(it, false)),
        )
    };
    let mut columns = Vec::from_iter((0..head.cells.len()).map(column));
    let names = names(&head.cells);
    // Some look like numbers with points between their thousands.
    let is_address = |cell: &&[u8]| std::str::from_utf8(cell).is_ok_and(|it| it.parse::<std::net::Ipv4Addr>().is_ok());
    names
        .iter()
        .zip(&mut columns)
        .filter(|(name, cells)| {
            hints.texts.contains(&fold_name(name)) || (!cells.is_empty() && cells.iter().all(is_address))
        })
        .for_each(|(_, it)| *it = vec![b"text"]);
    let kinds = kinds(&names, &columns, delimiter, hints)?;
    let is_value = |(cell, kind): (&Vec<u8>, &CellKind)| match kind {
        CellKind::Number(mark) => number(cell, *mark).is_some(),
        CellKind::Time(order) => instant(cell, *order).is_some(),
        _ => false,
    };
    let is_year = |cell: &Vec<u8>| matches!(&cell[..], [b'1', b'9', _, _] | [b'2', b'0', _, _]);
    if head.cells.iter().zip(&kinds).enumerate().any(|(index, it)| is_value(it) && (index == 0 || !is_year(it.0))) {
        return Err(
            "starts with values, and has no header; add a first line that names its columns, or check --delimiter"
                .to_owned(),
        );
    }
    let fields =
        names.into_iter().zip(kinds).map(|(name, kind)| CsvField { quoted: quote(&name), name, kind }).collect();
    Ok(Some((CsvHeader { delimiter, is_spaced: head.is_spaced, fields, line }, start + head.span.end)))
}

/// A name that is empty or repeated gets its column's number.
fn names(cells: &[Vec<u8>]) -> Vec<String> {
    let mut taken = BTreeSet::new();
    let name = |(cell, number): (&Vec<u8>, usize)| {
        let mut name =
            if cell.is_empty() { format!("column_{number}") } else { String::from_utf8_lossy(cell).into_owned() };
        while !taken.insert(fold_name(&name)) {
            name += &format!("_{number}");
        }
        name
    };
    cells.iter().zip(1..).map(name).collect()
}

/// The readings that take the most cells, if that is most of them.
fn best<T: Copy>(cells: &[&[u8]], readings: [T; 2], takes: impl Fn(&[u8], T) -> bool) -> Vec<T> {
    let counts = readings.map(|reading| cells.iter().filter(|cell| takes(cell, reading)).count());
    let most = counts[0].max(counts[1]);
    readings
        .into_iter()
        .zip(counts)
        .filter(|(_, count)| *count == most && most * 2 > cells.len())
        .map(|(it, _)| it)
        .collect()
}

/// The one reading that the columns which allow only one agree on.
fn shown<T: Copy + PartialEq>(readings: &[Vec<T>]) -> Option<T> {
    let mut only = readings.iter().filter(|it| it.len() == 1).map(|it| it[0]);
    only.next().filter(|first| only.all(|other| other == *first))
}

fn kinds(names: &[String], columns: &[Vec<&[u8]>], delimiter: u8, hints: &Hints) -> Result<Vec<CellKind>, String> {
    const MARKS: [DecimalMark; 2] = [DecimalMark::Point, DecimalMark::Comma];
    const ORDERS: [DateOrder; 2] = [DateOrder::Dmy, DateOrder::Mdy];
    let marks = Vec::from_iter(columns.iter().map(|cells| {
        best(cells, hints.decimal_mark.map_or(MARKS, |it| [it; 2]), |cell, mark| number(cell, mark).is_some())
    }));
    let orders = columns.iter().zip(&marks).map(|(cells, marks)| {
        // Most columns show in a few cells that they hold no times.
        let may_be = marks.is_empty()
            && cells.iter().take(9).any(|cell| ORDERS.iter().any(|it| instant(cell, Some(*it)).is_some()));
        best(if may_be { cells } else { &[] }, hints.date_order.map_or(ORDERS, |it| [it; 2]), |cell, order| {
            instant(cell, Some(order)).is_some()
        })
    });
    let orders = Vec::from_iter(orders);
    let kind = |index: usize| {
        let (cells, name) = (&columns[index], &names[index]);
        Ok(match (&marks[index][..], &orders[index][..]) {
            _ if cells.is_empty() => CellKind::Unknown,
            _ if cells.iter().any(|cell| is_code(cell)) => CellKind::Text,
            ([only], _) => CellKind::Number(*only),
            ([first, second], _) => {
                let is_same = cells.iter().all(|cell| number(cell, *first) == number(cell, *second));
                let has_comma = cells.iter().any(|cell| cell.contains(&b','));
                // Where a comma is the decimal mark, spreadsheets put semicolons between cells.
                let usual = match (delimiter, has_comma) {
                    (b';', true) => Some(DecimalMark::Comma),
                    (b';', false) => is_same.then_some(DecimalMark::Point),
                    (_, has_comma) => (!has_comma).then_some(DecimalMark::Point),
                };
                let mark = if first == second { Some(*first) } else { shown(&marks).or(usual) };
                CellKind::Number(mark.ok_or_else(|| format!("has numbers such as 1,234 or 1.234 in {name:?}, which may have three decimals or none; say which with --decimal-mark"))?)
            }
            (_, [only]) => CellKind::Time(Some(*only)),
            (_, [first, second]) => {
                let is_same = cells.iter().all(|cell| instant(cell, Some(*first)) == instant(cell, Some(*second)));
                let order = if first == second { Some(*first) } else { shown(&orders) };
                if order.is_none() && !is_same {
                    return Err(format!(
                        "has dates such as 01/02/2024 in {name:?}, and none shows whether the day comes first; say so with --date-order"
                    ));
                }
                CellKind::Time(order)
            }
            _ if cells.iter().all(|cell| boolean(cell).is_some()) => CellKind::Boolean,
            _ => CellKind::Text,
        })
    };
    (0..columns.len()).map(kind).collect()
}
