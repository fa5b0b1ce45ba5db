//! A table's folder or S3 prefix, with retries.
//!
//! A store that has never answered is given up on within seconds, since the address is probably
//! wrong. One that has answered is waited for without limit: an outage must not end the run.

mod bulk;
mod cache;
mod failure;
mod folder;
mod location;
mod object;
mod s3;
mod storage;
mod written;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{Error, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::time::Instant;

pub use self::cache::Cache;
#[cfg(test)]
pub use self::failure::transient;
pub use self::location::{Location, mistyped_url};
pub use self::object::Unreadable;
pub use self::s3::Aws;
pub use self::storage::Storage;
use self::written::Written;
use crate::model::Timestamp;
use crate::runtime::{Backoff, World};

const FIRST_CONTACT: Duration = Duration::from_secs(5);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    root: Path,
    name: Arc<str>,
    identity: Arc<str>,
    pub world: World,
    has_answered: Arc<AtomicBool>,
    written: Option<Arc<Written>>,
    cache: Option<Arc<Cache>>,
    storage: Option<Arc<Storage>>,
}

/// Tells an object from another that later takes its name.
pub type Tag = Option<String>;

#[derive(Clone)]
pub struct StoredObject {
    /// Relative to the store.
    pub path: String,
    pub size: u64,
    pub modified: Timestamp,
    pub tag: Tag,
}

pub enum Creation {
    Created(Tag),
    /// The object may be another writer's, ours after a lost reply, or absent after a race.
    Uncertain,
}

impl Store {
    pub fn new(objects: Arc<dyn ObjectStore>, root: Path, name: String, world: World) -> Self {
        let name: Arc<str> = name.trim_end_matches('/').into();
        Self {
            objects,
            root,
            identity: name.clone(),
            name,
            world,
            has_answered: Arc::default(),
            written: None,
            cache: None,
            storage: None,
        }
    }

    /// The store for a folder inside this one.
    pub fn child(&self, folder: &str) -> Result<Self> {
        let [name, identity] = [&self.name, &self.identity].map(|parent| format!("{parent}/{folder}").into());
        Ok(Self { root: self.path(folder)?, name, identity, ..self.clone() })
    }

    /// The store for any other place.
    pub async fn open(&self, location: &Location) -> Result<Self> {
        match &self.storage {
            Some(storage) => storage.open(location).await,
            None => {
                let root = Path::parse(location.to_string().replacen("://", "/", 1).trim_end_matches('/'))?;
                let store = Self::new(self.objects.clone(), root, location.to_string(), self.world.clone());
                Ok(Self { has_answered: self.has_answered.clone(), ..store })
            }
        }
    }

    /// This store, serving what it writes from memory until told to [forget](Self::forget).
    pub fn remembering(&self) -> Self {
        Self { written: Some(Arc::default()), ..self.clone() }
    }

    /// This store, with the ranges that it reads kept in a cache, unless it is on local disk itself.
    pub fn caching(&self, cache: &Arc<Cache>) -> Self {
        Self { cache: self.identity.starts_with("s3://").then(|| cache.clone()), ..self.clone() }
    }

    /// This store, for what is not read back.
    pub fn forgetful(&self) -> Self {
        Self { written: None, ..self.clone() }
    }

    pub fn forget(&self) {
        self.written.iter().for_each(|written| written.clear());
    }

    pub(super) fn remembered(&self, relative: &str) -> Option<Bytes> {
        self.written.as_ref()?.get(relative)
    }

    /// The place as the user wrote it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The place, however it was written.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// A path that starts with a slash is taken from the bucket's or the disk's root.
    fn path(&self, relative: &str) -> Result<Path> {
        let path = if relative.starts_with('/') || self.root.as_ref().is_empty() {
            Path::parse(relative)
        } else {
            Path::parse(format!("{}/{relative}", self.root))
        };
        path.with_context(|| format!("{relative:?} cannot be a file of {}", self.name))
    }

    fn failure(&self, verb: &str, relative: &str, error: &Error) -> anyhow::Error {
        anyhow!("cannot {verb} {}/{relative}: {}", self.name, failure::explain(error))
    }

