//! Finds the records in a message: inside its envelope, one after another, less dropped fields.

use std::sync::Arc;

use bytes::Bytes;
use memchr::memchr_iter;

use super::avro::{self, Datum};
use super::change::{Shape, Shapes};
use super::envelope::{check_count, notified};
use super::inflate::is_compressed;
use super::rows::Refusal;
use super::rules::Lost;
use super::scrub::{DroppedValues, Layout, WITHHELD, may_be_nested};
use super::{Cdc, Envelope, Options, csv, parquet};
use crate::json::frame::{self, Frame, Tail};
use crate::model::{
    Batch, Column, CsvHeader, FileLayout, Format, MAX_DECODED_BYTES, MAX_RECORD_BYTES, Provenance, Wrapping,
};

const REMEMBERED_SHAPES: usize = 64;

/// Takes a message's records.
pub trait Sink {
    /// False if `--drop` and the rules wait for the record's table, which may have its own.
    const TAKES_SHAPED: bool = true;

    /// Takes `text` if it is exactly one good record, and otherwise changes nothing.
    fn record(&mut self, text: &[u8], place: &Place) -> Result<(), Refusal>;

    /// False if the record is to be given as JSON instead.
    fn datum(&mut self, _datum: Datum) -> bool {
        false
    }

    /// As [`Self::datum`], for a line of CSV.
    fn cells(&mut self, _cells: &csv::Cells, _header: &CsvHeader) -> bool {
        false
    }

    /// The records that follow have a schema of their own.
    fn typed(&mut self, _shape: &Shape) -> Result<(), Refusal> {
        Ok(())
    }

    fn reject(&mut self, rejected: Rejected, place: &Place);

    /// Those that its records go into, as far as they are known.
    fn columns(&self) -> &[Column] {
        &[]
    }

    /// `--where` has left a record out.
    fn filtered(&mut self) {}

    /// The message has no value.
    fn empty(&mut self, _place: &Place) {}
}

/// Where in a batch a record was found.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub batch: &'a Batch,
    pub index: usize,
    /// Its message's, with the key and the topic of its envelope if that has them.
    pub provenance: Provenance<'a>,
    pub wrapping: Wrapping,
    /// How many lines into its message the record starts.
    pub lines: usize,
    /// Of its own schema.
    pub shape: Option<&'a Arc<Shape>>,
    /// Its envelope has no place for a key, so having none says nothing.
    pub hides_key: bool,
    pub layout: Option<&'a FileLayout>,
}

impl<'a> Place<'a> {
    #[inline]
    pub fn of(batch: &'a Batch, index: usize) -> Self {
        let provenance = batch.provenance(&batch.messages[index]);
        Self {
            batch,
            index,
            provenance,
            wrapping: provenance.wrapping(),
            lines: 0,
            shape: None,
            hides_key: false,
            layout: batch.origin.layout(),
        }
    }

    #[inline]
    fn folders(&self) -> &'a [u8] {
        self.layout.map_or(&[], |layout| &layout.folders)
    }

    /// The whole message.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.batch.bytes(&self.batch.messages[self.index])
    }

    pub fn position(&self, lines: usize) -> String {
        self.batch.origin.place(&self.batch.messages[self.index], lines)
    }

    pub fn with_address(&self, key: Option<&'a [u8]>, topic: Option<&'a str>) -> Self {
        let (key, topic) = (key.or(self.provenance.key), topic.or(self.provenance.topic));
        Self { provenance: Provenance { key, topic, ..self.provenance }, ..*self }
    }
}

/// A bad record as it came. No bytes and a size above zero withhold it.
pub struct Rejected<'a> {
    pub bytes: &'a [u8],
    pub size: u64,
    pub why: String,
    pub layout: Layout,
}

impl<'a> Rejected<'a> {
    fn new(bytes: &'a [u8], why: String, layout: Layout) -> Self {
        Self { bytes, size: bytes.len() as u64, why, layout }
    }

    fn nested(piece: &[u8]) -> Self {
        let why = "it is a part of a broken record, inside a field of --drop; correct that at its producer".to_owned();
        Self { bytes: &[], size: piece.len() as u64, why, layout: Layout::Unknown }
    }
}

