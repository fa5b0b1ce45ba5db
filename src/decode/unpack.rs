//! Finds the records in a message: inside its envelope, one after another, less dropped fields.

use memchr::memchr_iter;

use super::envelope::check_count;
use super::inflate::is_compressed;
use super::rules::Lost;
use super::scrub::{DroppedValues, Layout, WITHHELD, may_be_nested};
use super::{Cdc, Envelope, Options, Refusal};
use crate::record::frame::{self, Frame, Tail};
use crate::record::{Batch, Format, MAX_RECORD_BYTES, Message, Wrapping};

/// Takes a message's records.
pub trait Sink {
    /// False if `--drop` and the rules wait for the record's table, which may have its own.
    const TAKES_SHAPED: bool = true;

    /// Takes `text` if it is exactly one good record, and otherwise changes nothing.
    fn record(&mut self, text: &[u8]) -> Result<(), Refusal>;

    fn reject(&mut self, rejected: Rejected);

    /// Comes before a rejection, and before any record that is not a whole message.
    fn address(&mut self, _addressed: Addressed) {}

    /// The message has no value.
    fn empty(&mut self) {}
}

/// Where the records that follow came from.
#[derive(Clone, Copy)]
pub struct Addressed<'a> {
    pub key: Option<&'a [u8]>,
    pub topic: Option<&'a str>,
    pub wrapping: Wrapping,
    /// How many lines into its message the record starts.
    pub lines: usize,
}

