//! Follows the log: gives each change its table's present columns, and moves the cursor between transactions.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use tokio::time::{Instant, timeout_at};

use super::Session;
use super::mirrored::Mirrored;
use super::server::Frame;
use crate::format::postgres::{Datum, Images, Message, SentColumn};
use crate::model::{Entry, Field, Operation, Relation, Timestamp};
use crate::source::database::{Entries, Outage, Place};

/// How long a change waits for others to share its batch.
const GATHERING: Duration = Duration::from_millis(20);
/// This much WAL with no change of ours in it is worth a commit at once.
const IDLE_BYTES: i64 = 64 << 20;
const MOST_MISMATCHES: u8 = 5;

struct Transaction {
    commit: i64,
    time: Timestamp,
    xid: u32,
    changes: i64,
}

/// A table as the stream has last described it.
struct Sent {
    columns: Vec<SentColumn>,
    numbers: Option<Vec<i16>>,
    /// The relation that `places` are for.
    relation: Option<Arc<Relation>>,
    /// Where each of its fields is among the columns. `None` if they are the same.
    places: Option<Vec<Option<usize>>>,
}

struct Streaming {
    sent: HashMap<u32, Sent>,
    transaction: Option<Transaction>,
    entries: Entries,
    send_at: Option<Instant>,
    look_at: Instant,
    /// When a position is sent though no change comes with it.
    idle_at: Instant,
    /// Where the log ended at some time.
    end: (i64, Timestamp),
}

/// A row with the fields of now. One that is newer than the row has its default.
fn project(images: &[u8], fields: &[Field], places: &[Option<usize>], out: &mut Vec<u8>) {
    let Images { old, new } = Images::parse(images).unwrap_or_default();
    for (is_new, row) in [(false, old), (true, new)] {
        let Some(row) = row.map(Vec::from_iter) else { continue };
        let projected = fields.iter().zip(places).map(|(field, place)| match (place, &field.default) {
            (Some(place), _) => row.get(*place).copied().unwrap_or(Datum::Null),
            (None, default) => default.as_ref().map_or(Datum::Null, |text| Datum::Text(text.as_bytes())),
        });
        Images::write(is_new, projected, out);
    }
}

