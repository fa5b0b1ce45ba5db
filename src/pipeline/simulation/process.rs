//! A process that runs the real pipeline, and is started again each time that it dies.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::queue::{FakeQueue, Messages};
use super::shards::Shards;
use super::store::{Cloud, Connection};
use super::stream::Stream;
use super::{objects, postgres};
use crate::delta::Store;
use crate::format::{self, Pattern};
use crate::model::{OnDataLoss, Partition, Timestamp};
use crate::pipeline::{Cadence, Config, FlushPolicy, Intent, Memory, Pipeline, Selection};
use crate::runtime::World;
use crate::schema::SchemaChanges;
use crate::sink::{DeletionVectors, KeySettings, Period, Schedule, TableOptions};
use crate::source::sqs::{self, Ending, Sqs};
use crate::source::{Pipelines, Redrive, Source, kinesis};

const LIVES_A_HALVING: u64 = 20;

#[derive(Clone)]
pub enum Job {
    Stream(Arc<Vec<String>>),
    Pipe(Arc<Vec<String>>),
    Queue(Arc<Mutex<Messages>>),
    Kinesis(Arc<Mutex<Shards>>, kinesis::Settings),
    /// All that a Kinesis stream has, as a Lambda trigger gives it until an invocation succeeds.
    Trigger(Arc<Mutex<Shards>>),
    Redrive,
    /// Those of a queue's notifications, or of a listing.
    Objects(Option<Arc<Mutex<Messages>>>),
    Postgres(Arc<Mutex<postgres::Model>>),
}

#[derive(Clone)]
pub struct Process {
    pub name: String,
    pub job: Job,
    pub changes: SchemaChanges,
    pub partition_by: Vec<Partition>,
    pub fault_rate: u64,
    pub upkeep: Schedule,
    pub decode: format::Options,
    /// The table's path, of which only the placeholders matter.
    pub address: &'static str,
    pub deletion_vectors: Option<DeletionVectors>,
    /// A pattern for the tables that are left out.
    pub exclude: Option<&'static str>,
}

impl Connection {
    pub fn store(&self) -> Store {
        Store::new(Arc::new(self.clone()), "table".into(), "table".to_owned(), self.cloud.world.clone())
    }
}

/// A daily vacuum, and half of the time a compaction every few commits.
pub fn upkeep(world: &World) -> Schedule {
    let optimize = if world.random().is_multiple_of(2) { Period::Every(Duration::from_secs(2)) } else { Period::Off };
    Schedule { optimize, ..Schedule::default() }
}

fn sqs(messages: &Arc<Mutex<Messages>>, connection: &Connection) -> Box<dyn Source> {
    let world = &connection.cloud.world;
    let mut settings = sqs::Settings::new(Duration::from_secs(1), 1 << 20);
    (settings.ending, settings.is_fifo) = (Ending::Drained, messages.lock().unwrap().is_fifo);
    settings.visibility = Duration::from_secs([1, 5, 60, 1000][world.random() as usize % 4]);
    let queue = FakeQueue { messages: messages.clone(), connection: connection.clone() };
    Box::new(Sqs::new(
        Arc::new(queue),
        if settings.is_fifo { "sqs://queue.fifo" } else { "sqs://queue" },
        settings,
        world.clone(),
        Arc::default(),
    ))
}

impl Process {
    pub fn plain(job: Job) -> Self {
        Self {
            name: "default".to_owned(),
            job,
            changes: SchemaChanges::Add,
            partition_by: Vec::new(),
            fault_rate: 0,
            upkeep: Schedule::OFF,
            decode: format::Options::default(),
            address: "table",
            deletion_vectors: None,
            exclude: None,
        }
    }

    pub async fn run(self, cloud: Cloud) {
        for life in 0.. {
            // A redrive starts over after each crash, and at a steady rate of them might never end.
            let fault_rate = self.fault_rate >> (life / LIVES_A_HALVING).min(63);
            // A pipe's messages land once only within one run.
            let crash = CancellationToken::new();
            let mortal = (!matches!(self.job, Job::Pipe(_))).then(|| crash.clone());
            let connection = Connection { cloud: cloud.clone(), fault_rate, crash: mortal };
            tokio::select! {
                biased;
                () = crash.cancelled() => {}
                outcome = self.run_once(&connection) => match outcome {
                    // What a dead worker held shows again only later.
                    Ok(()) if matches!(&self.job, Job::Queue(messages) | Job::Objects(Some(messages)) if !messages.lock().unwrap().is_empty()) => {}
                    Ok(()) => return,
                    // Giving up on a store that has never answered is the one failure that is right.
                    Err(error) => assert!(format!("{error:#}").contains("the endpoint"), "{error:#}"),
                }
            }
        }
    }

    pub async fn run_once(&self, connection: &Connection) -> Result<()> {
        let world = &connection.cloud.world;
        let config = Config {
            table: TableOptions {
                name: self.name.clone(),
                decode: Arc::new(self.decode.clone()),
                schema_changes: Some(self.changes),
                partition_by: self.partition_by.clone(),
                keys: KeySettings {
                    deletion_vectors: self.deletion_vectors,
                    delete_retention: Duration::from_secs(30 * 86_400),
                    is_visiting: false,
                    on_data_loss: OnDataLoss::Fail,
                },
                change_feed: self.decode.keeps_history.then_some(true),
                history: self.decode.keeps_history.then(|| "history".parse().unwrap()),
                upkeep: self.upkeep,
                max_bad_share: None,
                recipe: Default::default(),
                is_passing: false,
                reconfigures: false,
                rewrites: true,
                on_data_loss: OnDataLoss::Fail,
            },
            flush: FlushPolicy {
                interval: Duration::from_millis(100 + world.random() % 1500),
                parquet_bytes: if connection.chance(200) { 500 } else { 1 << 20 },
                messages: connection.chance(500).then(|| 1 + world.random() as usize % 12),
                cadence: Cadence::Continuous,
            },

            selection: Selection {
                exclude: self.exclude.into_iter().map(Pattern::new).collect(),
                ..Selection::default()
            },
            memory: Memory(Memory::LEAST),
        };

        let tables = config.open(&self.address.parse().unwrap(), connection.store(), None).await?;
        let source: Box<dyn Source> = match &self.job {
            Job::Stream(messages) => Box::new(Stream::new(Some(&self.name), messages.clone(), world.clone())),
            Job::Pipe(messages) => Box::new(Stream::new(None, messages.clone(), world.clone())),
            Job::Queue(messages) => sqs(messages, connection),
            Job::Objects(messages) => {
                let announcer = messages.as_ref().map(|messages| sqs(messages, connection));
                Box::new(objects::source(&self.name, announcer, connection, tables.root().store().clone()))
            }
            Job::Kinesis(shards, settings) => {
                Box::new(super::kinesis::source(shards, settings.clone(), connection).await?)
            }
            Job::Trigger(shards) => Box::new(shards.lock().unwrap().trigger()),
            Job::Postgres(model) => {
                Box::new(postgres::source(model, connection, &config, tables.root().store().clone()))
            }
            Job::Redrive => Box::new(Redrive::new(
                &tables,
                Timestamp(i64::MIN)..=Timestamp(i64::MAX),
                Pipelines::AllBut(Vec::new()),
            )),
        };
        Pipeline::new(config, tables, source, Default::default(), Arc::default(), CancellationToken::new())?
            .run(Intent::Land)
            .await
    }
}
