//! Opens a location as a store.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use tokio::sync::Mutex;

use super::{Aws, Location, Store, s3};
use crate::meter::Meter;
use crate::runtime::World;

/// What the stores in one bucket share.
#[derive(Clone)]
struct Bucket {
    objects: Arc<dyn ObjectStore>,
    has_answered: Arc<AtomicBool>,
}

impl Bucket {
    fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects, has_answered: Arc::default() }
    }
}

pub struct Storage {
    aws: Option<Aws>,
    meter: Arc<Meter>,
    world: World,
    buckets: Mutex<HashMap<String, Bucket>>,
}

impl Storage {
    pub fn new(aws: Option<Aws>, meter: Arc<Meter>, world: World) -> Self {
        Self { aws, meter, world, buckets: Mutex::default() }
    }

    pub async fn open(self: &Arc<Self>, location: &Location) -> Result<Store> {
        let (Bucket { objects, has_answered }, root) = match location {
            Location::Folder(folder) => {
                let root = resolve(folder).and_then(|path| Ok(Path::from_absolute_path(path)?));
                (Bucket::new(Arc::new(LocalFileSystem::new().with_fsync(true))), root)
            }
            Location::S3 { bucket, prefix } => {
                let mut buckets = self.buckets.lock().await;
                if !buckets.contains_key(bucket) {
                    let aws = self.aws.as_ref().context("AWS is not configured")?;
                    let client = s3::connect(bucket, aws, self.meter.clone()).await;
                    let client = client.with_context(|| format!("cannot open {location}"))?;
                    buckets.insert(bucket.clone(), Bucket::new(client));
                }
                (buckets[bucket].clone(), Path::parse(prefix).map_err(Into::into))
            }
        };
        let root = root.with_context(|| format!("cannot keep a table at {location}"))?;
        let mut store = Store::new(objects, root, location.to_string(), self.world.clone());
        (store.storage, store.has_answered) = (Some(self.clone()), has_answered);
        if !location.is_s3() {
            store.identity = format!("/{}", store.root).into();
        }
        Ok(store)
    }
}

/// The absolute path of a folder that need not exist yet.
fn resolve(folder: &std::path::Path) -> Result<std::path::PathBuf> {
    let absolute = std::path::absolute(folder)?;
    let existing = absolute.ancestors().find(|path| path.exists()).context("no part of the path exists")?;
    ensure!(existing.is_dir(), "{} is a file; name a folder", existing.display());
    Ok(existing.canonicalize()?.join(absolute.strip_prefix(existing)?))
}
