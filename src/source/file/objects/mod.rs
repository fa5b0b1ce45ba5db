//! Objects on S3, found by listing a prefix or named by messages.
//!
//! The table's ledger has how much of each has landed, so it lands once however often it is listed or announced.

mod fetch;
mod listing;
pub mod notification;
mod reader;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::notification::Named;
use self::reader::{Item, Reader};
use super::{Glob, Reading};
use crate::delta::{Cache, Ledger, Location, Store};
use crate::meter::Meter;
use crate::model::{Batch, FileLayout, Message, MessageId, Origin, Positions, Provenance, Receipt, Timestamp};
use crate::source::{Event, Rereading, Source};

/// The position of a dead letter that stands for a whole object, or for a message that should have named some.
pub const OBJECT: &str = "object";
/// How many batches of messages wait for the reader.
const QUEUED: usize = 2;
/// Where Delta, Hadoop and Spark keep what is no data.
const WORKING_FOLDERS: [&str; 6] =
    ["_delta_log", "_dead_letters", "_change_data", "_symlink_format_manifest", "_temporary", "_spark_metadata"];

#[derive(Clone, Debug)]
pub struct Prefix {
    pub bucket: String,
    /// A folder, or one object's key.
    pub path: String,
    pub glob: Option<Glob>,
}

impl Prefix {
    /// `None` unless it is on S3.
    pub fn parse(text: &str) -> Option<Result<Self, String>> {
        let (fixed, glob) = Glob::split(text);
        text.split_once("://").filter(|(scheme, _)| ["s3", "s3a"].contains(scheme))?;
        Some(match fixed.parse() {
            Ok(Location::S3 { bucket, prefix }) => Ok(Self { bucket, path: prefix, glob }),
            _ => Err("write s3://BUCKET/PREFIX, with any wildcards after the bucket's name".to_owned()),
        })
    }
}

pub struct Settings {
    pub pipeline: Arc<str>,
    pub reading: Reading,
    /// It opens the objects' buckets, perhaps as another role.
    pub buckets: Store,
    /// The table that holds the positions.
    pub table: Store,
    /// The places that the pipeline writes to. A template has its fixed start and its folders' pattern.
    pub own: Vec<(String, Option<Glob>)>,
    /// `None` if objects are announced.
    pub prefix: Option<Prefix>,
    pub is_announced: bool,
    pub is_redrive: bool,
    /// How long to wait between two listings. `None` ends after the first.
    pub period: Option<Duration>,
    pub cache: Arc<Cache>,
    pub meter: Arc<Meter>,
}

impl Settings {
    async fn bucket(&self, name: &str) -> Result<Store> {
        let location = format!("s3://{name}").parse().map_err(anyhow::Error::msg)?;
        self.buckets.open(&location).await
    }

    /// The part of a key that is under the prefix.
    fn relative<'n>(&self, named: &'n Named) -> &'n str {
        let prefix = self.prefix.as_ref().map_or("", |prefix| &prefix.path);
        named.key.strip_prefix(prefix).unwrap_or(&named.key).trim_start_matches('/')
    }

    /// The folder that would be a table's, if the object lies where the path's placeholders could put one.
    fn routed_folder(&self, named: &Named) -> Option<String> {
        let url = named.url();
        self.own.iter().find_map(|(place, folders)| {
            let (rest, folders) = (under(&url, place)?, folders.as_ref()?);
            let inside =
                rest.splitn(folders.depth() + 1, '/').nth(folders.depth()).filter(|_| folders.matches(rest))?;
            Some(named.key.strip_suffix(inside)?.to_owned())
        })
    }

    /// False for what is hidden, empty or ours, or is not in the pattern.
    fn wants(&self, named: &Named) -> bool {
        let (url, relative) = (named.url(), self.relative(named));
        let (folders, name) = relative.rsplit_once('/').unwrap_or(("", relative));
        let is_hidden = |name: &str| name.starts_with(['_', '.']) && !name.contains('=');
        // Nothing says where an announced key's prefix ends, and that may be any folder.
        let is_hidden_folder = |name: &str| match self.prefix {
            Some(_) => is_hidden(name),
            None => WORKING_FOLDERS.contains(&name) || (name.starts_with('.') && !name.ends_with('.')),
        };
        // A table's first files come before its log.
        let id = name.strip_prefix("part-").and_then(|name| name.strip_suffix(".zstd.parquet"));
        let is_named_as_ours =
            id.is_some_and(|id| uuid::Uuid::try_parse(id).is_ok()) || name.starts_with("deletion_vector_");
        let is_ours = self.own.iter().any(|(place, folders)| folders.is_none() && under(&url, place).is_some())
            || (is_named_as_ours && self.routed_folder(named).is_some());
        named.size != Some(0)
            && !named.key.ends_with('/')
            && !is_ours
            && !is_hidden(name)
            && !folders.split('/').any(is_hidden_folder)
            && self.prefix.as_ref().and_then(|prefix| prefix.glob.as_ref()).is_none_or(|glob| glob.matches(relative))
    }
}

