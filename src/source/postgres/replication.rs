//! A slot's stream. A task of its own has the socket, so that the server hears from us while the pipeline is busy.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::failure::lost;
use super::server::{Frame, Stream};
use super::wire::{Wire, failure, frame_length};
use crate::format::postgres::EPOCH_MICROS;
use crate::model::Engine;
use crate::source::database::Hold;

const BETWEEN_STATUSES: Duration = Duration::from_millis(500);
const FAREWELL: Duration = Duration::from_secs(5);
/// The server writes each message by itself. Waiting this long after a short read spares both sides a wake-up for each.
const GATHERING: Duration = Duration::from_millis(2);
const SHORT_READ: usize = 16 << 10;

/// What the reader has seen, for the task to tell the server.
#[derive(Default)]
struct Seen {
    received: AtomicI64,
    wants_reply: Notify,
}

struct Reader {
    /// Each has whole messages.
    chunks: mpsc::Receiver<Result<Bytes>>,
    chunk: Bytes,
    seen: Arc<Seen>,
}

struct Holder(oneshot::Sender<()>, JoinSet<()>);

/// Confirms each position that `stored` comes to have, and no other.
pub async fn start(
    mut wire: Wire,
    (slot, publication): (&str, &str),
    from: i64,
    stored: watch::Receiver<i64>,
) -> Result<(Box<dyn Stream>, Box<dyn Hold>)> {
    let (slot, from) = (escape_identifier(slot), Engine::Postgres.spell(from));
    let names = escape_identifier(publication).replace('\'', "''");
    wire.query(&format!(
        "START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{names}')"
    ))
    .await?;
    let ((sender, chunks), (release, released), seen) = (mpsc::channel(4), oneshot::channel(), Arc::<Seen>::default());
    let mut task = JoinSet::new();
    task.spawn(Pump { wire, seen: seen.clone(), stored, confirmed: 0 }.run(sender, released));
    Ok((Box::new(Reader { chunks, chunk: Bytes::new(), seen }), Box::new(Holder(release, task))))
}

struct Pump {
    wire: Wire,
    seen: Arc<Seen>,
    stored: watch::Receiver<i64>,
    confirmed: i64,
}

impl Pump {
    async fn run(mut self, chunks: mpsc::Sender<Result<Bytes>>, released: oneshot::Receiver<()>) {
        let outcome = tokio::select! {
            error = self.pump(&chunks) => Err(error),
            _ = released => Ok(()),
        };
        match outcome {
            Err(error) => drop(chunks.send(Err(error)).await),
            Ok(()) => drop(self.say_farewell().await),
        }
    }

    async fn pump(&mut self, chunks: &mpsc::Sender<Result<Bytes>>) -> anyhow::Error {
        let (mut ticks, seen) = (tokio::time::interval(BETWEEN_STATUSES), self.seen.clone());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut was_short = false;
        loop {
            let Self { wire, stored, .. } = self;
            let read = async {
                let Ok(room) = chunks.reserve().await else { return std::future::pending().await };
                if was_short {
                    tokio::time::sleep(GATHERING).await;
                }
                let chunk = whole_messages(wire).await?;
                was_short = chunk.len() < SHORT_READ;
                room.send(Ok(chunk));
                anyhow::Ok(())
            };
            let outcome = tokio::select! {
                biased;
                _ = ticks.tick() => None,
                () = seen.wants_reply.notified() => None,
                Ok(()) = stored.changed() => None,
                outcome = read => Some(outcome),
            };
            if let Err(error) = match outcome {
                Some(outcome) => outcome,
                None => self.send_status().await,
            } {
                return error;
            }
        }
    }

    /// With nothing new to confirm it reports 0 as flushed, since an old position would keep the server from shutting
    /// down.
    async fn send_status(&mut self) -> Result<()> {
        let (stored, received) = (*self.stored.borrow_and_update(), self.seen.received.load(Relaxed));
        // The reader has checked the slot before it waits for its first message.
        let flushed = if received > 0 && stored > self.confirmed { stored } else { 0 };
        self.confirmed = self.confirmed.max(flushed);
        let mut status = vec![b'r'];
        let now = chrono::Utc::now().timestamp_micros() - EPOCH_MICROS;
        [received, flushed, flushed, now].into_iter().for_each(|number| status.put_i64(number));
        status.push(1);
        self.wire
            .send(|out| {
                frontend::CopyData::new(&status[..])?.write(out);
                Ok(())
            })
            .await
    }

    /// The server closes its end once it has taken in all that we sent, and let go of the slot.
    async fn say_farewell(&mut self) -> Result<()> {
        self.send_status().await?;
        self.wire
            .send(|out| {
                frontend::terminate(out);
                Ok(())
            })
            .await?;
        loop {
            self.wire.input.clear();
            self.wire.fill().await?;
        }
    }
}

/// Dropping the future loses nothing.
async fn whole_messages(wire: &mut Wire) -> Result<Bytes> {
    loop {
        let mut end = 0;
        while let Some(length) = frame_length(&wire.input[end..])?.filter(|length| end + length <= wire.input.len()) {
            end += length;
        }
        if end > 0 {
            return Ok(wire.input.split_to(end).freeze());
        }
        wire.fill().await?;
    }
}

#[async_trait]
impl Stream for Reader {
    fn ready(&mut self) -> Result<Option<Frame>> {
        while let Some(length) = frame_length(&self.chunk)? {
            let mut frame = self.chunk.split_to(length);
            match (frame[0], frame.get(5)) {
                (b'd', Some(b'w')) if length >= 30 => {
                    frame.advance(30);

                    return Ok(Some(Frame::Message(frame)));
                }
                (b'd', Some(b'k')) => {
                    let position = (&frame[6..]).try_get_i64().context("PostgreSQL sent a damaged keepalive")?;
                    self.seen.received.fetch_max(position, Relaxed);
                    if frame.last() == Some(&1) {
                        self.seen.wants_reply.notify_one();
                    }
                    return Ok(Some(Frame::Keepalive(position)));
                }
                (b'E', _) => return Err(failure(&frame[5..])),
                (b'c' | b'C', _) => return Err(lost("the server has ended the stream")),
                _ => {}
            }
        }
        Ok(None)
    }

    async fn wait(&mut self) -> Result<()> {
        self.seen.received.fetch_max(1, Relaxed);
        self.chunk = self.chunks.recv().await.ok_or_else(|| lost("it has been closed"))??;
        Ok(())
    }
}

#[async_trait]
impl Hold for Holder {
    async fn release(self: Box<Self>) {
        let Self(release, mut task) = *self;
        drop(release);
        // If the server does not hear of the last position now, it does from the next reader.
        let _ = tokio::time::timeout(FAREWELL, task.join_next()).await;
    }
}
