//! Objects as input: listing them, and reading one version of one in ranges.

use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::{Error, GetOptions, GetRange};

use super::{Store, StoredObject};

/// Why an object cannot be read, however often it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Gone,
    Replaced,
    Archived,
    /// Its key is one that the client would refuse, or take for another.
    Misnamed,
}

impl Store {
    /// Those under a folder of this store, in order, from after a path on. A failure may pass.
    pub fn objects(&self, folder: &str, after: Option<&str>) -> Result<BoxStream<'_, Result<StoredObject, Error>>> {
        let folder = self.path(folder)?;
        let listed = match after {
            Some(after) => self.objects.list_with_offset(Some(&folder), &self.path(after)?),
            None => self.objects.list(Some(&folder)),
        };
        Ok(listed.map_ok(|meta| self.object(meta)).boxed())
    }

    /// Whether a folder has any object. It waits out the failures that may pass.
    pub async fn has_objects(&self, folder: &str) -> Result<bool> {
        let first = |path| async move { self.objects.list(Some(&path)).try_next().await };
        Ok(self.retry("list", folder, first).await?.flatten().is_some())
    }

    /// Some bytes of an object, if it has this tag, or all if `range` is `None`.
    pub async fn read_object(
        &self,
        relative: &str,
        (tag, version): (Option<&str>, Option<&str>),
        range: Option<Range<u64>>,
    ) -> Result<Result<(StoredObject, Bytes), Unreadable>> {
        if relative.starts_with('/') || self.path(relative).is_err() {
            return Ok(Err(Unreadable::Misnamed));
        }
        let range = &range;
        let get = |path| async move {
            let (if_match, version) = (tag.map(str::to_owned), version.map(str::to_owned));
            let options =
                GetOptions { if_match, version, range: range.clone().map(GetRange::Bounded), ..GetOptions::default() };
            match self.objects.get_opts(&path, options).await {
                Ok(found) => Ok(Ok((
                    StoredObject { path: relative.to_owned(), ..self.object(found.meta.clone()) },
                    found.bytes().await?,
                ))),
                Err(Error::Precondition { .. }) => Ok(Err(Unreadable::Replaced)),
                Err(error) if error.to_string().contains("InvalidRange") => Ok(Err(Unreadable::Replaced)),
                Err(error) if error.to_string().contains("InvalidObjectState") => Ok(Err(Unreadable::Archived)),
                Err(error) if error.to_string().contains("NoSuchBucket") => Ok(Err(Unreadable::Gone)),
                Err(error) => Err(error),
            }
        };
        Ok(self.retry("read", relative, get).await?.unwrap_or(Err(Unreadable::Gone)))
    }
}
