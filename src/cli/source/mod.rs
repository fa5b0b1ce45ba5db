//! A source's address and options, and opening it.

mod database;
mod kafka;
mod kinesis;
mod objects;
mod sqs;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;

use self::database::DatabaseOptions;
pub use self::database::{PostgresOptions, folders, open_mongo, open_postgres};
use self::kafka::KafkaOptions;
use self::kinesis::KinesisOptions;
pub use self::objects::object_settings;
use self::sqs::SqsOptions;
use super::values::{share, size, text_file, time};
use super::{PipelineOptions, Session};
use crate::delta::mistyped_url;
use crate::model::{AppId, CLOCK_MARGIN, Format, SourceId, Timestamp};
use crate::pipeline::Config;
use crate::sink::Tables;
use crate::source::database::Mirror;
use crate::source::file::objects::{Objects, Prefix, Settings};
use crate::source::file::{Files, Glob, Input, ParquetPipe, Pipe};
use crate::source::{self, Beginning, KafkaAddress, Landed, Source};

#[derive(Clone)]
pub enum Address {
    Path(PathBuf),
    Objects(Prefix),
    Sqs(source::sqs::Address),
    Kinesis(Vec<source::kinesis::Address>),
    Kafka(KafkaAddress),
    Postgres(source::postgres::Address),
    /// Its URL.
    Mongo(String),
}

impl Address {
    pub fn parse(text: OsString) -> Result<Self, String> {
        let lossy = text.to_string_lossy();
        if let Some(streams) = source::kinesis::Address::parse_list(&lossy) {
            return streams.map(Self::Kinesis);
        }
        if let Some(topics) = KafkaAddress::parse(&lossy) {
            return topics.map(Self::Kafka);
        }
        if let Some(prefix) = Prefix::parse(&lossy) {
            return prefix.map(Self::Objects);
        }
        if let Some(server) = source::postgres::Address::parse(&lossy) {
            return server.map(Self::Postgres);
        }
        if let Some((scheme, rest)) = lossy.split_once("://")
            && ["mongodb", "mongodb+srv"].contains(&&*scheme.to_lowercase())
        {
            return Ok(Self::Mongo(format!("{}://{rest}", scheme.to_lowercase())));
        }
        match source::sqs::Address::parse(&lossy) {
            Some(queue) => queue.map(Self::Sqs),
            None if lossy.contains("://") => {
                Err("a source is a file, a folder, - for standard input, s3://BUCKET/PREFIX, sqs://NAME, kinesis://NAME, kafka://BROKER/TOPIC, postgres://USER@HOST/DATABASE or mongodb://HOST/DATABASE".to_owned())
            }
            None if let Some((scheme, rest)) = mistyped_url(&lossy).filter(|_| !Path::new(&text).exists()) => {
    Err(format!("did you mean {scheme}://{rest}?"))
}
None => Ok(Self::Path(text.into())),
        }
    }

    /// Whether it has positions, and fetches ahead.
    fn has_shards(&self) -> bool {
        matches!(self, Self::Kinesis(_) | Self::Kafka(_))
    }

    pub fn is_database(&self) -> bool {
        matches!(self, Self::Postgres(_) | Self::Mongo(_))
    }

    /// Whether what is read from it cannot be read again.
    pub fn is_pipe(&self) -> bool {
        let is_special = |path: &Path| path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        matches!(self, Self::Path(path) if path == Path::new("-") || is_special(path))
    }

