//! Runs the real pipeline on a table in memory.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use clap::{Args, Command, FromArgMatches};
use object_store::memory::InMemory;
use tokio_util::sync::CancellationToken;

use crate::cli::Ingest;
use crate::delta::{Store, Table};
use crate::meter::{Counts, Meter};
use crate::model::Timestamp;
use crate::pipeline::{Config, Intent, Pipeline};
use crate::runtime::World;
use crate::sink::{Address, Schedule};
use crate::source::Source;
use crate::source::file::Reading;
use crate::source::kinesis::{Record, Sequence, Trigger};

/// Parts an input into messages.
pub const BETWEEN_MESSAGES: &[u8] = b"\n~~\n";

pub struct Job {
    pub address: Address,
    pub config: Config,
    pub reading: Reading,
}

impl Job {
    /// From the words that follow `alluvium ingest -`, with `|` between them.
    pub fn new(words: &str) -> Self {
        let ingest = parse_ingest(["-"].into_iter().chain(words.split('|'))).unwrap();
        let mut config = ingest.config();
        config.table.upkeep = Schedule::OFF;
        Self { config, reading: ingest.pipeline.reading(), address: ingest.table }
    }

    pub async fn run(&self, store: &Store, source: impl Source + 'static, intent: Intent) -> Result<Counts> {
        let (tables, meter) = (self.config.open(&self.address, store.clone(), None).await?, Arc::<Meter>::default());
        let mut pipeline = Pipeline::new(
            self.config.clone(),
            tables,
            Box::new(source),
            Default::default(),
            meter.clone(),
            CancellationToken::new(),
        )?;
        pipeline.run(intent).await.map(|()| meter.summary(0.0).counts)
    }
}

pub fn parse_ingest<'a>(words: impl Iterator<Item = &'a str>) -> Result<Ingest, clap::Error> {
    Ingest::from_arg_matches(
        &Ingest::augment_args(Command::new("ingest").no_binary_name(true)).try_get_matches_from(words)?,
    )
}

/// The input's job, what is done with its rows, and the rest of it. Writing is slow, so most inputs do none.
pub fn choose<'j, 'i>(jobs: &'j [Job], input: &'i [u8]) -> (&'j Job, Intent, &'i [u8]) {
    let (choice, rest) = input.split_first().unwrap_or((&0, &[]));
    (&jobs[usize::from(choice % 16) % jobs.len()], if *choice < 32 { Intent::Land } else { Intent::Rehearse }, rest)
}

/// An input for each of some jobs, which lands its rows.
pub fn for_jobs(jobs: impl IntoIterator<Item = u8>, body: impl AsRef<[u8]>) -> Vec<Vec<u8>> {
    jobs.into_iter().map(|job| [&[job], body.as_ref()].concat()).collect()
}

pub fn with_store(work: impl AsyncFnOnce(Store)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        work(Store::new(Arc::new(InMemory::new()), "t".into(), "t".to_owned(), World::simulated(0, None))).await;
    });
}

pub fn split<'a>(mut rest: &'a [u8], between: &[u8]) -> Vec<&'a [u8]> {
    let mut parts = Vec::new();
    while let Some(at) = memchr::memmem::find(rest, between) {
        parts.push(&rest[..at]);
        rest = &rest[at + between.len()..];
    }
    parts.push(rest);
    parts
}

pub fn stream(messages: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Trigger {
    let record = |(number, data): (usize, Bytes)| Record {
        sequence: Sequence::parse(&number.to_string()).unwrap(),
        arrived: Timestamp(0),
        key: "1".to_owned(),
        data,
    };
    let (mut trigger, messages) =
        (Trigger::default(), messages.into_iter().map(|data| Bytes::copy_from_slice(data.as_ref())));
    trigger.add("stream", "shard", messages.enumerate().map(record).collect());
    trigger
}

pub async fn count_rows(store: &Store) -> Result<u64> {
    let (table, mut rows) = (Table::open(store.clone()).await?, 0);
    if table.version().is_some() {
        let mut scan = table.scan().await?;
        while let Some(batch) = scan.next().await? {
            rows += batch.num_rows() as u64;
        }
    }
    Ok(rows)
}

/// No message may stop the job, and what is said to have landed must be there to read.
pub async fn append(job: &Job, store: &Store, source: impl Source + 'static, intent: Intent) {
    let counts = job.run(store, source, intent).await.unwrap();
    if intent == Intent::Land {
        let letters = count_rows(&store.child("_dead_letters").unwrap()).await.unwrap();
        assert_eq!((count_rows(store).await.unwrap(), letters), (counts.rows, counts.dead_letters));
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 0).unwrap()
}

/// The files under one of the project's folders, by their paths inside it, in order.
pub fn files_under(folder: &str) -> Vec<(String, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let entries = walkdir::WalkDir::new(&folder).sort_by_file_name().into_iter().flatten();
    let read = |path: &Path| Some((path.strip_prefix(&folder).ok()?.to_str()?.to_owned(), std::fs::read(path).ok()?));
    entries.filter_map(|entry| read(entry.path())).collect()
}