/// The rest of a URL that is a place, or is inside it.
fn under<'u>(url: &'u str, place: &str) -> Option<&'u str> {
    url.strip_prefix(place).and_then(|rest| rest.strip_prefix('/').or(rest.is_empty().then_some(rest)))
}

/// What stands for an object or a message that has failed, or for messages whose objects have all been given.
struct Standing {
    source: String,
    arrived: Timestamp,
    layout: FileLayout,
    /// The origin of those messages.
    announced: Option<Arc<dyn Origin>>,
}

impl Origin for Standing {
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let arrived = self.announced.as_ref().map_or(self.arrived, |origin| origin.provenance(message).arrived);
        Provenance { source: &self.source, arrived, ..Provenance::default() }
    }

    fn place(&self, _: &Message, _: usize) -> String {
        OBJECT.to_owned()
    }

    fn positions_after(&self, message: &Message) -> Positions {
        self.announced.as_ref().map(|origin| origin.positions_after(message)).unwrap_or_default()
    }

    fn receipt(&self, message: &Message) -> Option<Receipt> {
        // The ledger knows what has landed, so the table need not remember a queue's ids.
        Some(match self.announced.as_ref()?.receipt(message)? {
            Receipt::Message(identity) => Receipt::Echo(identity.id),
            other => other,
        })
    }

    fn layout(&self) -> Option<&FileLayout> {
        Some(&self.layout)
    }
}

fn letter(source: String, data: Bytes, why: String, positions: Positions, arrived: Timestamp) -> Batch {
    let origin =
        Standing { source, arrived, layout: FileLayout { fault: Some(why), ..FileLayout::default() }, announced: None };
    Batch {
        messages: vec![Message { start: 0, end: data.len() as u32, tag: 0 }],
        data,
        origin: Arc::new(origin),
        positions,
    }
}

/// Each message's objects, and then what stands for the message.
fn announced(batch: &Batch, settings: &Settings) -> Vec<Item> {
    let (source, arrived, layout) = Default::default();
    let (origin, mut items) =
        (Arc::new(Standing { source, arrived, layout, announced: Some(batch.origin.clone()) }), Vec::new());
    for message in &batch.messages {
        let id = batch.origin.receipt(message).map_or(0, |receipt| receipt.id().0);
        match notification::parse(batch.bytes(message))
            .filter(|all| all.iter().all(|it| format!("s3://{}", it.bucket).parse::<Location>().is_ok()))
        {
            Some(all) => items.extend(
                all.into_iter()
                    .filter(|it| settings.wants(it) || (settings.is_redrive && it.size.is_none()))
                    .map(|it| Item::Object(Named { sighting: id, ..it }, None)),
            ),
            None => items.push(Item::Stray(
                id,
                batch.data.slice_ref(batch.bytes(message)),
                batch.provenance(message).source.to_owned(),
            )),
        }
        let (messages, positions) =
            (vec![Message { start: 0, end: 0, ..*message }], batch.origin.positions_after(message));
        items.push(Item::Event(Event::Batch(Batch {
            data: Bytes::new(),
            messages,
            origin: origin.clone(),
            positions,
        })));
    }
    items
}

pub struct Objects {
    settings: Arc<Settings>,
    /// The source of the messages that name objects.
    announcer: Option<Box<dyn Source>>,
    /// Its batches that have not all landed, and whether it has ended.
    pending: VecDeque<Batch>,
    has_ended: bool,
    /// What the reader is yet to be handed.
    waiting: VecDeque<Vec<Item>>,
    inbox: Option<mpsc::Sender<Vec<Item>>>,
    events: Option<mpsc::Receiver<Result<Event>>>,
    ledger: Ledger,
    stored: watch::Sender<Positions>,
    task: JoinSet<()>,
    is_stopped: bool,
}

impl Objects {
    pub fn new(settings: Settings, announcer: Option<Box<dyn Source>>) -> Self {
        let (pending, has_ended, waiting, inbox, events, ledger, stored, task, is_stopped) = Default::default();
        Self {
            settings: Arc::new(settings),
            announcer,
            pending,
            has_ended,
            waiting,
            inbox,
            events,
            ledger,
            stored,
            task,
            is_stopped,
        }
    }

