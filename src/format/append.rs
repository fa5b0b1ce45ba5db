//! A batch's records as rows of one table.
//!
//! Decoding is a function of a batch and a [`Target`], so batches are decoded side by side. It is
//! optimistic: a batch is read once, straight into columns, and only one that might change the
//! schema is handed back for inference.

use std::collections::BTreeSet;

use anyhow::Result;
use arrow_array::RecordBatch;

use super::avro::Datum;
use super::change::Shape;
use super::csv::Cells;
use super::rows::{Certainty, Extras, Refusal, Remark, Rows};
use super::unpack::{Place, Rejected, Sink, Unpacker};
use super::{BATCH_CELLS, OnBadRecord, Options, parquet};
use crate::model::{Batch, Column, CsvHeader, DeadLetter, FileLayout, RECORD_OVERHEAD};
use crate::schema::{Target, rescued};

/// How many rows show how much room the rest of their batch needs.
const SAMPLE_ROWS: usize = 128;

/// Why a batch must be decoded again.
pub enum Retry {
    /// It may change the schema.
    Infer,
    AddRescueColumn,
    /// This many messages already fill more memory than a batch may.
    TooLarge(usize),
}

pub struct Decoded {
    pub rows: RecordBatch,
    pub letters: Vec<DeadLetter>,
    /// Rows that have something in `_rescued_data`.
    pub rescued: usize,
    /// Records that `--where` left out.
    pub filtered: usize,
    pub remarks: BTreeSet<Remark>,
    /// With [`OnBadRecord::Fail`]: the first bad message's index, and what is wrong. The rows are
    /// those of the messages before it.
    pub halted: Option<(usize, DeadLetter)>,
}

pub fn decode_rows(
    batch: &Batch,
    options: &Options,
    target: &Target,
    certainty: Certainty,
) -> Result<Result<Decoded, Retry>> {
    if let Some(FileLayout { rows: Some((rows, columns)), folders, .. }) =
        batch.origin.layout().filter(|_| options.takes_typed_rows())
    {
        if certainty == Certainty::Tentative && target.lacks(columns.iter()) {
            return Ok(Err(Retry::Infer));
        }
        let own = batch.messages.first().map(|first| rows.slice(first.start as usize, batch.messages.len()));
        if let Some(rows) = own.and_then(|own| parquet::fitted(&own, columns, folders, target)) {
            return Ok(Ok(Decoded {
                rows,
                letters: Vec::new(),
                rescued: 0,
                filtered: 0,
                remarks: BTreeSet::new(),
                halted: None,
            }));
        }
    }
    let rows = Rows::new(target, certainty, super::avro::count_messages(batch).min(BATCH_CELLS / 64));
    let mut sink = Decoding {
        rows,
        letters: Vec::new(),
        options,
        extras: Extras::default(),
        target,
        filtered: 0,
        csv_columns: None,
    };
    let (mut unpacker, mut halted, mut cells, mut before) = (Unpacker::new(options), None, 0, 0);
    let (mut last, mut is_sampling) = (None::<Place>, true);
    for index in 0..batch.messages.len() {
        // The records of a text differ in nothing but their places.
        let place = match &mut last {
            Some(place) if place.provenance.is_from_text && !options.metadata => (place.index = index, place).1,
            last => {
                let place = last.insert(Place::of(batch, index));
                sink.extras = options.extras(place);
                place
            }
        };
        cells += sink.rows.take_cells();
        if !place.provenance.continues {
            if cells + (unpacker.unpacked_bytes + sink.letters.len() * RECORD_OVERHEAD) / 8 > BATCH_CELLS {
                return Ok(Err(Retry::TooLarge(index)));
            }
            before = sink.rows.len();
        }
        if index > 0 && (SAMPLE_ROWS..=SAMPLE_ROWS * 16).contains(&sink.rows.len()) && std::mem::take(&mut is_sampling)
        {
            sink.rows.reserve(batch.messages.len() as f64 / index as f64, batch.payload_size());
        }
        match unpacker.message(place, &mut sink) {
            Err(Refusal::NeedsInference) => return Ok(Err(Retry::Infer)),
            Err(Refusal::NeedsRescueColumn) => return Ok(Err(Retry::AddRescueColumn)),
            Ok(()) | Err(Refusal::Bad(_)) => {}
        }
        if options.on_bad_record == OnBadRecord::Fail && !sink.letters.is_empty() {
            sink.rows.truncate(before);
            halted = sink.letters.drain(..).next().map(|letter| (batch.cut_before(index), letter));
            break;
        }
    }
    let (rows, remarks) = sink.rows.finish()?;
    let rescued = rescued::count_misfits(&rows, &target.columns);
    Ok(Ok(Decoded { rows, letters: sink.letters, rescued, filtered: sink.filtered, remarks, halted }))
}

/// Grows the target to hold the batch's records.
pub fn infer_schema(batch: &Batch, options: &Options, target: &mut Target) {
    let (mut unpacker, mut sink) = (Unpacker::new(options), Inferring { target, options });
    // Typed rows all show the same.
    let is_typed = options.takes_typed_rows() && batch.origin.layout().is_some_and(|layout| layout.rows.is_some());
    for index in 0..batch.messages.len().min(if is_typed { 1 } else { usize::MAX }) {
        // Inference refuses nothing but bad records, and those are not its concern.
        let _ = unpacker.message(&Place::of(batch, index), &mut sink);
    }
    target.refresh();
}

struct Decoding<'a> {
    rows: Rows<'a>,
    letters: Vec<DeadLetter>,
    options: &'a Options,
    extras: Extras,
    target: &'a Target,
    filtered: usize,
    /// The index of each CSV field's column.
    csv_columns: Option<Vec<Option<usize>>>,
}

impl Sink for Decoding<'_> {
    #[inline]
    fn record(&mut self, text: &[u8], _: &Place) -> Result<(), Refusal> {
        self.rows.push(text, &self.extras)
    }

    #[inline]
    fn datum(&mut self, datum: Datum) -> bool {
        self.rows.push_avro(datum, &self.extras)
    }

    #[inline]
    fn cells(&mut self, cells: &Cells, header: &CsvHeader) -> bool {
        let names = header.fields.iter().map(|field| field.name.as_str());
        let columns = self.csv_columns.get_or_insert_with(|| self.rows.columns_named(names));
        self.rows.push_cells(cells, header, columns, &self.extras)
    }

    fn typed(&mut self, shape: &Shape) -> Result<(), Refusal> {
        if self.rows.may_need(self.options.columns_of(shape)) { Err(Refusal::NeedsInference) } else { Ok(()) }
    }

    fn columns(&self) -> &[Column] {
        &self.target.columns
    }

    fn filtered(&mut self) {
        self.filtered += 1;
    }

    fn reject(&mut self, rejected: Rejected, place: &Place) {
        self.letters.push(self.options.letter(place, rejected, &self.options.drop));
    }
}

struct Inferring<'a> {
    target: &'a mut Target,
    options: &'a Options,
}

impl Sink for Inferring<'_> {
    fn record(&mut self, text: &[u8], place: &Place) -> Result<(), Refusal> {
        if self.target.observe_in(text, place.layout) { Ok(()) } else { Err(Refusal::Bad(String::new())) }
    }

    fn typed(&mut self, shape: &Shape) -> Result<(), Refusal> {
        self.target.refresh();
        self.target.suggest(self.options.columns_of(shape));
        Ok(())
    }

    fn columns(&self) -> &[Column] {
        &self.target.columns
    }

    fn reject(&mut self, _: Rejected, _: &Place) {}
}
