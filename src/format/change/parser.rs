//! Turns a batch's records into events.

use std::sync::Arc;

use bytes::Bytes;

use super::aws::{Translated, without_op};
use super::connect::{Shape, Shapes};
use super::debezium::{self, Message};
use super::direct::Relations;
use super::{Body, ChangeEvent, Connector, Route, Sent, Verb};
use crate::format::rows::Refusal;
use crate::format::rules::Subject;
use crate::format::unpack::{Place, Rejected, Sink, Unpacker, unframed};
use crate::format::{Cdc, Expression, Options, Retry};
use crate::json;
use crate::model::{
    Batch, Format, Logged, MAX_RECORD_BYTES, Order, Provenance, RECORD_OVERHEAD, Rank, Style, Timestamp, Wrapping,
};

pub struct Parser {
    options: Arc<Options>,
    shapes: Shapes,
    relations: Relations,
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
        Self { options, shapes: Shapes::new(Cdc::Debezium), relations: Relations::default() }
    }

    /// As [`Self::parse`], with one event for all of a first copy's batch.
    pub fn parse_whole(&self, batch: Batch, first: usize) -> Result<Parsed, Retry> {
        match batch.origin.clone().database() {
            Some(origin) => Ok(self.relations.parse(batch, origin, first, origin.first_copy().is_some())),
            None => self.parse(batch, first),
        }
    }

    /// The rows that a database has been asked for, as events.
    pub fn parse_reread(batches: Vec<Batch>) -> Vec<ChangeEvent> {
        let (parser, mut events) = (Self::new(Arc::default()), Vec::new());
        events.extend(batches.into_iter().flat_map(|batch| parser.parse(batch, 0)).flat_map(|parsed| parsed.events));
        events.iter_mut().for_each(|event| event.is_reread = true);
        events
    }

    /// The batch comes after `before` messages of its flush.
    pub fn parse(&self, batch: Batch, first: usize) -> Result<Parsed, Retry> {
        if let Some(origin) = batch.origin.clone().database() {
            return Ok(self.relations.parse(batch, origin, first, false));
        }
        let batch = Arc::new(batch);
        let events = Vec::with_capacity(batch.messages.len());
        let parsed = Parsed { batch: batch.clone(), events, copied_bytes: 0, heartbeat: None };
        let (by_topic, debezium, by_value, row_shape) = Default::default();
        let mut sink = Parsing { parser: self, parsed, before: first, by_topic, debezium, by_value, row_shape };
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
    /// For the last topic's events that name no table.
    by_topic: Arc<Route>,
    debezium: debezium::Reader,
    by_value: foldhash::HashMap<Vec<u8>, Arc<Route>>,
    /// For a batch of one of DMS's Parquet files.
    row_shape: Option<Arc<Shape>>,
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

    /// A record's table, by `--route`.
    fn route(&mut self, expression: &Expression, text: &[u8], place: &Place) -> Result<Arc<Route>, String> {
        let value = Subject::new(text, place)
            .value(expression)?
            .filter(|json| !matches!(json[..], [b'{' | b'[', ..] | [b'"', b'"']));
        let value = value.ok_or("--route gives no name for its table; redrive with one such as \"type || 'other'\"")?;
        let route = || {
            let table = json::string(&value).unwrap_or_else(|| String::from_utf8_lossy(&value)).into_owned();
            Arc::new(Route { table: Some(table), topic: place.provenance.topic.map(str::to_owned), ..Route::default() })
        };
        let known = self.by_value.get(&value).filter(|known| known.topic.as_deref() == place.provenance.topic).cloned();
        Ok(known.unwrap_or_else(|| self.by_value.entry(value.clone()).insert_entry(route()).get().clone()))
    }

    /// Adds an event that is a tombstone until more is known of it.
    #[inline]
    fn push(&mut self, text: &[u8], size: u64, place: &Place) -> &mut ChangeEvent {
        let Provenance { order, topic, key, letter, .. } = place.provenance;
        if topic != self.by_topic.topic.as_deref() {
            self.by_topic = Arc::new(Route::of_topic(topic));
        }
        let arrival = match order {
            Order::Kept | Order::Exact => 0,
            Order::Lost(Timestamp(arrival)) | Order::Recorded(arrival) => arrival,
        };
        let (bytes, key) = (self.keep(text), key.map(|key| self.keep(key)));
        let key_fields = key.as_ref().and_then(|key| match self.parser.shapes.unwrap(unframed(key, Format::Json)) {
            Ok((payload, shape)) if payload.starts_with(b"{") => Some((key.slice_ref(payload), shape)),
            _ => None,
        });
        self.parsed.events.push_mut(ChangeEvent {
            batch: self.parsed.batch.clone(),
            index: place.index as u32,
            messages_before: self.before as u32,
            is_redriven: letter.is_some(),
            is_implied: false,
            is_reread: false,
            route: self.by_topic.clone(),
            rank: Rank { arrival, ..Rank::UNKNOWN },
            order,
            logged: Logged::default(),
            connector: Connector::Unknown,
            previous_commit: None,
            starts_snapshot: false,
            ends_snapshot: false,
            emitted: 0,
            is_keyless: topic.is_some() && !place.hides_key && key.as_deref().is_none_or(|key| key == b"null"),
            body: Body::Tombstone,
            style: None,
            shape: place.shape.cloned(),
            key_fields,
            sent: Sent { bytes, size, key, wrapping: place.wrapping, lines: place.lines as u32 },
        })
    }
}

