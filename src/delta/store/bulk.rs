//! What upkeep asks of a store: all of its objects, many deletes, and large uploads.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{Error, ObjectStoreExt};

use super::{Store, StoredObject};
use crate::delta::disk_failure;

/// Each part is a billed request, and one is in memory at a time.
const PART_BYTES: u64 = 16 << 20;
/// The most that one DeleteObjects takes.
const DELETED_AT_ONCE: usize = 1000;

impl Store {
    /// Shows `add` every object, in no order.
    pub async fn fold_all<T: Default + Send>(&self, add: impl Fn(&mut T, StoredObject) + Sync) -> Result<T> {
        let add = &add;
        let list = |path| async move {
            let (mut objects, mut all) = (self.objects.list(Some(&path)), T::default());
            while let Some(meta) = objects.try_next().await? {
                add(&mut all, self.object(meta));
            }
            self.staged().into_iter().for_each(|object| add(&mut all, object));
            Ok(all)
        };
        Ok(self.retry("list", "", list).await?.unwrap_or_default())
    }

    /// The names of the folders just inside one.
    pub async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let listed = self
            .retry("list", folder, |path| async move { self.objects.list_with_delimiter(Some(&path)).await })
            .await?;
        Ok(listed
            .iter()
            .flat_map(|listed| &listed.common_prefixes)
            .filter_map(|path| Some(path.filename()?.to_owned()))
            .collect())
    }

    /// In order, a request's worth at a time.
    pub async fn delete_all(&self, objects: &[StoredObject]) -> Result<()> {
        for objects in objects.chunks(DELETED_AT_ONCE) {
            let mut paths = Vec::new();
            for object in objects {
                if !self.delete_if_staged(object)? {
                    paths.push(self.path(&object.path)?);
                }
            }
            let paths = &paths;
            let delete = |_| async move {
                let mut outcomes = self.objects.delete_stream(stream::iter(paths.clone()).map(Ok).boxed());
                while let Some(outcome) = outcomes.next().await {
                    outcome
                        .map(drop)
                        .or_else(|error| if matches!(error, Error::NotFound { .. }) { Ok(()) } else { Err(error) })?;
                }
                Ok(())
            };
            self.retry("delete", &objects[0].path, delete).await?;
        }
        Ok(())
    }

    pub async fn put_file(&self, relative: &str, file: File) -> Result<()> {
        let (size, file) = (file.metadata().with_context(disk_failure)?.len(), Arc::new(file));
        let read = |start: u64| {
            let file = file.clone();
            self.world.compute(move || {
                let mut part = vec![0; (size - start).min(PART_BYTES) as usize];
                file.read_exact_at(&mut part, start).with_context(disk_failure).map(|()| part)
            })
        };
        if size <= PART_BYTES {
            return self.put(relative, read(0).await?.into()).await;
        }
        let upload = |path| async move {
            let mut upload = self.objects.put_multipart(&path).await?;
            let parts = async {
                for start in (0..size).step_by(PART_BYTES as usize) {
                    let part =
                        read(start).await.map_err(|error| Error::Generic { store: "disk", source: error.into() })?;
                    upload.put_part(part.into()).await?;
                }
                upload.complete().await
            };
            let outcome = parts.await;
            if outcome.is_err() {
                // Parts that are left behind are billed. If this fails too, a lifecycle rule takes them.
                let _ = upload.abort().await;
            }
            outcome
        };
        self.retry("write", relative, upload).await?.map(drop).with_context(|| self.missing(relative))
    }
}
