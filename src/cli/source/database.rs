//! The options of a database as a source, and opening it.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use clap::Args;
use xxhash_rust::xxh3::xxh3_64;

use super::SourceOptions;
use crate::cli::Session;
use crate::format::{DOCUMENT_ID, Pattern, Route};
use crate::pipeline::Config;
use crate::sink;
use crate::source::database::{Database, Folders, Settings};
use crate::source::postgres::{self, Hosts, Iam, Names, Postgres};

/// So that `--flush-messages` makes ranges small too.
const ROW_BYTES: usize = 100;

/// A pipeline that fails and starts again in one process does not copy again.
static THIS_RUN: LazyLock<u64> = LazyLock::new(|| uuid::Uuid::new_v4().as_u64_pair().0);

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Databases")]
pub struct DatabaseOptions {
    /// Copy the tables that match again, such as 'public.orders' or '*'
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub resync: Vec<String>,

    #[command(flatten)]
    pub postgres: PostgresOptions,

    /// Every run has the same options, so a request to copy again is known by its text.
    #[arg(skip)]
    pub is_scheduled: bool,
}

#[derive(Args, Clone, Default)]
pub struct PostgresOptions {
    /// PostgreSQL's replication slot, if you made it yourself [default: made from --name, the
    /// database and the table's path]
    #[arg(long, value_name = "NAME", value_parser = slot)]
    pub slot: Option<String>,

    /// PostgreSQL's publication, if you made it yourself
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub publication: Option<String>,
}

fn is_in_slot_names(sign: char) -> bool {
    sign.is_ascii_lowercase() || sign.is_ascii_digit() || sign == '_'
}

fn slot(text: &str) -> Result<String, String> {
    let is_valid = (1..64).contains(&text.len()) && text.chars().all(is_in_slot_names);
    is_valid.then(|| text.to_owned()).ok_or_else(|| "a slot's name has at most 63 of a-z, 0-9 and _".to_owned())
}

pub fn folders(table: &sink::Address, config: &Config) -> Folders {
    let (selection, template) = (config.selection.clone(), table.template.clone());
    Arc::new(move |route: &Route| {
        selection.check_near_misses(route)?;
        let folder =
            template.as_ref().filter(|_| selection.wants(route)).map(|template| template.fill(route)).transpose();
        let folder = folder.map_err(|why| anyhow!("{}: {why}", route.full_name().unwrap_or_default()))?;
        Ok(selection.wants(route).then(|| folder.unwrap_or_default()))
    })
}

impl SourceOptions {
    pub async fn database_settings(
        &self,
        table: &sink::Address,
        config: &Config,
        session: &Session,
    ) -> Result<Settings> {
        let DatabaseOptions { resync, is_scheduled, .. } = &self.database;
        let resync_id = if *is_scheduled { xxh3_64(resync.join(",").as_bytes()) } else { *THIS_RUN };
        let mut all = config.selection.options.iter().map(|(_, own)| &own.decode).chain([&config.table.decode]);
        let most_rows = config.flush.messages.unwrap_or(usize::MAX);
        let store = table.root(&session.stores(&table.location, None).await?.0, None)?.0;
        Ok(Settings {
            folders: folders(table, config),
            resync: resync.iter().map(|text| Pattern::new(text.trim())).collect(),
            resync_id: if resync.is_empty() { 0 } else { resync_id as i64 },
            drains: self.drain,
            is_sampling: self.is_sampling,
            hides_ids: all.clone().any(|options| options.hash.touches(DOCUMENT_ID)),
            has_rules: all.any(|options| !options.rules.is_empty() || !options.hash.is_empty()),
            has_many_tables: table.template.is_some(),
            flush_interval: config.flush.interval,
            range_bytes: Settings::RANGE_BYTES.min(config.flush.parquet_bytes).min(most_rows.saturating_mul(ROW_BYTES)),
            on_data_loss: config.table.on_data_loss,
            ..Settings::new(&config.table.name, store, session.meter.clone())
        })
    }
}

#[cfg(feature = "mongodb")]
pub async fn open_mongo(url: &str, settings: Settings) -> Result<Arc<dyn Database>> {
    Ok(Arc::new(crate::source::mongo::Mongo::new(url, settings).await?))
}

#[cfg(not(feature = "mongodb"))]
pub async fn open_mongo(_: &str, _: Settings) -> Result<Arc<dyn Database>> {
    anyhow::bail!(
        "this build has no MongoDB driver; build it with the feature mongodb, as scripts/package-lambda --mongodb does"
    )
}

/// An IAM token is made as `role`, if one is given.
pub async fn open_postgres(
    address: &postgres::Address,
    options: &PostgresOptions,
    role: Option<&str>,
    settings: Settings,
    session: &Session,
) -> Result<Postgres> {
    let target = address.resolve(|name| std::env::var(name).ok())?;
    let iam = match target.uses_iam {
        true => {
            let mut sdk = session.aws().await.sdk.clone();
            if role.is_some() {
                sdk = crate::source::aws::configure(&sdk, None, role).await?;
            }
            let credentials =
                sdk.credentials_provider().ok_or_else(|| anyhow!("an IAM token needs AWS credentials"))?;
            Some(Iam { credentials, region: sdk.region().map(ToString::to_string) })
        }
        false => None,
    };
    let hosts = Vec::from_iter(target.hosts.iter().map(ToString::to_string)).join(",");
    let (name, db, pipeline) = (format!("postgres://{hosts}/{}", target.db), target.db.clone(), &settings.pipeline);
    let hash = xxh3_64([pipeline, db.as_str(), settings.store.identity()].join("\0").as_bytes());
    let plain: String = pipeline.to_lowercase().replace(|sign| !is_in_slot_names(sign), "_").chars().take(32).collect();
    let PostgresOptions { slot, publication } = options.clone();
    let names = Names { usual: format!("alluvium_{plain}_{:012x}", hash >> 16), slot, publication };
    Ok(Postgres::new(Arc::new(Hosts::new(target, iam)?), name, db, names, settings))
}