    fn pointer(&self, positions: &Positions) -> Positions {
        Positions::from_iter(
            positions.get_key_value(&Ledger::pointer(&self.settings.pipeline)).map(|(id, it)| (id.clone(), *it)),
        )
    }
}

#[async_trait]
impl Source for Objects {
    fn rereading(&self) -> Rereading {
        Rereading::Cheap
    }

    fn buffer_bytes(&self) -> usize {
        let ranges = reader::BYTES_AHEAD + fetch::RANGE_BYTES * (fetch::RANGES_AHEAD as u64 + 1);
        ranges as usize + self.announcer.as_ref().map_or(0, |announcer| announcer.buffer_bytes())
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.task.shutdown().await;
        if let Some(announcer) = &mut self.announcer {
            if announcer.starts_over(positions) {
                (self.pending, self.has_ended) = Default::default();
            }
            announcer.seek(positions).await?;
        }
        self.ledger.follow(&self.settings.table, &self.settings.pipeline, positions).await?;
        self.stored.send_replace(self.pointer(positions));
        self.waiting = self.pending.iter().map(|batch| announced(batch, &self.settings)).collect();
        self.waiting.extend((!self.pending.is_empty()).then(|| vec![Item::Event(Event::Flush)]));
        let ((inbox, mut announced), (sender, events)) = (mpsc::channel(QUEUED), mpsc::channel(QUEUED));
        (self.inbox, self.events) = (self.announcer.as_ref().map(|_| inbox), Some(events));
        let (settings, ledger, stored) = (self.settings.clone(), self.ledger.clone(), self.stored.subscribe());
        for count in [&settings.meter.input_read, &settings.meter.input_size] {
            count.store(0, std::sync::atomic::Ordering::Relaxed);
        }
        let mut reader =
            Reader { settings: settings.clone(), ledger, stored, events: sender.clone(), given: HashSet::new() };
        self.task.spawn(async move {
            let items = match &settings.prefix {
                Some(prefix) => listing::watch(&settings, prefix),
                None => {
                    stream::poll_fn(move |context| announced.poll_recv(context)).flat_map(stream::iter).map(Ok).boxed()
                }
            };
            if let Err(error) = reader.run(items).await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            let Self { announcer, events: Some(events), waiting, inbox, is_stopped: false, .. } = self else {
                return Ok(Event::End);
            };
            inbox.take_if(|_| self.has_ended && waiting.is_empty());
            let (has_waiting, takes) = (!waiting.is_empty(), waiting.is_empty() && !self.has_ended);
            let room = async { inbox.clone().filter(|_| has_waiting)?.reserve_owned().await.ok() };
            let message = async { Some(announcer.as_mut().filter(|_| takes)?.next().await) };
            tokio::select! {
                biased;
                Some(room) = room => drop(room.send(waiting.pop_front().unwrap_or_default())),
                event = events.recv() => return match event {
                    Some(event) => event,
                    None => self.task.join_next().await.transpose().map(|_| Event::End).map_err(Into::into),
                },
                Some(event) = message => match event? {
                    Event::Batch(batch) => waiting.push_back(announced(self.pending.push_back_mut(batch), &self.settings)),
                    Event::End => self.has_ended = true,
                    other => waiting.push_back(vec![Item::Event(other)]),
                },
            }
        }
    }

    fn committed(&mut self, ids: Vec<MessageId>, positions: &Positions) {
        let (pointer, landed) = (self.pointer(positions), HashSet::<_>::from_iter(ids.iter().copied()));
        self.stored.send_if_modified(|known| std::mem::replace(known, pointer.clone()) != pointer);
        self.pending.retain_mut(|Batch { messages, origin, .. }| {
            messages.retain(
                |message| matches!(origin.receipt(message), Some(Receipt::Message(it)) if !landed.contains(&it.id)),
            );
            !messages.is_empty()
        });
        self.announcer.iter_mut().for_each(|announcer| announcer.committed(ids.clone(), positions));
    }

    async fn close(&mut self) -> Result<()> {
        self.task.shutdown().await;
        match &mut self.announcer {
            Some(announcer) => announcer.close().await,
            None => Ok(()),
        }
    }

    /// An object can be resumed, so none is read to its end.
    fn stop(&mut self) {
        self.is_stopped = true;
        self.announcer.iter_mut().for_each(|announcer| announcer.stop());
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        match (&mut self.announcer, &self.settings.prefix) {
            (Some(announcer), _) => {
                Ok(announcer.check(positions).await? + "; nor is reading the objects that they name")
            }
            (None, Some(prefix)) => listing::check(&self.settings, prefix).await,
            (None, None) => Ok(String::new()),
        }
    }
}
