//! Fetches an object in ranges, and opens it for cutting.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::notification::Named;
use crate::delta::{Cache, Store, StoredObject, Unreadable, disk_failure};
use crate::json::frame::Tail;
use crate::model::{Format, Timestamp};
use crate::source::file::chunks::{Chunks, Owner, PARQUET_PREFIX};
use crate::source::file::cutter::Cutter;
use crate::source::file::members::Codec;
use crate::source::file::{Reading, sample, text};

pub const RANGE_BYTES: u64 = 4 << 20;
/// Of one object.
pub const RANGES_AHEAD: usize = 4;

/// One version of an object, with its first range.
#[derive(Clone)]
pub struct Fetched {
    pub named: Named,
    pub size: u64,
    pub modified: Timestamp,
    pub head: Bytes,
    store: Store,
    cache: Arc<Cache>,
}

/// A range could not be had, and the text before it is all that there is.
type Broken = (io::ErrorKind, String);

/// The kind of a failure that is the store's or the disk's, and not the object's.
pub const NOT_THE_OBJECTS: io::ErrorKind = io::ErrorKind::StorageFull;

pub fn explain(why: Unreadable) -> &'static str {
    match why {
        Unreadable::Gone => "the object is gone; put it back and redrive, or redrive with --discard",
        Unreadable::Replaced => {
            "the object was overwritten before it had landed; redrive to land what has its name now"
        }
        Unreadable::Archived => "the object is archived; restore it, and redrive",
        Unreadable::Misnamed => {
            "its key has a control character, or a folder that is empty, . or ..; copy it to another key, and redrive with --discard"
        }
    }
}

/// A flush that must be gathered again finds its objects in the cache.
async fn read(
    store: &Store,
    cache: &Cache,
    named: &Named,
    range: Range<u64>,
) -> Result<Result<(u64, Timestamp, Named, Bytes), Unreadable>> {
    let key = named.tag.as_ref().map(|tag| format!("{}\0{tag}\0{}", named.url(), named.sighting));
    let about = u64::MAX - 16..u64::MAX;
    if let Some(key) = &key
        && let Some(mut facts) = cache.get(key, &about)
        && let (size, modified) = (facts.get_u64(), Timestamp(facts.get_i64()))
        && let Some(bytes) = cache.get(key, &(range.start..range.end.min(size)))
    {
        return Ok(Ok((size, modified, named.clone(), bytes)));
    }
    let quoted = named
        .tag
        .as_ref()
        .map(|tag| if store.identity().starts_with("s3://") { format!("\"{tag}\"") } else { tag.clone() });
    let read =
        store.read_object(&named.key, (quoted.as_deref(), named.version.as_deref()), Some(range.clone())).await?;
    Ok(read.map(|(StoredObject { size, modified, tag, .. }, bytes)| {
        if let Some(key) = &key {
            cache.insert(key, &about, &[size.to_be_bytes(), modified.0.to_be_bytes()].concat());
            cache.insert(key, &(range.start..range.end.min(size)), &bytes);
        }
        (size, modified, Named { tag: tag.map(|tag| tag.trim_matches('"').to_owned()), ..named.clone() }, bytes)
    }))
}

impl Fetched {
    pub async fn new(store: Store, cache: Arc<Cache>, named: &Named) -> Result<Result<Self, Unreadable>> {
        let read = read(&store, &cache, named, 0..RANGE_BYTES).await?;
        Ok(read.map(|(size, modified, named, head)| Self { named, size, modified, head, store, cache }))
    }

    pub fn is_whole(&self) -> bool {
        self.head.len() as u64 >= self.size
    }

    /// Its bytes from an offset on. Reading blocks while a range is under way.
    fn bytes(&self, from: u64) -> text::Text {
        let current = self.head.slice(self.head.len().min(from as usize)..);
        match self.is_whole() {
            true => Box::new(Cursor::new(current)),
            false => {
                let next = from.max(self.head.len() as u64);
                Box::new(Ranges {
                    object: self.clone(),
                    runtime: Handle::current(),
                    current,
                    next,
                    ahead: VecDeque::new(),
                })
            }
        }
    }

    /// Goes to the position `from`. This blocks unless the object [is whole](Self::is_whole).
    pub fn open(&self, owner: Owner, from: u64, reading: &Reading, folders: Arc<[u8]>) -> io::Result<Cutter> {
        let format = reading.format_of(&self.named.key, &self.head);
        let mut chunks =
            Chunks::new(self.named.url(), owner, (format, &reading.csv), self.store.world.clone()).in_folders(folders);
        if format == Format::Parquet {
            chunks.jump(&[], from.max(PARQUET_PREFIX));
            if self.is_whole() {
                return Cutter::of_parquet(chunks, self.head.clone());
            }
            let on_disk = |error: io::Error| io::Error::new(NOT_THE_OBJECTS, format!("{}: {error}", disk_failure()));
            let mut file = tempfile::tempfile().map_err(on_disk)?;
            io::copy(&mut self.bytes(0), &mut file)
                .map_err(|error| if error.raw_os_error().is_some() { on_disk(error) } else { error })?;
            return Cutter::of_parquet(chunks, file);
        }
        let is_as_stored = format != Format::Avro
            && reading.encoding.is_none()
            && self.head.iter().take(4).all(|byte| byte.is_ascii() && *byte != 0x1F)
            && Codec::of(self.head.get(..4).unwrap_or_default()).is_none();
        if from > RANGE_BYTES && is_as_stored {
            chunks.jump(&self.head, from);
            return Ok(Cutter::of_text(chunks, self.bytes(from), Tail::Closed));
        }
        let (mut text, mut start) = (text::of_pipe(self.bytes(0), (format, reading.encoding))?, Vec::new());
        // A failure is met again, after the text that came before it.
        let _ = text.by_ref().take(sample::SAMPLE_BYTES as u64).read_to_end(&mut start);
        if let Some(why) = sample::wrong_format(&start, format) {
            return Err(io::Error::other(format!("it {why}")));
        }
        let mut text: text::Text = Box::new(Read::chain(Cursor::new(start), text));
        chunks.skip(&mut text, from)?;
        Ok(Cutter::of_text(chunks, text, Tail::Closed))
    }
}

struct Ranges {
    object: Fetched,
    runtime: Handle,
    current: Bytes,
    /// Where the first range that has not been asked for starts.
    next: u64,
    ahead: VecDeque<JoinHandle<Result<Bytes, Broken>>>,
}

impl Read for Ranges {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ahead.len() < RANGES_AHEAD && self.next < self.object.size {
            let (Fetched { store, cache, named, .. }, range) =
                (self.object.clone(), self.next..self.next + RANGE_BYTES);
            self.next = range.end;
            self.ahead.push_back(self.runtime.spawn(async move {
                let read = read(&store, &cache, &named, range)
                    .await
                    .map_err(|error| (NOT_THE_OBJECTS, format!("{error:#}")))?;
                Ok(read.map_err(|why| (io::ErrorKind::NotFound, explain(why).to_owned()))?.3)
            }));
        }
        if self.current.is_empty()
            && let Some(range) = self.ahead.pop_front()
        {
            let outcome =
                futures::executor::block_on(range).unwrap_or_else(|error| Err((NOT_THE_OBJECTS, error.to_string())));
            // No later range may be taken for the missing one.
            self.current = outcome.map_err(|why| {
                self.ahead.push_front(self.runtime.spawn(std::future::ready(Err(why.clone()))));
                io::Error::new(why.0, why.1)
            })?;
        }
        let count = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Drop for Ranges {
    fn drop(&mut self) {
        self.ahead.iter().for_each(JoinHandle::abort);
    }
}
