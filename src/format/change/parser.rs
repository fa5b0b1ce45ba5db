//! Turns a batch's records into events.

use std::sync::Arc;

use bytes::Bytes;

use super::connect::Shapes;
use super::debezium::{self, Event};
use super::{Body, ChangeEvent, Route, Sent, Verb};
use crate::format::rows::Refusal;
use crate::format::unpack::{Place, Rejected, Sink, Unpacker, unframed};
use crate::format::{Cdc, Options, Retry};
use crate::json;
use crate::model::{Batch, Format, MAX_RECORD_BYTES, Order, Provenance, RECORD_OVERHEAD, Rank, Style, Timestamp};

pub struct Parser {
    options: Arc<Options>,
    shapes: Shapes,
}

pub struct Parsed {
    pub batch: Arc<Batch>,
    pub events: Vec<ChangeEvent>,
    /// What they hold of text that is not in the batch.
    pub copied_bytes: usize,
    /// The time of the last heartbeat.
    pub heartbeat: Option<Timestamp>,
}

impl Parser {
    pub fn new(options: Arc<Options>) -> Self {
        Self { options, shapes: Shapes::default() }
    }

    /// The batch comes after `before` messages of its flush.
    pub fn parse(&self, batch: Batch, first: usize) -> Result<Parsed, Retry> {
        let batch = Arc::new(batch);
        let events = Vec::with_capacity(batch.messages.len());
        let parsed = Parsed { batch: batch.clone(), events, copied_bytes: 0, heartbeat: None };
        let mut sink = Parsing { parser: self, parsed, before: first, route: Arc::default(), is_by_topic: true };
        let mut unpacker = Unpacker::new(&self.options);
        for index in 0..batch.messages.len() {
            let place = Place::of(&batch, index);
            if !place.provenance.continues {
                let added = sink.parsed.copied_bytes + sink.parsed.events.len().saturating_sub(index) * RECORD_OVERHEAD;
                if added > batch.data.len() + MAX_RECORD_BYTES / 2 {
                    return Err(Retry::TooLarge(index));
                }
                sink.before = first + index;
            }
            // This sink refuses nothing but bad records, and those come back to it.
            let _ = unpacker.message(&place, &mut sink);
        }
        Ok(sink.parsed)
    }
}

struct Parsing<'a> {
    parser: &'a Parser,
    parsed: Parsed,
    before: usize,
    /// The last event's, which is nearly always the next one's too.
    route: Arc<Route>,
    is_by_topic: bool,
}

impl Parsing<'_> {
    fn keep(&mut self, text: &[u8]) -> Bytes {
        let data = &self.parsed.batch.data;
        if data.as_ptr_range().contains(&text.as_ptr()) {
            return data.slice_ref(text);
        }
        self.parsed.copied_bytes += text.len();
        Bytes::copy_from_slice(text)
    }

    fn push(&mut self, bytes: &Bytes, size: u64, event: Event, place: &Place) {
        let Provenance { order, topic, key, letter, .. } = place.provenance;
        let is_same = event.names.as_ref().map_or(self.is_by_topic, |names| names.are_of(&self.route));
        if !is_same || topic != self.route.topic.as_deref() {
            self.is_by_topic = event.names.is_none();
            self.route = Arc::new(event.names.map_or_else(|| Route::of_topic(topic), |names| names.route(topic)));
        }
        let arrival = match order {
            Order::Kept => 0,
            Order::Lost(Timestamp(arrival)) | Order::Recorded(arrival) => arrival,
        };
        let key = key.map(|key| self.keep(key));
        let key_fields = key.as_ref().and_then(|key| match self.parser.shapes.unwrap(unframed(key, Format::Json)) {
            Ok((payload, shape)) if payload.starts_with(b"{") => Some((key.slice_ref(payload), shape)),
            _ => None,
        });
        self.parsed.events.push(ChangeEvent {
            batch: self.parsed.batch.clone(),
            index: place.index as u32,
            messages_before: self.before as u32,
            is_redriven: letter.is_some(),
            is_implied: false,
            route: self.route.clone(),
            rank: Rank { arrival, ..event.rank },
            order,
            logged: event.logged,
            connector: event.connector,
            previous_commit: event.previous_commit,
            body: event.body,
            style: event.style,
            shape: place.shape.cloned().or(event.shape),
            key_fields,
            sent: Sent { bytes: bytes.clone(), size, key, wrapping: place.wrapping, lines: place.lines as u32 },
        });
    }
}

impl Sink for Parsing<'_> {
    const TAKES_SHAPED: bool = false;

    fn record(&mut self, text: &[u8], place: &Place) -> Result<(), Refusal> {
        let (bytes, Parser { options, shapes }) = (self.keep(text), self.parser);
        let event = match options.cdc {
            Cdc::Debezium => debezium::read(&bytes, place.provenance.topic, shapes).map_err(Refusal::Bad)?,
            Cdc::Off => {
                if options.format != Format::Raw {
                    json::members(text).map_err(Refusal::Bad)?;
                }
                Some(Event { style: Some(Style::Rows), ..Event::new(Body::Row(bytes.clone(), Verb::Update)) })
            }
        };
        match event {
            Some(event) => self.push(&bytes, text.len() as u64, event, place),
            None => self.parsed.heartbeat = debezium::heartbeat(&bytes, shapes).or(self.parsed.heartbeat),
        }
        Ok(())
    }

    fn empty(&mut self, place: &Place) {
        if place.provenance.key.is_some() && self.parser.options.is_keyed() {
            self.push(&Bytes::new(), 0, Event::new(Body::Tombstone), place);
        }
    }

    fn reject(&mut self, rejected: Rejected, place: &Place) {
        let bytes = self.keep(rejected.bytes);
        self.push(&bytes, rejected.size, Event::new(Body::Bad(rejected.why)), place);
    }
}
