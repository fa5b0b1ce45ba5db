//! One command's world and meter, and the stores and pipeline that are opened with them.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::aws;
use super::options::PipelineOptions;
use super::report::Report;
use crate::delta::{Aws, Location, Storage, Store, Table};
use crate::lookup::{self, Registry};
use crate::meter::{Meter, Prices, Summary};
use crate::pipeline::{Config, Lookups, Pipeline};
use crate::runtime::{World, allocator};
use crate::sink::{Address, Glue, History, Tables};
use crate::source::Source;

pub struct Session {
    pub world: World,
    pub meter: Arc<Meter>,
    started: Instant,
    aws: OnceCell<Aws>,
}

impl Session {
    pub fn new(prices: Option<Prices>) -> Result<Self> {
        aws::refuse_dynamodb_locking()?;
        Ok(Self { meter: Arc::new(Meter::new(prices.unwrap_or_default())), ..Self::to_read()? })
    }

    pub fn to_read() -> Result<Self> {
        Ok(Self { world: World::real()?, meter: Arc::default(), started: Instant::now(), aws: OnceCell::new() })
    }

    /// For another pipeline of this process, with a meter of its own.
    pub fn beside(&self, prices: Option<Prices>) -> Self {
        Self {
            world: self.world.clone(),
            meter: Arc::new(Meter::new(prices.unwrap_or_default())),
            started: self.started,
            aws: OnceCell::new(),
        }
    }

    pub fn summary(&self) -> Summary {
        self.meter.summary(self.started.elapsed().as_secs_f64())
    }

    pub async fn aws(&self) -> &Aws {
        self.aws.get_or_init(aws::load).await
    }

    /// The stores for a table, and for its dead letters if they are elsewhere.
    pub async fn stores(&self, table: &Location, dead_letters: Option<&Location>) -> Result<(Store, Option<Store>)> {
        self.stores_beside(table, dead_letters, false).await
    }

    /// The stores can open others on S3 if they `may_use_s3`.
    async fn stores_beside(
        &self,
        table: &Location,
        dead_letters: Option<&Location>,
        may_use_s3: bool,
    ) -> Result<(Store, Option<Store>)> {
        let on_s3 = may_use_s3 || dead_letters.into_iter().chain([table]).any(Location::is_s3);
        let aws = if on_s3 { Some(self.aws().await.clone()) } else { None };
        let storage = Arc::new(Storage::new(aws, self.meter.clone(), self.world.clone()));
        let elsewhere = match dead_letters {
            Some(location) => Some(storage.open(location).await?),
            None => None,
        };
        Ok((storage.open(table).await?, elsewhere))
    }

    pub async fn open(&self, table: &Address, options: &PipelineOptions, config: &Config) -> Result<Tables> {
        allocator::bound(config.memory.0);
        let mut all = config.selection.options.iter().map(|(_, own)| &**own).chain([&config.table]);
        let has_history_on_s3 = all.any(|own| own.history.as_ref().is_some_and(|history| history.location.is_s3()));
        let (store, elsewhere) =
            self.stores_beside(&table.location, options.dead_letters.as_ref(), has_history_on_s3).await?;
        config.open(table, store, elsewhere).await
    }

    pub async fn pipeline(
        &self,
        config: Config,
        tables: Tables,
        source: Box<dyn Source>,
        options: &PipelineOptions,
        stop: CancellationToken,
    ) -> Result<Pipeline> {
        let documents = match &options.lookup {
            Some(url) => Some(lookup::connect(url, self.world.clone()).await?),
            None => None,
        };
        let registry = options
            .schema_registry
            .as_ref()
            .map(|url| Registry::new(url, self.world.clone()).map(Arc::new))
            .transpose()?;
        let glue = match &options.catalog {
            Some(database) => Some(Glue::new(database, self.aws().await)?),
            None => None,
        };
        Pipeline::new(config, tables, source, Lookups { documents, registry, glue }, self.meter.clone(), stop)
    }

    /// A table's history, with all that has been decided for it.
    pub async fn history(&self, table: &Table) -> Result<Option<Table>> {
        let Some(place) = History::place_of(table) else { return Ok(None) };
        let store = self.stores(&place, None).await?.0;
        if Table::open(store.clone()).await?.version().is_none() {
            return Ok(None);
        }
        Ok(Some(History::of(table, store).await?.table))
    }

    /// Writes `--report`, and gives what it says.
    pub fn finish(self, report: Report) -> Result<Summary> {
        let summary = self.summary();
        report.write(&summary).map(|()| summary)
    }
}