    pub fn is_stream(&self) -> bool {
        !matches!(self, Self::Path(_))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Queues and streams")]
pub struct SourceOptions {
    /// Stop once caught up. Files always do
    #[arg(long)]
    pub drain: bool,

    /// The queue's messages are S3's notifications: land the objects that they name
    #[arg(long)]
    pub objects: bool,

    /// Where a stream starts when the table holds no position: earliest, latest, a time, or @FILE
    /// with the last position that has landed for each shard or partition [default: earliest]
    #[arg(long, value_name = "START", value_parser = beginning)]
    from: Option<Beginning>,

    /// Stop at a stream's messages that arrived after this
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,

    /// How much of a stream is fetched ahead of the commit. 0 fetches in turn [default: half of
    /// the memory, or with a key a quarter]
    #[arg(long, value_name = "SIZE", value_parser = size_or_zero)]
    prefetch: Option<usize>,

    /// Stop, and acknowledge nothing, when more of a flush of 100 messages or more is dead-lettered
    /// or rescued
    #[arg(long, default_value = "50%", value_name = "SHARE", value_parser = share)]
    pub max_bad_share: f64,

    /// Read the source as this IAM role. The table is still written as yourself
    #[arg(long, value_name = "ARN", value_parser = role)]
    pub assume_role: Option<String>,

    /// It is read for `--dry-run`, and must be left as it was found.
    #[arg(skip)]
    is_sampling: bool,

    #[command(flatten)]
    sqs: SqsOptions,

    #[command(flatten)]
    kinesis: KinesisOptions,

    #[command(flatten)]
    pub kafka: KafkaOptions,

    #[command(flatten)]
    pub database: DatabaseOptions,
}

fn beginning(text: &str) -> Result<Beginning, String> {
    match (text, text.strip_prefix('@')) {
        ("earliest", _) => Ok(Beginning::Earliest),
        ("latest", _) => Ok(Beginning::Latest),
        (_, Some(path)) => Ok(Beginning::Landed(Arc::new(Landed::parse(&text_file(path)?)?))),
        _ => match time(text).map_err(|cure| format!("use earliest, latest or @FILE, or {cure}"))? {
            // It would be stored, and everything up to it skipped for good.
            start if start.before(CLOCK_MARGIN).0 > chrono::Utc::now().timestamp_micros() => {
                Err("that time has not come yet; correct it, or use latest".to_owned())
            }
            start => Ok(Beginning::Time(start)),
        },
    }
}

fn size_or_zero(text: &str) -> Result<usize, String> {
    if text.trim() == "0" { Ok(0) } else { size(text) }
}

fn role(text: &str) -> Result<String, String> {
    (text.starts_with("arn:") && text.contains(":role/"))
        .then(|| text.to_owned())
        .ok_or_else(|| "write arn:aws:iam::ACCOUNT:role/NAME".to_owned())
}

impl SourceOptions {
    pub fn only_sample(&mut self) {
        (self.is_sampling, self.drain) = (true, true);
    }

    fn beginning(&self, streams: usize) -> Result<Beginning> {
        if let Some(Beginning::Landed(landed)) = &self.from {
            ensure!(
                streams == 1 || landed.names_its_streams(),
                "with several streams or topics, the file of --from must be {{\"NAME\": {{...}}}}"
            );
        }
        Ok(self.from.clone().unwrap_or_default())
    }

    /// Options that cannot be used together, if any were.
    pub fn conflict_among(
        &self,
        address: &Address,
        table: &crate::sink::Address,
        pipeline: &PipelineOptions,
    ) -> Option<&'static str> {
        let has_topic = table.template.as_ref().is_some_and(|template| template.needs_topics());
        let topic = has_topic.then_some("a database has no topics; write {table} in the path");
        let of_database = pipeline.conflict_with_database().or(topic).filter(|_| address.is_database());
        let has_files = self.objects || matches!(address, Address::Path(_) | Address::Objects(_));
        let is_of_files = matches!(pipeline.reading().format, Some(Format::Csv | Format::Parquet)) && !has_files;
        let of_files = is_of_files.then_some(
            "--format csv and parquet are for files and objects; if the messages name objects, pass --objects",
        );
        let has_key =
            matches!(address, Address::Mongo(_)) && pipeline.written.0.values("key").iter().any(|it| it != "_id");
        let of_database = of_database.or(has_key.then_some("a collection's key is its _id; leave out --key"));
        of_database.or(of_files).or(pipeline.conflict(table)).or(self.conflict(address))
    }

    /// Options that this source has no use for, and would seem to have obeyed.
    fn conflict(&self, address: &Address) -> Option<&'static str> {
        let has_bounds = self.from.is_some() || self.until.is_some();
        let has_one_topic = matches!(address, Address::Kafka(address) if address.single_topic().is_some());
        let postgres = &self.database.postgres;
        let conflicts = [
            (
                self.objects && !matches!(address, Address::Sqs(_)),
                "--objects is for a queue of S3's notifications; leave it out",
            ),
            (has_bounds && !address.has_shards(), "--from and --until are for Kinesis and Kafka; leave them out"),
            (
                !self.database.resync.is_empty() && !address.is_database(),
                "--resync is for a database as the source; leave it out",
            ),
            (
                (postgres.slot.is_some() || postgres.publication.is_some()) && !matches!(address, Address::Postgres(_)),
                "--slot and --publication are for PostgreSQL as the source; leave them out",
            ),
            (
                self.kafka.app_id.is_some() && !has_one_topic,
                "--app-id keeps offsets without their topic, so it is for exactly one Kafka topic",
            ),
        ];
        conflicts.into_iter().find_map(|(holds, words)| holds.then_some(words))
    }

