//! Turns a batch's records into changes.

use std::sync::Arc;

use bytes::Bytes;

use super::connect::Shapes;
use super::debezium::{self, Event};
use super::{Body, Change, Route, Sent, Verb};
use crate::decode::json::{self, Refusal};
use crate::decode::unpack::{self, Addressed, Rejected, Sink, Tally};
use crate::decode::{Cdc, Options};
use crate::record::{Batch, Format, Order, Rank, Style, Timestamp, Wrapping};

pub struct Parser {
    options: Options,
    shapes: Shapes,
}

pub struct Parsed {
    pub batch: Arc<Batch>,
    pub changes: Vec<Change>,
    /// The time of the last heartbeat.
    pub heartbeat: Option<Timestamp>,
}

impl Parser {
    pub fn new(options: &Options) -> Self {
        Self { options: options.clone(), shapes: Shapes::default() }
    }

    pub fn parse(&self, batch: Batch) -> Parsed {
        let batch = Arc::new(batch);
        let changes = Vec::with_capacity(batch.messages.len());
        let parsed = Parsed { batch: batch.clone(), changes, heartbeat: None };
        let mut sink = Parsing {
            parser: self,
            parsed,
            index: 0,
            key: None,
            topic: None,
            wrapping: Wrapping::AsSent,
            lines: 0,
            route: Arc::default(),
        };
        let mut tally = Tally::default();
        for (index, message) in batch.messages.iter().enumerate() {
            sink.index = index;
            sink.address(Addressed::of(&batch, message));
            // This sink refuses nothing but bad records, and those come back to it.
            let _ = unpack::message((&batch, message), &self.options, &mut tally, &mut sink);
        }
        sink.parsed
    }
}

struct Parsing<'a> {
    parser: &'a Parser,
    parsed: Parsed,
    index: usize,
    key: Option<Bytes>,
    topic: Option<String>,
    wrapping: Wrapping,
    lines: usize,
    /// The last change's, which is nearly always the next one's too.
    route: Arc<Route>,
}

impl Parsing<'_> {
    fn keep(&self, text: &[u8]) -> Bytes {
        let data = &self.parsed.batch.data;
        if data.as_ptr_range().contains(&text.as_ptr()) { data.slice_ref(text) } else { Bytes::copy_from_slice(text) }
    }

    fn push(&mut self, bytes: Bytes, event: Event) {
        let batch = self.parsed.batch.clone();
        let order = batch.origin.order(&batch.messages[self.index]);
        let arrival = match order {
            Order::Kept => 0,
            Order::Lost(Timestamp(arrival)) | Order::Recorded(arrival) => arrival,
        };
        let route = event.route.unwrap_or_else(|| Route::of_topic(self.topic.as_deref()));
        if route != *self.route {
            self.route = Arc::new(route);
        }
        let key_fields =
            self.key.as_ref().and_then(|key| match self.parser.shapes.unwrap(unpack::unframed(key, Format::Json)) {
                Ok((payload, shape)) if payload.starts_with(b"{") => Some((key.slice_ref(payload), shape)),
                _ => None,
            });
        let (key, wrapping, lines) = (self.key.clone(), self.wrapping, self.lines);
        self.parsed.changes.push(Change {
            batch,
            index: self.index,
            route: self.route.clone(),
            rank: Rank { arrival, ..event.rank },
            order,
            logged: event.logged,
            connector: event.connector,
            previous_commit: event.previous_commit,
            body: event.body,
            style: event.style,
            shape: event.shape,
            key_fields,
            sent: Sent { size: bytes.len() as u64, bytes, key, wrapping, lines },
        });
    }
}

impl Sink for Parsing<'_> {
    const TAKES_SHAPED: bool = false;

    fn address(&mut self, addressed: Addressed) {
        self.key = addressed.key.map(|key| self.keep(key));
        if self.topic.as_deref() != addressed.topic {
            self.topic = addressed.topic.map(str::to_owned);
        }
        (self.wrapping, self.lines) = (addressed.wrapping, addressed.lines);
    }

    fn record(&mut self, text: &[u8]) -> Result<(), Refusal> {
        let (bytes, options) = (self.keep(text), &self.parser.options);
        let event = match options.cdc {
            Cdc::Debezium => {
                debezium::read(&bytes, self.topic.as_deref(), &self.parser.shapes).map_err(Refusal::Bad)?
            }
            Cdc::Off => {
                if options.format != Format::Raw {
                    json::members(text).map_err(Refusal::Bad)?;
                }
                Some(Event { style: Some(Style::Rows), ..Event::new(Body::Row(bytes.clone(), Verb::Update)) })
            }
        };
        match event {
            Some(event) => self.push(bytes, event),
            None => self.parsed.heartbeat = debezium::heartbeat(&bytes, &self.parser.shapes).or(self.parsed.heartbeat),
        }
        Ok(())
    }

    fn empty(&mut self) {
        if self.key.is_some() && self.parser.options.is_keyed() {
            self.push(Bytes::new(), Event::new(Body::Tombstone));
        }
    }

    fn reject(&mut self, rejected: Rejected) {
        self.push(self.keep(rejected.bytes), Event::new(Body::Bad(rejected.why)));
        if let Some(change) = self.parsed.changes.last_mut() {
            change.sent.size = rejected.size;
        }
    }
}
