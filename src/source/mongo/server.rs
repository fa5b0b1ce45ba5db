//! A deployment, and what it is asked besides its documents and its changes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::Client;
use mongodb::error::Error;
use mongodb::options::{ClientOptions, ReadPreference, SelectionCriteria};

use super::failure::{NO_SUCH_COLLECTION, code, explain};
use crate::model::{Engine, Timestamp};

const OWN_DATABASES: [&str; 3] = ["admin", "config", "local"];
/// More than one, so that ranges come out alike.
const SAMPLES_A_RANGE: u64 = 8;
const MOST_RANGES: u64 = 10_000;

pub fn position(time: bson::Timestamp) -> i64 {
    i64::from(time.time) << Engine::COUNTER_BITS | i64::from(time.increment.min(i32::MAX as u32))
}

pub fn cluster_time(position: i64) -> bson::Timestamp {
    bson::Timestamp { time: (position >> Engine::COUNTER_BITS) as u32, increment: position as u32 & i32::MAX as u32 }
}

/// To the second.
pub fn time_of(position: i64) -> Timestamp {
    Timestamp((position >> Engine::COUNTER_BITS) * 1_000_000)
}

/// MongoDB's own collections, and those that `$out` and `renameCollection` fill before they rename them.
pub fn is_internal(db: &str, name: &str) -> bool {
    let is_temporary =
        name.starts_with("tmp.agg_out.") || (name.starts_with("tmp") && name.contains(".renameCollection"));
    OWN_DATABASES.contains(&db) || name.starts_with("system.") || is_temporary
}

#[derive(Clone)]
pub struct Server {
    pub client: Client,
    /// Its address, with no secret in it.
    pub name: Arc<str>,
    /// `None` for all of them.
    pub db: Option<String>,
    /// Where documents and changes are read.
    pub reads: SelectionCriteria,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub version: [i32; 3],
    pub is_sharded: bool,
    pub is_documentdb: bool,
}

impl Facts {
    pub fn spells_out_paths(&self) -> bool {
        self.version >= [6, 1, 0] && !self.is_documentdb
    }

    pub fn reads_snapshots(&self, is_capped: bool) -> bool {
        !self.is_documentdb && (!is_capped || self.version >= [8, 0, 0])
    }
}

pub struct Listed {
    pub db: String,
    pub name: String,
    pub uuid: Option<String>,
    /// `collection`, `view` or `timeseries`.
    pub kind: String,
    pub is_capped: bool,
}

fn number(value: Option<&Bson>) -> f64 {
    value.and_then(|it| it.as_f64().or(it.as_i64().map(|it| it as f64)).or(it.as_i32().map(f64::from))).unwrap_or(0.0)
}

impl Server {
    pub async fn new(url: &str) -> Result<Self> {
        let mut options = ClientOptions::parse(url).await.map_err(|error| {
            // The driver's words may quote the URL's user, and that may hold a password.
            let cause = if url.contains('@') { String::new() } else { format!(" ({})", error.kind) };
            anyhow!(
                "the MongoDB URL does not parse or resolve{cause}; write mongodb://USER:PASSWORD@HOST:PORT/DATABASE, with \
                 the password's signs percent-encoded"
            )
        })?;
        options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        options.app_name.get_or_insert_with(|| "alluvium".to_owned());
        let mut hosts = Vec::from_iter(options.hosts.iter().map(ToString::to_string));
        hosts.sort_unstable();
        let db = options.default_database.clone().filter(|db| !OWN_DATABASES.contains(&db.as_str()));
        let name = format!("mongodb://{}/{}", hosts.join(","), db.as_deref().unwrap_or_default()).into();
        let reads = options.selection_criteria.take().unwrap_or(ReadPreference::Primary.into());
        let client = Client::with_options(options).map_err(|error| anyhow!("cannot use {name}: {}", error.kind))?;
        Ok(Self { client, name, db, reads })
    }

    pub fn explain(&self, error: Error) -> anyhow::Error {
        explain(error, &self.name, self.db.as_deref())
    }

    async fn ask(&self, db: &str, command: Document) -> Result<Document> {
        self.client.database(db).run_command(command).await.map_err(|error| self.explain(error))
    }

    async fn all(&self, db: &str, command: Document) -> Result<Vec<Document>, Error> {
        self.client.database(db).run_cursor_command(command).await?.try_collect().await
    }