    /// Whether the source ends by itself.
    pub fn ends(&self, address: &Address) -> bool {
        !address.is_stream() || self.drain || self.until.is_some()
    }

    /// Reading a stream from its start would double the rows that something else has landed from it.
    pub async fn check_beginning(&self, address: &Address, tables: &Tables) -> Result<()> {
        let (root, is_appending) = (tables.root(), !tables.options().decode.is_keyed());
        let has_positions = root.positions().keys().any(|id| match id {
            AppId::Source(_, source) => !matches!(source, SourceId::File(..) | SourceId::Routed(..) | SourceId::Ledger),
            AppId::Plain(name) => {
                name.rsplit_once('-').is_some_and(|(app_id, _)| Some(app_id) == self.kafka.app_id.as_deref())
            }
            _ => false,
        });
        ensure!(
            !(address.has_shards()
                && self.from.is_none()
                && is_appending
                && !has_positions
                && root.has_files().await?),
            "{} has rows and no positions, so it is not known where to start; pass --from earliest, latest, a time, or @FILE",
            root.name()
        );
        Ok(())
    }

    /// Takes the source's share out of the pipeline's memory.
    pub async fn open(
        &self,
        address: &Address,
        (table, options): (&crate::sink::Address, &PipelineOptions),
        config: &mut Config,
        session: &Session,
    ) -> Result<Box<dyn Source>> {
        let spare = config.memory.spare();
        let prefetch = self.prefetch.unwrap_or(spare / if config.table.decode.is_keyed() { 4 } else { 2 });
        if address.has_shards() {
            ensure!(
                prefetch <= spare / 10 * 9,
                "--prefetch leaves too little of --memory; it can be at most {}MiB",
                (spare / 10 * 9) >> 20
            );
            config.memory.0 -= prefetch;
            config.flush.interval = config.flush.interval.min(self.kinesis.max_fetch_time.unwrap_or(Duration::MAX));
        }
        let (reading, world, role) = (options.reading(), session.world.clone(), self.assume_role.as_deref());
        Ok(match address {
            Address::Path(path) if address.is_pipe() => {
                match (reading.format, (path != Path::new("-")).then(|| path.clone())) {
                    (Some(Format::Parquet), path) => Box::new(ParquetPipe::new(path, world)),
                    (_, path) => Box::new(Pipe::new(path, &reading, world)),
                }
            }
            Address::Path(path) => {
                let (root, glob) = match path.to_str().filter(|_| !path.exists()).map(Glob::split) {
                    Some((folder, glob @ Some(_))) => {
                        (PathBuf::from(if folder.is_empty() { "." } else { folder }), glob)
                    }
                    _ => (path.clone(), None),
                };
                root.metadata().map_err(|error| anyhow!("cannot read {}: {error}; check the path", root.display()))?;
                let store = table.root(&session.stores(&table.location, None).await?.0, None)?.0;
                let input = Input { root, glob, pipeline: config.table.name.as_str().into(), reading };
                Box::new(Files::new(input, store, session.meter.clone()))
            }
            Address::Objects(prefix) => {
                let period = (!self.drain).then_some(config.flush.interval.max(Duration::from_millis(100)));
                let settings = object_settings(table, options, config, role, session).await?;
                Box::new(Objects::new(
                    Settings { prefix: Some(prefix.clone()), is_announced: false, period, ..settings },
                    None,
                ))
            }
            Address::Sqs(address) if self.objects => {
                let queue = Box::new(self.queue(address, config, session).await?);
                Box::new(Objects::new(object_settings(table, options, config, role, session).await?, Some(queue)))
            }
            Address::Kinesis(streams) => Box::new(self.kinesis(streams, config, prefetch, session).await?),
            Address::Kafka(topics) => self.kafka(topics, table, config, prefetch, session).await?,
            Address::Postgres(address) => {
                let settings = self.database_settings(table, config, session).await?;
                let names = &self.database.postgres;
                Box::new(Mirror::new(Arc::new(open_postgres(address, names, role, settings, session).await?)))
            }
            Address::Mongo(url) => {
                let settings = self.database_settings(table, config, session).await?;
                Box::new(Mirror::new(open_mongo(url, settings).await?))
            }
            Address::Sqs(address) => Box::new(self.queue(address, config, session).await?),
        })
    }
}
