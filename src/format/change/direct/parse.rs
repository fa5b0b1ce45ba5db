//! Makes events of a database's messages. No value is read yet.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use crate::format::change::logical::Logical;
use crate::format::change::{Body, ChangeEvent, Connector, Parsed, Route, Sent, Shape};
use crate::format::postgres::column_of;
use crate::model::{Batch, DatabaseOrigin, Engine, Logged, Operation, Order, Rank, Relation, Style, Wrapping};

type Described = (Arc<Route>, Arc<Shape>);

/// What has been made of each table's latest form.
#[derive(Default)]
pub struct Relations(Mutex<HashMap<String, Described>>);

fn is_of(shape: &Shape, relation: &Arc<Relation>) -> bool {
    shape.relation.as_ref().is_some_and(|own| Arc::ptr_eq(own, relation))
}

impl Relations {
    fn describe(&self, relation: &Arc<Relation>) -> Described {
        let (mut known, name) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), relation.full_name());
        if let Some(described) = known.get(&name).filter(|(_, shape)| is_of(shape, relation)) {
            return described.clone();
        }
        let mut shape = Shape::default();
        shape.columns = relation.fields.iter().map(column_of).collect();
        shape.logical = relation.fields.iter().map(|field| (field.name.clone(), Logical::Plain)).collect();
        shape.relation = Some(relation.clone());
        let described = (Arc::new(Route::of_relation(relation)), Arc::new(shape));
        known.insert(name, described.clone());
        described
    }

    /// The batch comes after `first` messages of its flush. If it is to stay `whole`, one event stands for all of it.
    pub fn parse(&self, batch: Batch, origin: &dyn DatabaseOrigin, first: usize, is_whole: bool) -> Parsed {
        let (batch, mut described, mut before) = (Arc::new(batch), Vec::<Described>::new(), first);
        let count = if is_whole { batch.messages.len().min(1) } else { batch.messages.len() };
        let mut events = Vec::with_capacity(count);
        for (index, message) in batch.messages[..count].iter().enumerate() {
            let (entry, provenance) = (origin.entry(message), batch.provenance(message));
            let known = described.iter().rposition(|(_, shape)| is_of(shape, &entry.relation));
            let (route, shape) = match known {
                Some(known) => described[known].clone(),
                None => described.push_mut(self.describe(&entry.relation)).clone(),
            };
            before = if provenance.continues { before } else { first + index };
            let (bytes, is_snapshot) =
                (batch.data.slice_ref(batch.bytes(message)), entry.operation == Operation::Copied);
            events.push(ChangeEvent {
                batch: batch.clone(),
                index: index as u32,
                messages_before: before as u32,
                is_redriven: false,
                is_implied: false,
                is_reread: false,
                route,
                rank: Rank { position: Some(entry.position), is_snapshot, arrival: 0, ..Rank::UNKNOWN },
                order: Order::Exact,
                logged: Logged { time: Some(entry.time), server: None },
                connector: Connector::Other,
                previous_commit: None,
                starts_snapshot: false,
                ends_snapshot: false,
                emitted: 0,
                is_keyless: false,
                body: if is_whole { Body::Batch } else { Body::Direct(entry.operation) },
                style: Some(if entry.relation.engine == Engine::Mongo { Style::Documents } else { Style::Enveloped }),
                shape: Some(shape),
                key_fields: None,
                sent: Sent { size: bytes.len() as u64, bytes, key: None, wrapping: Wrapping::Unwrapped, lines: 0 },
            });
        }
        Parsed { batch, events, copied_bytes: 0, heartbeat: None }
    }
}
