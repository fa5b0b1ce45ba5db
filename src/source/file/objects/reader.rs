//! Takes objects in their order, fetches many ahead, and gives their batches.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use futures::stream::{BoxStream, FuturesOrdered};
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_128;

use super::fetch::{Fetched, NOT_THE_OBJECTS, RANGE_BYTES, explain};
use super::notification::Named;
use super::{Settings, letter};
use crate::delta::{Ledger, Unreadable};
use crate::model::{AppId, Batch, ObjectKey, Positions, SourceId, Timestamp};
use crate::source::Event;
use crate::source::file::chunks::Owner;
use crate::source::file::cutter::Cutter;
use crate::source::file::position::Mark;

const OBJECTS_AHEAD: usize = 64;
pub const BYTES_AHEAD: u64 = 16 << 20;

pub enum Item {
    /// With its time, if that is known without fetching it.
    Object(Named, Option<Timestamp>),
    /// A message that is no notification: its id, its bytes and its source.
    Stray(u128, bytes::Bytes, String),
    /// It comes after the objects before it.
    Event(Event),
}

enum Ready {
    Fetched(Box<Fetched>),
    Unreadable(Named, Unreadable),
    /// It is a file of one of our tables.
    Ours,
    Other(Item),
}

pub struct Reader {
    pub settings: Arc<Settings>,
    pub ledger: Ledger,
    /// The ledger's manifest, as the table has it.
    pub stored: watch::Receiver<Positions>,
    pub events: mpsc::Sender<Result<Event>>,
    /// What has been given to the end, and is not in the ledger yet.
    pub given: HashSet<u128>,
}

/// An object is known by its tag and its time.
fn id_of(named: &Named, modified: Timestamp) -> u128 {
    xxh3_128(
        format!("{}\0{}\0{}", named.url(), named.tag.as_deref().unwrap_or_default(), modified.0.div_euclid(1_000_000))
            .as_bytes(),
    )
}

/// For when it can no longer be asked its time: that one with its tag has landed, or is a dead letter.
fn settled_id(named: &Named) -> u128 {
    xxh3_128(format!("{}\0{}", named.url(), named.tag.as_deref().unwrap_or_default()).as_bytes())
}

fn archived_id(named: &Named) -> u128 {
    failed_id(settled_id(named))
}

fn failed_id(id: u128) -> u128 {
    xxh3_128(&id.to_be_bytes())
}

/// For the offset and the hash of the text that landed before its damage, which a sound copy in its place starts with.
fn damage_ids(named: &Named) -> [u128; 2] {
    ["offset", "hash"].map(|field| xxh3_128(format!("{}\0{field}", named.url()).as_bytes()))
}

impl Reader {
    fn key(&self, id: u128, from: Option<i64>) -> AppId {
        AppId::Source(self.settings.pipeline.clone(), SourceId::Object(ObjectKey { id, from }))
    }

    fn has(&self, id: u128) -> Result<bool> {
        Ok(self.given.contains(&id) || self.ledger.object(id)? == ObjectKey::END)
    }

    /// Whether the object has landed, or is a dead letter that only a redrive tries again.
    fn is_done(&self, id: u128) -> Result<bool> {
        Ok(self.has(id)? || (!self.settings.is_redrive && self.has(failed_id(id))?))
    }

    async fn emit(&self, event: Event) {
        if self.events.send(Ok(event)).await.is_err() {
            std::future::pending().await
        }
    }

    async fn follow_ledger(&mut self) -> Result<()> {
        if self.stored.has_changed().unwrap_or(false) {
            let positions = self.stored.borrow_and_update().clone();
            self.ledger.follow(&self.settings.table, &self.settings.pipeline, &positions).await?;
            self.given.retain(|id| self.ledger.object(*id).is_ok_and(|position| position != ObjectKey::END));
        }
        Ok(())
    }