impl<'a> Addressed<'a> {
    pub fn of(batch: &'a Batch, message: &Message) -> Self {
        let origin = &batch.origin;
        Self { key: origin.key(message), topic: origin.topic(message), wrapping: origin.wrapping(message), lines: 0 }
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

/// What lasts from one of a batch's messages to the next.
#[derive(Default)]
pub struct Tally {
    /// How many records the earlier parts of an aggregate have given. Its parts share one limit.
    taken: usize,
    /// In the text that a file's messages were cut from.
    dropped: DroppedValues,
}

/// Fails only with a refusal that concerns the whole batch. Bad records go to the sink.
#[inline]
pub fn message<S: Sink>(
    (batch, message): (&Batch, &Message),
    options: &Options,
    Tally { taken, dropped }: &mut Tally,
    sink: &mut S,
) -> Result<(), Refusal> {
    if *taken > 0 && !batch.origin.continues(message) {
        *taken = 0;
    }
    let (text, size) = (unframed(batch.bytes(message), options.format), batch.origin.size(message));
    let fault = if options.format == Format::Avro { batch.origin.fault(message) } else { None };
    let envelope = options.envelope.filter(|_| batch.origin.wrapping(message) == Wrapping::AsSent);
    let is_nested = options.drops() && is_nested((batch, message), options, dropped);
    let is_shaped =
        !S::TAKES_SHAPED || (options.drop.is_empty() && options.rules.is_empty() && !Lost::is_noted_in(text));
    let is_withheld = text.is_empty() && is_withheld((batch, message), options);
    if size <= MAX_RECORD_BYTES as u64
        && envelope.is_none()
        && is_shaped
        && fault.is_none()
        && !is_nested
        && !is_withheld
    {
        match sink.record(text) {
            Err(Refusal::Bad(_)) => {}
            taken => return taken,
        }
    }
    let mut addressed = Addressed::of(batch, message);
    sink.address(addressed);
    let whole = |why: String| Rejected { bytes: text, size, why, layout: Layout::Unknown };
    if is_withheld {
        sink.reject(whole(batch.origin.fault(message).unwrap_or(WITHHELD).to_owned()));
        return Ok(());
    }
    if is_nested {
        sink.reject(Rejected::nested(text));
        return Ok(());
    }
    if let Some(why) = fault {
        sink.reject(whole(why.to_owned()));
        return Ok(());
    }
    if size > MAX_RECORD_BYTES as u64 {
        sink.reject(whole(format!("it is {size} bytes, and a record may be at most 16 MiB; split it at its producer")));
        return Ok(());
    }
    if options.format == Format::Raw {
        return offer(text, sink);
    }
    if is_compressed(text) {
        let why =
            "it is compressed, and is damaged or unpacks to more than 16 MiB; split it at its producer".to_owned();
        sink.reject(whole(why));
        return Ok(());
    }
    if is_empty(text, options) {
        sink.empty();
        return Ok(());
    }

    if let Err(why) = check_size(text, *taken, envelope, addressed, batch.origin.attributes(message)) {
        sink.reject(whole(why));
        return Ok(());
    }
    let (mut counted, mut dropped) = (0, DroppedValues::default());
    for span in records(text) {
        *taken += 1;
        addressed.lines += memchr_iter(b'\n', &text[counted..span.start]).count();
        counted = span.start;
        sink.address(addressed);
        let record = &text[span.clone()];
        if starts_in_dropped(text, span.start, options, &mut dropped) {
            sink.reject(Rejected::nested(record));
            continue;
        }
        match envelope.map(|envelope| envelope.open(record)) {
            None => take(record, (batch, message), options, sink)?,
            Some(Ok(contents)) => {
                let key = contents.key.as_deref().map(str::as_bytes).or(addressed.key);
                let topic = contents.topic.as_deref().or(addressed.topic);
                sink.address(Addressed { key, topic, wrapping: Wrapping::Unwrapped, ..addressed });
                for text in contents.texts.iter().map(|text| text.as_bytes()) {
                    if is_empty(text, options) {
                        sink.empty();
                        continue;
                    }
                    let mut dropped = DroppedValues::default();
                    for span in records(text) {
                        *taken += 1;
                        match starts_in_dropped(text, span.start, options, &mut dropped) {
                            true => sink.reject(Rejected::nested(&text[span])),
                            false => take(&text[span], (batch, message), options, sink)?,
                        }
                    }
                }
            }
            Some(Err(why)) => sink.reject(Rejected::new(record, why, Layout::Unknown)),
        }
    }
    Ok(())
}

/// Whether a message with no bytes is a dead letter that lacks them, and so neither empty nor a tombstone.
fn is_withheld((batch, message): (&Batch, &Message), options: &Options) -> bool {
    let lacks_key = options.format != Format::Raw && batch.origin.key(message).is_none();
    batch.is_redriven(message) && (batch.origin.size(message) > 0 || lacks_key)
}

fn starts_in_dropped(text: &[u8], start: usize, options: &Options, dropped: &mut DroppedValues) -> bool {
    options.drops() && may_be_nested(text, start) && dropped.contain(text, start, || options.dropped_from_any_table())
}

/// Only a file's or a pipe's messages are cut from one text. Any other's neighbours say nothing of it.
fn is_nested((batch, message): (&Batch, &Message), options: &Options, dropped: &mut DroppedValues) -> bool {
    options.format == Format::Json
        && !batch.is_redriven(message)
        && !batch.origin.source(message).contains("://")
        && starts_in_dropped(&batch.data, message.start as usize, options, dropped)
}

/// Each record may become a dead letter, with its own copy of its message's key, topic and attributes.
fn check_size(
    text: &[u8],
    taken: usize,
    envelope: Option<Envelope>,
    addressed: Addressed,
    attributes: Option<&str>,
) -> Result<(), String> {
    let length = |part: Option<&str>| part.map_or(0, str::len);
    let repeated = addressed.key.map_or(0, <[u8]>::len) + length(addressed.topic) + length(attributes);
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

fn take<S: Sink>(
    record: &[u8],
    (batch, message): (&Batch, &Message),
    options: &Options,
    sink: &mut S,
) -> Result<(), Refusal> {
    let mut land = |text: &[u8]| sink.record(&options.drop.try_apply(text).map_err(Refusal::Bad)?);
    let taken = if !S::TAKES_SHAPED {
        sink.record(record)
    } else if options.rules.is_empty() && !Lost::is_noted_in(record) {
        land(record)
    } else {
        let shaped = options.shape(record, batch, message).map_err(Refusal::Bad);
        shaped.and_then(|shaped| shaped.as_deref().map_or(Ok(()), land))
    };
    match taken {
        Err(Refusal::Bad(why)) => {
            sink.reject(Rejected::new(record, why, Layout::Record));
            Ok(())
        }
        taken => taken,
    }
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

fn offer(bytes: &[u8], sink: &mut impl Sink) -> Result<(), Refusal> {
    match sink.record(bytes) {
        Err(Refusal::Bad(why)) => {
            sink.reject(Rejected::new(bytes, why, Layout::Record));
            Ok(())
        }
        taken => taken,
    }
}