    pub async fn facts(&self) -> Result<Facts> {
        let (hello, name) = (self.ask("admin", doc! {"isMaster": 1}).await?, &self.name);
        let is_sharded = hello.get_str("msg").is_ok_and(|role| role == "isdbgrid");
        ensure!(
            is_sharded || hello.contains_key("setName"),
            "{name} is a standalone server, which has no change stream; start it with --replSet rs0, and run rs.initiate() once"
        );
        let build = self.ask("admin", doc! {"buildInfo": 1}).await?;
        let part = |index| number(build.get_array("versionArray").ok().and_then(|parts| parts.get(index))) as i32;
        let facts =
            Facts { version: [0, 1, 2].map(part), is_sharded, is_documentdb: !build.contains_key("gitVersion") };
        let [major, minor, _] = facts.version;
        ensure!(
            major >= 6 || facts.is_documentdb,
            "{name} is MongoDB {major}.{minor}, and a mirror needs 6.0 or later"
        );
        Ok(facts)
    }

    /// The position of the primary's last write.
    pub async fn now(&self) -> Result<i64> {
        let reply = self.ask("admin", doc! {"ping": 1}).await?;
        reply
            .get_timestamp("operationTime")
            .map(position)
            .with_context(|| format!("{} tells no cluster time", self.name))
    }

    /// `None` if the user may not know.
    pub async fn replica_set_id(&self) -> Option<String> {
        let reply = self.ask("admin", doc! {"replSetGetConfig": 1}).await.ok()?;
        Some(
            reply
                .get_document("config")
                .ok()?
                .get_document("settings")
                .ok()?
                .get_object_id("replicaSetId")
                .ok()?
                .to_hex(),
        )
    }

    /// How far back a full oplog reaches, at the rate at which it has filled. `None` if the user may not know.
    pub async fn window(&self, now: i64) -> Option<Duration> {
        let first = doc! {"find": "oplog.rs", "sort": {"$natural": 1}, "limit": 1, "projection": {"ts": 1}};
        let first = position(self.all("local", first).await.ok()?.first()?.get_timestamp("ts").ok()?);
        let stats = self.ask("local", doc! {"collStats": "oplog.rs"}).await.ok()?;
        let room = (number(stats.get("maxSize")) / number(stats.get("size")).max(1.0)).clamp(1.0, 1e6);
        Some(time_of(now).since(time_of(first)).max(Duration::from_secs(1)).mul_f64(room))
    }

    pub async fn collections(&self) -> Result<Vec<Listed>> {
        let databases = match &self.db {
            Some(db) => vec![db.clone()],
            None => self.client.list_database_names().await.map_err(|error| self.explain(error))?,
        };
        let mut listed = Vec::new();
        for db in databases.iter().filter(|db| !OWN_DATABASES.contains(&db.as_str())) {
            for found in self.all(db, doc! {"listCollections": 1}).await.map_err(|error| self.explain(error))? {
                let inner = |outer, name| found.get_document(outer).ok()?.get(name);
                let name = found.get_str("name")?.to_owned();
                listed.extend((!is_internal(db, &name)).then(|| Listed {
                    db: db.clone(),
                    name,
                    uuid: inner("info", "uuid").and_then(uuid_text),
                    kind: found.get_str("type").unwrap_or("collection").to_owned(),
                    is_capped: inner("options", "capped").and_then(Bson::as_bool).unwrap_or(false),
                }));
            }
        }
        Ok(listed)
    }

    /// A collection's size, and ids in the index's order that cut it into ranges of about `range_bytes`.
    pub async fn split(&self, db: &str, name: &str, range_bytes: usize) -> Result<(u64, u64, Vec<Document>)> {
        let stats = match self.client.database(db).run_command(doc! {"collStats": name}).await {
            Err(error) if code(&error) == Some(NO_SUCH_COLLECTION) => Document::new(),
            stats => stats.map_err(|error| self.explain(error))?,
        };
        let (bytes, count) = (number(stats.get("size")) as u64, number(stats.get("count")) as u64);
        let (ranges, mut bounds) = ((bytes / range_bytes.max(1) as u64).min(MOST_RANGES).min(count), Vec::new());
        if ranges > 1 {
            let size = (ranges * SAMPLES_A_RANGE).min(count);
            let pipeline =
                [doc! {"$sample": {"size": size as i64}}, doc! {"$project": {"_id": 1}}, doc! {"$sort": {"_id": 1}}];
            let sample = doc! {"aggregate": name, "pipeline": pipeline.to_vec(), "cursor": {}, "allowDiskUse": true};
            let ids = self.all(db, sample).await.map_err(|error| self.explain(error))?;
            bounds.extend(ids.into_iter().step_by((size / ranges) as usize).skip(1));
        }
        Ok((bytes, bytes / count.max(1), bounds))
    }
}

pub fn uuid_text(value: &Bson) -> Option<String> {
    let Bson::Binary(binary) = value else { return None };
    Some(uuid::Uuid::from_slice(&binary.bytes).ok()?.to_string())
}