    pub async fn run(&mut self, mut items: BoxStream<'_, Result<Item>>) -> Result<()> {
        let (mut ahead, mut bytes, mut has_more) = (FuturesOrdered::new(), 0, true);
        loop {
            tokio::select! {
                biased;
                item = items.next(), if has_more && ahead.len() < OBJECTS_AHEAD && bytes < BYTES_AHEAD => match item.transpose()? {
                    None => has_more = false,
                    Some(Item::Object(named, modified)) => {
                        self.follow_ledger().await?;
                        let is_done = |modified| anyhow::Ok(self.is_done(id_of(&named, modified))? || self.has(archived_id(&named))?);
                        if !modified.map_or(Ok(false), is_done)? {
                            let (size, settings) = (named.size.unwrap_or(RANGE_BYTES), self.settings.clone());
                            bytes += size.min(RANGE_BYTES);
                            settings.meter.input_size.fetch_add(size, Relaxed);
                            let fetch = AbortOnDropHandle::new(tokio::spawn(fetch(settings, named)));
                            ahead.push_back(async move { anyhow::Ok((size, fetch.await??)) }.boxed());
                        }
                    }
                    Some(other) => ahead.push_back(std::future::ready(Ok((0, Ready::Other(other)))).boxed()),
                },
                Some(ready) = ahead.next() => {
                    let (size, ready) = ready?;
                    self.take(ready).await?;
                    bytes -= size.min(RANGE_BYTES);
                    self.settings.meter.input_read.fetch_add(size, Relaxed);
                }
                // The next object may come only when this manifest has been replaced, and vacuumed.
                Ok(()) = self.stored.changed(), if has_more => {
                    self.stored.mark_changed();
                    self.follow_ledger().await?;
                }
                else => return Ok(()),
            }
        }
    }

    async fn take(&mut self, ready: Ready) -> Result<()> {
        match ready {
            Ready::Fetched(object) => return self.cut(*object).await,
            Ready::Unreadable(named, why) => {
                // What a listing has shown may be deleted or replaced at any time, and then was never announced.
                let is_owed = self.settings.is_announced || why == Unreadable::Archived;
                if is_owed && (self.settings.is_redrive || !self.has(settled_id(&named))?) {
                    let id = if why == Unreadable::Archived { archived_id(&named) } else { settled_id(&named) };
                    self.fail(&named, id, explain(why).to_owned(), None).await;
                }
            }
            Ready::Other(Item::Stray(id, bytes, source)) if !self.has(id)? => {
                let why = "it is no notification of S3's; leave out --objects, or redrive with --discard".to_owned();
                let positions = Positions::from([(self.key(id, Some(0)), ObjectKey::END)]);
                self.given.insert(id);
                self.emit(Event::Batch(letter(source, bytes, why, positions, self.settings.table.world.now()))).await;
            }
            Ready::Other(Item::Event(event)) => self.emit(event).await,
            Ready::Other(_) | Ready::Ours => {}
        }
        Ok(())
    }

    fn damage_at(&self, named: &Named, mark: Mark) -> impl Iterator<Item = (AppId, i64)> {
        damage_ids(named).map(|id| self.key(id, None)).into_iter().zip([mark.offset as i64, mark.hash])
    }

    /// Makes one dead letter of it, whichever worker comes to it first.
    async fn fail(&mut self, named: &Named, id: u128, why: String, damage: Option<Mark>) {
        let (own, settled) =
            (self.key(id, Some(0).filter(|_| !self.settings.is_redrive)), self.key(settled_id(named), None));
        let positions = [own]
            .into_iter()
            .chain((id != settled_id(named)).then_some(settled))
            .map(|key| (key, ObjectKey::END))
            .chain(damage.into_iter().flat_map(|mark| self.damage_at(named, mark)))
            .collect();
        self.given.extend([id, settled_id(named)]);
        self.emit(Event::Batch(letter(
            named.url(),
            named.notification().into(),
            why,
            positions,
            self.settings.table.world.now(),
        )))
        .await;
    }