/// Finds the records of one batch, a message at a time.
pub struct Unpacker<'a> {
    options: &'a Options,
    /// How many records the earlier parts of an aggregate have given. Its parts share one limit.
    taken: usize,
    /// In the text that a file's messages were cut from.
    dropped: DroppedValues,
    avro: avro::Reader<'a>,
    blocks: Shapes,
    /// Those that the sink has been told of.
    shapes: Vec<Arc<Shape>>,
    /// A Parquet batch's rows as JSON, and their shape.
    lines: Option<(Vec<Bytes>, Arc<Shape>)>,
    cells: csv::Cells,
    /// What Avro's blocks have unpacked to.
    pub unpacked_bytes: usize,
}

impl<'a> Unpacker<'a> {
    pub fn new(options: &'a Options) -> Self {
        let (dropped, avro) = (DroppedValues::default(), avro::Reader::new(options));
        Self {
            options,
            taken: 0,
            dropped,
            avro,
            blocks: Shapes::new(Cdc::Off),
            shapes: Vec::new(),
            lines: None,
            cells: csv::Cells::default(),
            unpacked_bytes: 0,
        }
    }

    fn introduce(&mut self, shape: &Arc<Shape>, sink: &mut impl Sink) -> Result<(), Refusal> {
        if self.shapes.iter().any(|known| Arc::ptr_eq(known, shape)) {
            return Ok(());
        }
        self.shapes.truncate(REMEMBERED_SHAPES);
        self.shapes.insert(0, shape.clone());
        sink.typed(shape)
    }

    /// Fails only with a refusal that concerns the whole batch. Bad records go to the sink.
    #[inline]
    pub fn message(&mut self, place: &Place, sink: &mut impl Sink) -> Result<(), Refusal> {
        if !place.provenance.continues {
            (self.taken, self.avro.room) = (0, MAX_DECODED_BYTES as isize);
        }
        let bytes = place.bytes();
        // It only stands for other messages.
        if bytes.is_empty() && place.layout.is_some_and(|layout| layout.fault.is_none()) {
            return Ok(());
        }
        let size = place.provenance.size.unwrap_or(bytes.len() as u64);
        match self.options.format {
            _ if let Some(layout) =
                place.layout.filter(|it| it.csv.is_some() || it.rows.is_some() || it.fault.is_some()) =>
            {
                self.laid_out(layout, size, place, sink)
            }
            Format::Avro => self.avro(bytes, size, place, sink),
            format => self.text(unframed(bytes, format), size, place, sink),
        }
    }

    /// A line of CSV, a row of Parquet, or what stands for a failure.
    fn laid_out(&mut self, layout: &FileLayout, size: u64, place: &Place, sink: &mut impl Sink) -> Result<(), Refusal> {
        let (options, bytes) = (self.options, place.bytes());
        // It is no longer a piece of its file's text.
        let inner = || Place { provenance: Provenance { is_from_text: false, ..place.provenance }, ..*place };
        if let Some(why) = &layout.fault {
            sink.reject(Rejected::new(bytes, why.clone(), Layout::Unknown), place);
        } else if let Some((rows, columns)) = &layout.rows {
            if self.lines.is_none() {
                let lines = parquet::lines(rows, columns).map_err(|error| format!("it cannot be read: {error:#}"));
                let Ok(lines) = lines.map_err(|why| sink.reject(Rejected::new(&[], why, Layout::Unknown), place))
                else {
                    return Ok(());
                };
                self.lines = Some((lines, Arc::new(Shape::of_columns(columns.to_vec()))));
            }
            let row = place.batch.messages[place.index].start as usize;
            let Some((line, shape)) =
                self.lines.as_ref().and_then(|(lines, shape)| Some((lines.get(row)?.clone(), shape.clone())))
            else {
                return Ok(());
            };
            self.introduce(&shape, sink)?;
            self.text(&line, line.len() as u64, &Place { shape: Some(&shape), ..inner() }, sink)?;
        } else if let Some(header) = layout.csv.as_ref().filter(|header| bytes != header.line) {
            if size > MAX_RECORD_BYTES as u64 {
                return self.text(bytes, size, place, sink);
            }
            match self.cells.read(bytes, header) {
                Err(why) => sink.reject(Rejected::new(bytes, why, Layout::Unknown), place),
                Ok(false) => {}
                Ok(true)
                    if options.takes_typed_rows() && layout.folders.is_empty() && sink.cells(&self.cells, header) => {}
                Ok(true) => {
                    let record = self.cells.spell(header, sink.columns(), &options.schema);
                    self.text(&record, record.len() as u64, &inner(), sink)?;
                }
            }
        }
        Ok(())
    }

