//! In-memory storage that fails in every way that S3 can, as a seed decides.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::delta::transient;
use crate::model::Timestamp;
use crate::runtime::World;

const MOST_REQUESTS: usize = 200_000;

/// What all of a run's processes share.
#[derive(Debug, Clone)]
pub struct Cloud {
    pub objects: Arc<InMemory>,
    pub world: World,
    /// When each object was written, by the simulation's clock.
    pub written: Arc<Mutex<HashMap<Path, Timestamp>>>,
    /// Every request, in order. Two runs of one seed have the same.
    pub trace: Arc<Mutex<Vec<String>>>,
}

/// One process's connection to the cloud.
#[derive(Debug, Clone)]
pub struct Connection {
    pub cloud: Cloud,
    /// Of a thousand requests, how many meet each kind of fault.
    pub fault_rate: u64,
    /// Cancelled when the process is to die where it stands. `None` for one that never does.
    pub crash: Option<CancellationToken>,
}

impl Connection {
    pub fn chance(&self, per_thousand: u64) -> bool {
        self.cloud.world.random() % 1000 < per_thousand
    }

    pub fn fault(&self) -> bool {
        self.chance(self.fault_rate)
    }

    /// A network's delay, which now and then is a stall or the process's end.
    pub async fn travel(&self) {
        let longest = if self.fault() { 90_000 } else { 40 };
        sleep(Duration::from_millis(self.cloud.world.random() % longest)).await;
        if let Some(crash) = self.crash.as_ref().filter(|_| self.chance(self.fault_rate / 4)) {
            crash.cancel();
            std::future::pending::<()>().await;
        }
    }

    pub async fn request<T>(&self, what: String, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.travel().await;
        self.cloud.trace.lock().unwrap().push(what);
        assert!(self.cloud.trace.lock().unwrap().len() < MOST_REQUESTS, "the writers make no progress");
        if self.fault() {
            return Err(transient("503 Slow Down".into()));
        }
        let outcome = work.await;
        self.travel().await;
        if self.fault() { Err(transient("the reply was lost".into())) } else { outcome }
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("simulated storage")
    }
}

#[async_trait]
impl ObjectStore for Connection {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (objects, target) = (self.cloud.objects.clone(), path.clone());
        self.cloud.written.lock().unwrap().entry(path.clone()).or_insert(self.cloud.world.now());
        let put = async move { objects.put_opts(&target, payload, options).await };
        if self.fault() {
            self.travel().await;
            return Err(Error::AlreadyExists { path: path.to_string(), source: "409, and nothing was written".into() });
        }
        if self.fault() {
            // The client times out, and the request lands long after it has moved on or died.
            let delay = Duration::from_millis(self.cloud.world.random() % 5000);
            tokio::spawn(async move { (sleep(delay).await, put.await) });
            return Err(transient("timed out".into()));
        }
        self.request(format!("PUT {path}"), put).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(format!("GET {path}"), self.cloud.objects.get_opts(path, options)).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, prefix) = (self.clone(), prefix.cloned());
        let listed = async move {
            let written = this.cloud.written.clone();
            let dated = move |meta: ObjectMeta| {
                let time = written
                    .lock()
                    .unwrap()
                    .get(&meta.location)
                    .and_then(|time| chrono::DateTime::from_timestamp_micros(time.0));
                ObjectMeta { last_modified: time.unwrap_or(meta.last_modified), ..meta }
            };
            let list = async { Ok(this.cloud.objects.list(prefix.as_ref()).map_ok(dated)) };
            this.request(format!("LIST {prefix:?}"), list).await
        };
        stream::once(listed).try_flatten().boxed()
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |path: Path| {
            let this = this.clone();
            async move { this.request(format!("DELETE {path}"), this.cloud.objects.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.cloud.objects.put_multipart_opts(path, options).await
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.cloud.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.cloud.objects.copy_opts(from, to, options).await
    }
}