    /// Repeats a request that is safe to repeat. `None` means that the object does not exist.
    async fn retry<T, F>(&self, verb: &str, relative: &str, request: impl Fn(Path) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (path, started) = (self.path(relative)?, Instant::now());
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
        let mut warn_at = started + Duration::from_secs(3);
        loop {
            let error = match request(path.clone()).await {
                Err(error @ Error::NotFound { .. }) if error.to_string().contains("NoSuchBucket") => error,
                outcome @ (Ok(_) | Err(Error::NotFound { .. })) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(outcome.ok());
                }
                Err(error) => error,
            };
            let failure = self.failure(verb, relative, &error);
            // Two unconditional PUTs of one key can also meet in a 409.
            if !failure::is_transient(&error) && !matches!(error, Error::AlreadyExists { .. }) {
                return Err(failure);
            }
            if !self.has_answered.load(Ordering::Relaxed) {
                ensure!(started.elapsed() < FIRST_CONTACT, "{failure}; check the endpoint, the region and the network");
            } else if Instant::now() >= warn_at {
                tracing::warn!("{failure}; trying again, and nothing is lost meanwhile");
                warn_at = Instant::now() + BETWEEN_WARNINGS;
            }
            backoff.wait(&self.world).await;
        }
    }

    pub fn missing(&self, relative: &str) -> String {
        format!("{}/{relative} is missing; it may have been vacuumed or deleted", self.name)
    }

    pub async fn get(&self, relative: &str) -> Result<Option<(Bytes, Tag)>> {
        if let Some(bytes) = self.remembered(relative) {
            return Ok(Some((bytes, None)));
        }
        let get = |path| async move {
            let found = self.objects.get(&path).await?;
            let tag = found.meta.e_tag.clone();
            Ok((found.bytes().await?, tag))
        };
        self.retry("read", relative, get).await
    }

    /// The bytes of an object that must exist.
    pub async fn read(&self, relative: &str) -> Result<Bytes> {
        Ok(self.get(relative).await?.with_context(|| self.missing(relative))?.0)
    }

    /// Ranges with no more than `gap` bytes between them share a request.
    pub async fn read_ranges(&self, relative: &str, ranges: &[Range<u64>], gap: u64) -> Result<Vec<Bytes>> {
        if let Some(whole) =
            self.remembered(relative).filter(|whole| ranges.iter().all(|range| range.end <= whole.len() as u64))
        {
            return Ok(ranges.iter().map(|range| whole.slice(range.start as usize..range.end as usize)).collect());
        }
        let Some(cache) = &self.cache else { return self.fetch_ranges(relative, ranges, gap).await };
        let object = format!("{}/{relative}", self.identity);
        let mut found = Vec::from_iter(ranges.iter().map(|range| cache.get(&object, range)));
        let lacking = Vec::from_iter(ranges.iter().zip(&found).filter(|(_, it)| it.is_none()).map(|it| it.0.clone()));
        let fetched = if lacking.is_empty() { Vec::new() } else { self.fetch_ranges(relative, &lacking, gap).await? };
        for ((place, range), bytes) in found.iter_mut().filter(|it| it.is_none()).zip(&lacking).zip(fetched) {
            cache.insert(&object, range, place.insert(bytes));
        }
        Ok(found.into_iter().flatten().collect())
    }

    async fn fetch_ranges(&self, relative: &str, ranges: &[Range<u64>], gap: u64) -> Result<Vec<Bytes>> {
        let get_range = |path, range: Range<u64>| async move {
            let bytes = self.objects.get_range(&path, range.clone()).await?;
            let is_whole = bytes.len() as u64 == range.end - range.start;
            is_whole
                .then_some(bytes)
                .ok_or(Error::Generic { store: "table", source: "it is cut short; restore it".into() })
        };
        let get = |path: Path| object_store::coalesce_ranges(ranges, move |range| get_range(path.clone(), range), gap);
        self.retry("read", relative, get).await?.with_context(|| self.missing(relative))
    }

    pub async fn head(&self, relative: &str) -> Result<Option<StoredObject>> {
        let found = self.retry("read", relative, |path| async move { self.objects.head(&path).await }).await?;
        Ok(found.map(|meta| StoredObject { path: relative.to_owned(), ..self.object(meta) }))
    }

    /// The objects in `folder` whose names come after `after`, in order.
    pub async fn list(&self, folder: &str, after: &str) -> Result<Vec<StoredObject>> {
        let offset = &self.path(&format!("{folder}/{after}"))?;
        let list =
            |path| async move { self.objects.list_with_offset(Some(&path), offset).try_collect::<Vec<_>>().await };
        let mut found = self.retry("list", folder, list).await?.unwrap_or_default();
        found.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(found.into_iter().map(|meta| self.object(meta)).collect())
    }

    fn object(&self, meta: ObjectMeta) -> StoredObject {
        let path = meta
            .location
            .as_ref()
            .strip_prefix(self.root.as_ref())
            .unwrap_or_default()
            .trim_start_matches('/')
            .to_owned();
        StoredObject {
            path,
            size: meta.size,
            modified: Timestamp(meta.last_modified.timestamp_micros()),
            tag: meta.e_tag,
        }
    }

    pub async fn put(&self, relative: &str, payload: PutPayload) -> Result<()> {
        let payload = &payload;
        self.written.iter().for_each(|written| written.insert(relative, payload));
        let put = |path| async move { self.objects.put(&path, payload.clone()).await };
        self.retry("write", relative, put)
            .await?
            .map(drop)
            .with_context(|| format!("{} went away while it was being written", self.name))
    }

    /// One attempt to write an object only if it does not exist.
    pub async fn create(&self, relative: &str, payload: PutPayload) -> Result<Creation> {
        match self.objects.put_opts(&self.path(relative)?, payload, PutMode::Create.into()).await {
            Ok(result) => Ok(Creation::Created(result.e_tag)),
            Err(Error::AlreadyExists { .. }) => Ok(Creation::Uncertain),
            Err(error) if failure::is_transient(&error) => Ok(Creation::Uncertain),
            Err(error) => Err(self.failure("write", relative, &error)),
        }
    }

    pub async fn start_multipart(&self, relative: &str) -> Result<Box<dyn MultipartUpload>> {
        let start = |path| async move { self.objects.put_multipart(&path).await };
        self.retry("write", relative, start).await?.with_context(|| self.missing(relative))
    }

    pub async fn delete(&self, relative: &str) -> Result<()> {
        self.retry("delete", relative, |path| async move { self.objects.delete(&path).await }).await.map(drop)
    }
}