    fn avro(&mut self, bytes: &[u8], size: u64, place: &Place, sink: &mut impl Sink) -> Result<(), Refusal> {
        let (options, Provenance { key, header, letter, .. }) = (self.options, place.provenance);
        let key = key.and_then(|key| self.avro.key(key));
        let place = &place.with_address(key.as_deref(), None);
        if bytes.is_empty() {
            return self.text(bytes, size, place, sink);
        }
        if let Some((text, shape)) = letter.and_then(|_| avro::open_letter(bytes, options.cdc)) {
            sink.typed(&shape)?;
            return self.text(text, text.len() as u64, &Place { shape: Some(&shape), ..*place }, sink);
        }
        let records = match self.avro.read(bytes, header) {
            Ok(records) => records,
            Err(why) => {
                sink.reject(Rejected::new(&[header.unwrap_or_default(), bytes].concat(), why, Layout::Unknown), place);
                return Ok(());
            }
        };
        let shape = &records.schema.shape;
        self.introduce(shape, sink)?;
        self.unpacked_bytes += records.data.len();
        let is_plain = options.takes_typed_rows() && !shape.converts && place.folders().is_empty();
        for datum in records.iter() {
            if !is_plain || datum.bytes.len() > MAX_RECORD_BYTES || !sink.datum(datum) {
                let Some(text) = datum.to_row() else {
                    sink.empty(place);
                    continue;
                };
                self.text(&text, text.len() as u64, &Place { shape: Some(shape), ..*place }, sink)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn text<S: Sink>(&mut self, text: &[u8], size: u64, place: &Place, sink: &mut S) -> Result<(), Refusal> {
        let (options, provenance) = (self.options, &place.provenance);
        let envelope = options.envelope.filter(|_| place.wrapping == Wrapping::AsSent);
        let is_nested = provenance.is_from_text && options.format == Format::Json && {
            let start = place.batch.messages[place.index].start as usize;
            starts_in_dropped(&place.batch.data, start, options, &mut self.dropped)
        };
        let is_shaped = !S::TAKES_SHAPED
            || (!options.hides_fields()
                && options.rules.is_empty()
                && !Lost::is_noted_in(text)
                && place.shape.is_none_or(|shape| !shape.converts));
        // A dead letter that lacks its bytes is neither empty nor a tombstone.
        let lacks_key = options.format != Format::Raw && provenance.key.is_none();
        let withheld = provenance.letter.filter(|_| text.is_empty() && (size > 0 || lacks_key));
        if size <= MAX_RECORD_BYTES as u64
            && envelope.is_none()
            && is_shaped
            && place.folders().is_empty()
            && !is_nested
            && withheld.is_none()
        {
            match sink.record(text, place) {
                Err(Refusal::Bad(_)) => {}
                taken => return taken,
            }
        }
        let whole = |why: String| Rejected { bytes: text, size, why, layout: Layout::Unknown };
        let rejected = match withheld {
            Some(letter) => whole(if size > 0 { &letter.error } else { WITHHELD }.to_owned()),
            None if is_nested => Rejected::nested(text),
            None if size > MAX_RECORD_BYTES as u64 => {
                whole(format!("it is {size} bytes, and a record may be at most 16 MiB; split it at its producer"))
            }
            None if options.format == Format::Raw => return reject_if_bad(sink.record(text, place), text, place, sink),
            None if is_compressed(text) => whole(
                "it is compressed, and is damaged or unpacks to more than 16 MiB; split it at its producer".to_owned(),
            ),
            None if is_empty(text, options) => {
                sink.empty(place);
                return Ok(());
            }
            None => match check_size(text, self.taken, envelope, provenance) {
                Ok(()) if envelope.is_some() => return self.peel(text, &options.outer_envelopes, *place, sink),
                Ok(()) => return self.split(text, envelope, *place, sink),
                Err(why) => whole(why),
            },
        };
        sink.reject(rejected, place);
        Ok(())
    }

    /// Opens the envelopes around the innermost. A dead letter may have lost some already.
    fn peel(&mut self, text: &[u8], outer: &[Envelope], place: Place, sink: &mut impl Sink) -> Result<(), Refusal> {
        let Some((envelope, inner)) = outer.split_first() else {
            return self.split(text, self.options.envelope, place, sink);
        };
        for record in records(text).map(|span| &text[span]) {
            match envelope.open(record) {
                Ok(contents) => {
                    let place =
                        place.with_address(contents.key.as_deref().map(str::as_bytes), contents.topic.as_deref());
                    contents.texts.iter().try_for_each(|text| self.peel(text.as_bytes(), inner, place, sink))?
                }
                Err(_) if place.provenance.letter.is_some() => self.peel(record, inner, place, sink)?,
                Err(why) => sink.reject(Rejected::new(record, why, Layout::Unknown), &place),
            }
        }
        Ok(())
    }

    /// Takes each of the records in a text, or in the envelopes that it holds.
    fn split(
        &mut self,
        text: &[u8],
        envelope: Option<Envelope>,
        mut place: Place,
        sink: &mut impl Sink,
    ) -> Result<(), Refusal> {
        let (options, mut counted, mut dropped) = (self.options, 0, DroppedValues::default());
        let is_inner = place.wrapping == Wrapping::Unwrapped && place.provenance.wrapping() == Wrapping::AsSent;
        for span in records(text) {
            self.taken += 1;
            place.lines += if is_inner { 0 } else { memchr_iter(b'\n', &text[counted..span.start]).count() };
            counted = span.start;
            let record = &text[span.clone()];
            match envelope.map(|envelope| envelope.open(record)) {
                _ if starts_in_dropped(text, span.start, options, &mut dropped) => {
                    sink.reject(Rejected::nested(record), &place)
                }
                None => take(record, &place, options, sink)?,
                // Its bytes are kept as they are, and need not be text.
                Some(_) if envelope == Some(Envelope::Sns) && notified(record).is_none() => {
                    take(record, &place, options, sink)?
                }
                Some(Ok(_)) if envelope == Some(Envelope::Connect) => match self.blocks.unwrap(record) {
                    Ok((b"null", _)) => sink.empty(&place),
                    Ok((payload, shape)) if payload.len() < record.trim_ascii().len() => {
                        shape.iter().try_for_each(|shape| self.introduce(shape, sink))?;
                        // Its letter gets the block back.
                        let wrapping = if shape.is_some() { Wrapping::AsSent } else { Wrapping::Unwrapped };
                        take(payload, &Place { shape: shape.as_ref(), wrapping, ..place }, options, sink)?
                    }
                    unwrapped => {
                        let why = "it is not Kafka Connect's {\"schema\",\"payload\"}; redrive it with --envelope none";
                        let why = unwrapped.err().unwrap_or_else(|| why.to_owned());
                        sink.reject(Rejected::new(record, why, Layout::Unknown), &place)
                    }
                },
                Some(Err(why)) => sink.reject(Rejected::new(record, why, Layout::Unknown), &place),
                Some(Ok(contents)) => {
                    let inner =
                        place.with_address(contents.key.as_deref().map(str::as_bytes), contents.topic.as_deref());
                    let inner = Place { wrapping: Wrapping::Unwrapped, hides_key: contents.hides_key, ..inner };
                    for text in contents.texts.iter().map(|text| text.as_bytes()) {
                        if is_empty(text, options) { sink.empty(&inner) } else { self.split(text, None, inner, sink)? }
                    }
                }
            }
        }
        Ok(())
    }
}

fn starts_in_dropped(text: &[u8], start: usize, options: &Options, dropped: &mut DroppedValues) -> bool {
    options.drops() && may_be_nested(text, start) && dropped.contain(text, start, || options.dropped_from_any_table())
}

/// Each record may become a dead letter, with its own copy of its message's key, topic and attributes.
fn check_size(text: &[u8], taken: usize, envelope: Option<Envelope>, provenance: &Provenance) -> Result<(), String> {
    let length = |part: Option<&str>| part.map_or(0, str::len);
    let repeated =
        provenance.key.map_or(0, <[u8]>::len) + length(provenance.topic) + length(provenance.attributes().as_deref());
    // Most messages are too short for the count to matter.
    if check_count(taken + text.len(), repeated + if envelope == Some(Envelope::Keyed) { text.len() } else { 0 })
        .is_ok()
    {
        return Ok(());
    }
    let (mut count, mut longest) = (taken, 0);
    for span in records(text) {
        match envelope.and_then(|envelope| envelope.open(&text[span]).ok()) {
            Some(contents) => {
                count += contents.texts.iter().map(|text| records(text.as_bytes()).count()).sum::<usize>();
                longest = longest.max(length(contents.key.as_deref()) + length(contents.topic.as_deref()));
            }
            None => count += 1,
        }
        check_count(count, repeated + longest)?;
    }
    Ok(())
}

/// Confluent's serializer puts a zero and a schema's id in front of JSON. The schema is not needed.
#[inline]
pub fn unframed(text: &[u8], format: Format) -> &[u8] {
    match text {
        [0, _, _, _, _, b'{' | b'[', ..] if format == Format::Json => &text[5..],
        _ => text,
    }
}

fn take<S: Sink>(record: &[u8], place: &Place, options: &Options, sink: &mut S) -> Result<(), Refusal> {
    // A record's own field comes later, and so holds.
    let fields = record.strip_prefix(b"{").filter(|_| !place.folders().is_empty() && options.cdc == Cdc::Off);
    let with_folders = fields.map(|fields| {
        let is_empty = fields.trim_ascii_start().starts_with(b"}");
        [b"{", &place.folders()[..place.folders().len() - usize::from(is_empty)], fields].concat()
    });
    let record = with_folders.as_deref().unwrap_or(record);
    if !S::TAKES_SHAPED {
        return reject_if_bad(sink.record(record, place), record, place, sink);
    }
    let readied =
        place.shape.filter(|_| !options.hash.is_empty()).map(|shape| options.hash.readied(record, &[(record, shape)]));
    let converted = place
        .shape
        .and_then(|shape| shape.convert(readied.as_deref().unwrap_or(record), sink.columns(), &options.hash));
    let plain = converted.as_deref().or(readied.as_deref()).unwrap_or(record);
    let land = |text: &[u8], sink: &mut S| {
        let kept = options.drop.try_apply(text).map_err(Refusal::Bad)?;
        sink.record(&options.hash.apply(&kept).map_err(Refusal::Bad)?, place)
    };
    let taken = if options.rules.is_empty() && !Lost::is_noted_in(plain) {
        land(plain, sink)
    } else {
        options.shape(plain, place).map_err(Refusal::Bad).and_then(|shaped| match shaped {
            Some(shaped) => land(&shaped, sink),
            None => {
                sink.filtered();
                Ok(())
            }
        })
    };
    reject_if_bad(taken, record, place, sink)
}

fn reject_if_bad(
    taken: Result<(), Refusal>,
    record: &[u8],
    place: &Place,
    sink: &mut impl Sink,
) -> Result<(), Refusal> {
    let Err(Refusal::Bad(why)) = taken else { return taken };
    sink.reject(Rejected::new(record, why, Layout::Record), place);
    Ok(())
}

fn is_empty(text: &[u8], options: &Options) -> bool {
    text.trim_ascii().is_empty() || (options.cdc == Cdc::Debezium && text.trim_ascii() == b"null")
}

fn records(text: &[u8]) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut from = 0;
    std::iter::from_fn(move || match frame::next_exactly(text, from, Tail::Closed) {
        Frame::Record(span) => {
            from = span.end;
            Some(span)
        }
        Frame::Unfinished(_) | Frame::Nothing => None,
    })
}
