//! CSV as people save it: where a record ends, its cells, and what their text means.

mod cell;
mod header;

use std::ops::Range;

use bytes::Bytes;
use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use memchr::{memchr, memchr2, memchr3};

pub use self::cell::is_nothing;
pub use self::header::{Hints, SAMPLE_BYTES, header};
use crate::json::{Object, members};
use crate::model::{Column, CsvHeader, Type};

/// The first record's span, without the empty lines before it. `None` if it may go on, and the text `has_more`.
///
/// A quote that is not closed at the end of a cell takes in no further lines.
pub fn frame(text: &[u8], delimiter: u8, has_more: bool) -> Option<Range<usize>> {
    let start = text.iter().position(|byte| !matches!(byte, b'\r' | b'\n'))?;
    let line_end =
        |from: usize| memchr2(b'\r', b'\n', &text[from..]).map(|at| from + at).or((!has_more).then_some(text.len()));
    let mut at = start;
    loop {
        match memchr3(b'\r', b'\n', b'"', &text[at..]).map(|found| at + found) {
            None => return (!has_more).then_some(start..text.len()),
            Some(end) if text[end] != b'"' => return Some(start..end),
            Some(quote) if quote > start && text[quote - 1] != delimiter => at = quote + 1,
            Some(quote) => match closing(text, quote).map(|end| (end, text.get(end))) {
                None | Some((_, None)) if has_more => return None,
                Some((end, next)) if next.is_none_or(|next| [delimiter, b'\r', b'\n'].contains(next)) => at = end,
                _ => return Some(start..line_end(quote)?),
            },
        }
    }
}

/// The place after the quote that closes the one at `quote`.
fn closing(text: &[u8], quote: usize) -> Option<usize> {
    let mut at = quote + 1;
    loop {
        at += memchr(b'"', &text[at..])? + 1;
        if text.get(at) != Some(&b'"') {
            return Some(at);
        }
        at += 1;
    }
}

/// One record's cells, without their quotes.
#[derive(Default)]
pub struct Cells {
    reader: Option<(u8, Box<Reader>)>,
    text: Vec<u8>,
    ends: Vec<usize>,
    /// What stands between two cells in `text`: a delimiter, or nothing.
    gap: usize,
}

impl Cells {
    /// False if a quote is not closed.
    fn split(&mut self, record: &[u8], delimiter: u8) -> bool {
        self.text.clear();
        self.ends.clear();
        if memchr(b'"', record).is_none() {
            self.text.extend_from_slice(record);
            self.ends.extend(memchr::memchr_iter(delimiter, record).chain([record.len()]));
            self.gap = 1;
            return true;
        }
        self.reader.take_if(|(own, _)| *own != delimiter);
        let (_, reader) =
            self.reader.get_or_insert_with(|| (delimiter, Box::new(ReaderBuilder::new().delimiter(delimiter).build())));
        reader.reset();
        self.text.resize(record.len() + 1, 0);
        self.ends.resize(memchr::memchr_iter(delimiter, record).count() + 2, 0);
        let (_, _, bytes, cells) = reader.read_record(record, &mut self.text, &mut self.ends);
        let (outcome, _, _, last) = reader.read_record(b"\n", &mut self.text[bytes..], &mut self.ends[cells..]);
        self.text.truncate(bytes);
        self.ends.truncate(cells + last);
        self.gap = 0;
        outcome == ReadRecordResult::Record
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let mut start = 0;
        self.ends.iter().map(move |end| &self.text[std::mem::replace(&mut start, end + self.gap)..*end])
    }

    #[inline]
    pub fn is_text(&self) -> bool {
        // Two cells with nothing between them could make one character.
        self.text.is_ascii() || self.iter().all(|cell| simdutf8::basic::from_utf8(cell).is_ok())
    }

    /// False for a row with nothing in it. Fails with the words for a dead letter.
    #[inline]
    pub fn read(&mut self, record: &[u8], header: &CsvHeader) -> Result<bool, String> {
        if !self.split(record, header.delimiter) {
            return Err("a quote in it is never closed; write a quote inside a cell as two".to_owned());
        }
        let (count, wanted) = (self.ends.len(), header.fields.len());
        if self.iter().all(|cell| cell.trim_ascii().is_empty()) {
            return Ok(false);
        }
        match count == wanted || (count > wanted && self.iter().skip(wanted).all(|cell| cell.trim_ascii().is_empty())) {
            true => Ok(true),
            false => Err(format!(
                "it has {count} cells, and the header {wanted}; quote a cell that holds the delimiter, or check --delimiter"
            )),
        }
    }

    /// As JSON. A cell keeps its text where the table or the user has its column as a string.
    pub fn spell(&self, header: &CsvHeader, columns: &[Column], declared: &[Column]) -> Vec<u8> {
        let (mut record, mut json) = (Object::default(), Vec::new());
        for (cell, field) in self.iter().zip(&header.fields) {
            let column = Column::named(columns, &field.name).or_else(|| Column::named(declared, &field.name));
            let cell = if header.is_spaced { cell::unspaced(cell) } else { cell };
            json.clear();
            cell::spell(cell, field.kind, column.map(|column| column.kind == Type::String), &mut json);
            record.push(&field.quoted, &json);
        }
        record.finish().into()
    }

    /// A row that was spelled from these cells, with some of them as text. A value that a rule has changed stays.
    pub fn as_written(&self, row: &[u8], header: &CsvHeader, fields: &[usize]) -> Option<Bytes> {
        let mut record = Object::default();
        for member in members(row).ok()? {
            let written = fields.iter().find(|index| header.fields[**index].name == member.name).and_then(|index| {
                let cell =
                    self.iter().nth(*index).map(|cell| if header.is_spaced { cell::unspaced(cell) } else { cell })?;
                let [mut guessed, mut text] = [Vec::new(), Vec::new()];
                cell::spell(cell, header.fields[*index].kind, None, &mut guessed);
                cell::spell(cell, header.fields[*index].kind, Some(true), &mut text);
                (guessed == member.value).then_some(text)
            });
            record.push(member.quoted, written.as_deref().unwrap_or(member.value));
        }
        Some(record.finish())
    }
}