impl Sink for Parsing<'_> {
    const TAKES_SHAPED: bool = false;

    fn record(&mut self, text: &[u8], place: &Place) -> Result<(), Refusal> {
        let Parser { options, shapes, .. } = self.parser;
        if options.cdc == Cdc::Off {
            if options.format != Format::Raw {
                json::object(text, |cursor, _| cursor.skip()).map_err(Refusal::Bad)?;
            }
            let route =
                options.route.as_ref().map(|route| self.route(route, text, place)).transpose().map_err(Refusal::Bad)?;
            let event = self.push(text, text.len() as u64, place);
            route.into_iter().for_each(|route| event.route = route);
            (event.body, event.style) = (Body::Row(event.sent.bytes.clone(), Verb::Update), Some(Style::Rows));
            return Ok(());
        }
        let translated = options
            .dialect
            .map(|dialect| dialect.translate(text, place.provenance.source))
            .transpose()
            .map_err(Refusal::Bad)?;
        match translated.unwrap_or(Translated::AsItIs) {
            Translated::Nothing => return Ok(()),
            Translated::AsItIs => self.push(text, text.len() as u64, place),
            Translated::Event(event, key) => {
                // A stream's own key is no JSON, and says nothing of the table's.
                let provenance = Provenance { key: key.as_deref(), topic: None, ..place.provenance };
                self.push(
                    &event,
                    event.len() as u64,
                    &Place { provenance, wrapping: Wrapping::Unwrapped, shape: None, ..*place },
                )
            }
        };
        let Some(event) = self.parsed.events.last_mut() else { return Ok(()) };
        let message = self.debezium.read(event, place.provenance.topic, shapes);
        if let Some(shape) =
            place.shape.filter(|_| options.dialect.is_some() && place.layout.is_some_and(|it| it.rows.is_some()))
        {
            event.shape = Some(self.row_shape.get_or_insert_with(|| Arc::new(without_op(shape))).clone());
        }
        let heartbeat = match message {
            Ok(Message::Change(route)) => {
                route.into_iter().for_each(|route| event.route = route);
                return Ok(());
            }
            Ok(Message::Other(heartbeat)) => Ok(heartbeat),
            Err(why) => Err(Refusal::Bad(why)),
        };
        self.parsed.events.pop();
        self.parsed.heartbeat = heartbeat?.or(self.parsed.heartbeat);
        Ok(())
    }

    fn empty(&mut self, place: &Place) {
        if place.provenance.key.is_some() && self.parser.options.is_keyed() {
            self.push(&[], 0, place);
        }
    }

    fn reject(&mut self, rejected: Rejected, place: &Place) {
        self.push(rejected.bytes, rejected.size, place).body = Body::Bad(rejected.why);
    }
}