    async fn cut(&mut self, object: Fetched) -> Result<()> {
        let (id, named, settings) =
            (id_of(&object.named, object.modified), object.named.clone(), self.settings.clone());
        if self.is_done(id)? {
            return Ok(());
        }
        let (from, world, is_whole) = (self.ledger.object(id)?, &settings.table.world, object.is_whole());
        let (key, folders) = (self.key(id, Some(from)), settings.reading.folders(&named.key));
        let mut end =
            Positions::from([(key.clone(), ObjectKey::END), (self.key(settled_id(&named), None), ObjectKey::END)]);
        let own = settings.clone();
        let [offset, hash] = damage_ids(&named);
        let damage = match self.ledger.object(offset)? {
            0 => None,
            offset => Some(Mark { offset: offset as u64, hash: self.ledger.object(hash)? }),
        };
        end.extend(damage.iter().flat_map(|_| self.damage_at(&named, Mark::default())));
        let mut open = Some(move || {
            let open_at = |from| object.open(Owner::Object(key.clone()), from, &own.reading, folders.clone());
            let mended = damage.filter(|_| from == 0).and_then(|mark| Some((open_at(mark.offset).ok()?, mark)));
            let mended = mended.filter(|(cutter, mark)| cutter.chunks.mark() == Some(*mark));
            mended.map_or_else(|| open_at(from as u64), |(cutter, _)| Ok(cutter))
        });
        let mut cutter = None::<Cutter>;
        loop {
            let (open, known) = (open.take(), cutter.take());
            let step = move || {
                let cutter =
                    open.map_or_else(|| known.ok_or_else(|| io::Error::other("it is not open")), |open| open());
                let mut cutter = cutter.map_err(|error| (error, None))?;
                Ok::<_, (io::Error, _)>((cutter.next().map_err(|error| (error, cutter.chunks.mark()))?, cutter))
            };
            let stepped = if is_whole {
                world.compute(move || Ok(step())).await?
            } else {
                tokio::task::spawn_blocking(step).await?
            };
            let (mut batch, is_last) = match stepped {
                Ok((next, rest)) => {
                    cutter = Some(rest);
                    next.unwrap_or_else(|| (Batch::of_positions(Positions::new()), true))
                }
                Err((error, _)) if error.kind() == NOT_THE_OBJECTS => {
                    return Err(error).with_context(|| format!("cannot read {}", named.url()));
                }
                Err((error, mark)) => {
                    let is_damage = matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof);
                    let cure =
                        if is_damage { "; put a sound copy in its place, or redrive with --discard" } else { "" };
                    self.fail(
                        &named,
                        failed_id(id),
                        format!("{error}{cure}"),
                        mark.filter(|it| is_damage && it.offset > 0),
                    )
                    .await;
                    return Ok(());
                }
            };
            if is_last {
                batch.positions.extend(end.clone());
                self.given.extend([id, settled_id(&named)]);
            }
            self.emit(Event::Batch(batch)).await;
            if is_last {
                return Ok(());
            }
        }
    }
}

async fn fetch(settings: Arc<Settings>, named: Named) -> Result<Ready> {
    let store = settings.bucket(&named.bucket).await?;
    // Another engine may have compacted it.
    if let Some(folder) =
        settings.routed_folder(&named).filter(|_| named.key.ends_with(".parquet") && store.child(&named.key).is_ok())
        && store.has_objects(&format!("{folder}_delta_log")).await?
    {
        return Ok(Ready::Ours);
    }
    let mut fetched = Fetched::new(store.clone(), settings.cache.clone(), &named).await?;
    if let (Err(Unreadable::Gone | Unreadable::Replaced), Some(key)) = (&fetched, named.other_key.clone()) {
        let other = Fetched::new(store, settings.cache.clone(), &Named { key, ..named.clone() }).await?;
        fetched = other.or(fetched);
    }
    Ok(match fetched {
        Ok(object) => Ready::Fetched(Box::new(object)),
        Err(why) => Ready::Unreadable(named, why),
    })
}