impl Session<'_> {
    /// True once it has drained, and false if a table must be copied first.
    pub(super) async fn stream(&mut self) -> Result<bool> {
        let (names, from) = ((&*self.state.slot, &*self.state.publication), self.outbox.cursor.place.position);
        let (mut stream, hold) = self.connection.stream(names, from, self.outbox.stored.clone()).await?;
        self.outbox.hold(hold);
        // The server would start from the slot's position without a word, if that were the later.
        let slot = self.watch_slot().await?;
        if let Some(gap) = self.state.gap(slot.as_ref(), from) {
            return Err(Outage::error(gap));
        }
        let (settings, now) = (&self.source.settings, Instant::now());
        let mut streaming = Streaming {
            sent: HashMap::default(),
            transaction: None,
            entries: Entries::default(),
            send_at: None,
            look_at: now + settings.look_period(),
            idle_at: now + settings.idle_period(),
            end: (self.connection.flushed().await?, settings.world.now()),
        };
        let end = self.source.end.get().copied().unwrap_or(i64::MAX);
        loop {
            let is_between = match stream.ready()? {
                Some(Frame::Message(bytes)) => {
                    let message = Message::parse(&bytes).context("PostgreSQL sent a message that is not pgoutput's")?;
                    if !self.take(message, &mut streaming).await? {
                        self.send(&mut streaming).await;
                        return Ok(false);
                    }
                    streaming.transaction.is_none()
                }
                Some(Frame::Keepalive(position)) if streaming.transaction.is_none() => {
                    self.reach(position);
                    true
                }
                Some(Frame::Keepalive(_)) => false,
                None if streaming.transaction.is_some() => stream.wait().await.map(|()| false)?,
                None => {
                    let due = streaming.send_at.unwrap_or(streaming.look_at);
                    timeout_at(due, stream.wait()).await.unwrap_or(Ok(())).map(|()| true)?
                }
            };
            if is_between {
                let has_drained = self.outbox.cursor.place.position >= end && self.outbox.cursor.place.changes == 0;
                self.between_transactions(&mut streaming, has_drained).await?;
                if has_drained || self.has_copies() {
                    return Ok(has_drained && !self.has_copies());
                }
            }
        }
    }

    fn reach(&mut self, position: i64) {
        if position > self.outbox.cursor.place.position {
            self.outbox.cursor.place = Place { position, ..Place::default() };
        }
    }

    async fn watch_slot(&mut self) -> Result<Option<super::server::Slot>> {
        let slot = self.connection.slot(&self.state.slot).await?;
        let (retained, safe) = slot.as_ref().map_or((None, None), |slot| (slot.retained_bytes, slot.safe_bytes));
        self.outbox.cursor.retained = retained.unwrap_or(0).max(0);
        self.source.settings.meter.update(|health| (health.retained_wal, health.safe_wal) = (retained, safe));
        Ok(slot)
    }

    async fn send(&mut self, streaming: &mut Streaming) {
        if !streaming.entries.is_empty() {
            self.send_position(streaming).await;
        }
    }

    async fn send_position(&mut self, streaming: &mut Streaming) {
        streaming.entries.is_in_transaction = streaming.transaction.as_ref().is_some_and(|it| it.changes > 0);
        self.outbox.send(std::mem::take(&mut streaming.entries)).await;
        (streaming.send_at, streaming.idle_at) = (None, Instant::now() + self.source.settings.idle_period());
    }

    async fn between_transactions(&mut self, streaming: &mut Streaming, has_drained: bool) -> Result<()> {
        let (now, settings, position) = (Instant::now(), &self.source.settings, self.outbox.cursor.place.position);
        if position >= streaming.end.0 {
            self.outbox.cursor.time = self.outbox.cursor.time.max(streaming.end.1);
            self.outbox.catch_up();
        } else {
            self.outbox.fall_behind();
        }
        let (unsent, must_look) =
            (position - self.outbox.sent().place.position, now >= streaming.look_at && !has_drained);
        let is_due = match streaming.entries.is_empty() {
            true => unsent > 0 && (has_drained || now >= streaming.idle_at || unsent > IDLE_BYTES),
            false => {
                let send_at = *streaming.send_at.get_or_insert(now + GATHERING);
                has_drained || must_look || now >= send_at || streaming.entries.is_half_full()
            }
        };
        if is_due || (self.outbox.is_in_transaction() && self.outbox.cursor.place.changes == 0) {
            self.send_position(streaming).await;
        }
        if must_look {
            let started = Instant::now();
            streaming.end = (self.connection.flushed().await?, settings.world.now());
            self.watch_slot().await?;
            self.look().await?;
            streaming.look_at = Instant::now() + settings.look_period().max(started.elapsed() * 10);
        }
        Ok(())
    }

    /// False if a table must be copied before this message is taken.
    async fn take(&mut self, message: Message<'_>, streaming: &mut Streaming) -> Result<bool> {
        match message {
            Message::Begin { commit, time, xid } => {
                streaming.transaction = Some(Transaction { commit, time, xid, changes: 0 })
            }
            Message::Commit { end } => {
                let time = streaming.transaction.take().map(|transaction| transaction.time);
                self.outbox.cursor.time = self.outbox.cursor.time.max(time.unwrap_or_default());
                self.reach(end);
            }
            Message::Relation { id, columns } => {
                streaming.sent.insert(id, Sent { columns, numbers: None, relation: None, places: None });
                // The server may send a transaction just before others can see it.
                let (xid, mut wait) = (streaming.transaction.as_ref().map(|it| it.xid), Duration::ZERO);
                while xid.is_some_and(|xid| !self.catalog.shows(xid)) {
                    self.send(streaming).await;
                    tokio::time::sleep(wait).await;
                    self.look().await?;
                    wait = (wait * 2).clamp(Duration::from_millis(5), Duration::from_secs(1));
                }
                return Ok(!self.has_copies());
            }
            Message::Change { id, operation, images } => return self.change(id, operation, images, streaming).await,
            Message::Truncate { ids } => {
                for id in ids {
                    self.change(id, Operation::Truncate, &[], streaming).await?;
                }
            }
            Message::Other => {}
        }
        Ok(true)
    }

    async fn change(
        &mut self,
        id: u32,
        operation: Operation,
        images: &[u8],
        streaming: &mut Streaming,
    ) -> Result<bool> {
        if streaming.entries.is_full() {
            self.send_position(streaming).await;
        }
        let transaction = streaming.transaction.as_mut().context("PostgreSQL sent a change outside a transaction")?;
        transaction.changes += 1;
        let place = Place { position: transaction.commit, changes: transaction.changes, ..Place::default() };
        let index = self.state.tables.binary_search_by_key(&id, |it| it.table.id).ok();
        let is_wanted =
            |index: &usize| place.position >= self.state.tables[*index].since && place > self.outbox.cursor.place;
        let (Some(index), Some(relation)) = (index.filter(is_wanted), self.relations.get(&id)) else { return Ok(true) };
        let mut places = None;
        if operation != Operation::Truncate {
            let sent = streaming.sent.get_mut(&id).context("PostgreSQL sent a change before its table's columns")?;
            if !sent.relation.as_ref().is_some_and(|known| Arc::ptr_eq(known, relation)) {
                if !sent.follow(&self.state.tables[index], relation, place.position) {
                    self.send(streaming).await;
                    return self.copy_for_mismatch(index).await.map(|()| false);
                }
                self.mismatches.remove(&id);
            }
            places = sent.places.as_deref();
        }
        let entry = Entry { relation: relation.clone(), operation, position: place.position, time: transaction.time };
        streaming.entries.push(entry, Some(place.clone()), |out| match places {
            Some(places) => project(images, &relation.fields, places, out),
            None => out.extend_from_slice(images),
        });
        self.outbox.cursor.place = place;
        Ok(true)
    }

    async fn copy_for_mismatch(&mut self, index: usize) -> Result<()> {
        let mirrored = &mut self.state.tables[index];
        let (name, count) = (mirrored.table.short_name(), self.mismatches.entry(mirrored.table.id).or_default());
        *count += 1;
        ensure!(
            *count <= MOST_MISMATCHES,
            "the changes of {name} keep having other columns than its catalog; leave it out with --exclude"
        );
        tracing::warn!(
            "{name} is copied again, since its columns have changed in ways that its changes cannot be matched to"
        );
        mirrored.copy_again();
        self.announce().await
    }
}

impl Sent {
    /// False if its columns cannot be matched to the table's.
    fn follow(&mut self, mirrored: &Mirrored, relation: &Arc<Relation>, commit: i64) -> bool {
        self.numbers = self.numbers.take().or_else(|| mirrored.numbers(&self.columns, commit));
        let Some(numbers) = &self.numbers else { return false };
        let is_same = numbers.iter().eq(relation.fields.iter().map(|field| &field.number));
        let place = |field: &Field| numbers.binary_search(&field.number).ok();
        (self.places, self.relation) =
            ((!is_same).then(|| relation.fields.iter().map(place).collect()), Some(relation.clone()));
        true
    }
}
