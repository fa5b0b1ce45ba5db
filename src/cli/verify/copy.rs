//! Reads a database as a mirror's copy does, with the mirror's options, into tables in a temporary folder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use tokio_util::sync::CancellationToken;

use super::Mirrors;
use crate::cli::source::{self, PostgresOptions, folders, open_mongo, open_postgres};
use crate::cli::{Session, exit_on, progress};
use crate::delta::{Location, Table, disk_failure};
use crate::format::Route;
use crate::model::Recipe;
use crate::pipeline::{Config, Intent};
use crate::sink::{Address, Reading};
use crate::source::database::{Database, Mirror, Settings, WholeRead};

/// They are about how changes come, or are for other tables than the mirror.
const NOT_FOR_COPIES: [&str; 6] = ["format", "envelope", "encoding", "history", "snapshots", "decimals"];

pub struct Copy {
    _folder: tempfile::TempDir,
    /// By the mirrors' folders, each with the name of its database table.
    pub tables: BTreeMap<String, (Route, Table)>,
    /// The wanted database tables that have no mirror.
    pub unmirrored: BTreeSet<String>,
    /// How many rows could not be landed.
    pub dead_letters: u64,
    pub reading: Reading,
    /// A mirror that is at this position has all that the copy has.
    pub end: i64,
    pub database: Arc<dyn Database>,
}

fn for_copies(mut recipe: Recipe) -> Recipe {
    recipe.options.retain(|option, _| !NOT_FOR_COPIES.contains(&option.as_str()));
    recipe.options.insert("cdc".to_owned(), vec!["debezium".to_owned()]);
    recipe.tables = recipe.tables.into_iter().map(|(pattern, own)| (pattern, for_copies(own))).collect();
    recipe
}

impl Mirrors {
    pub(super) async fn copy(
        &self,
        source: &source::Address,
        session: &Session,
        stop: &CancellationToken,
    ) -> Result<Copy> {
        let folder = tempfile::tempdir().with_context(disk_failure)?;
        let address =
            Address { location: Location::Folder(folder.path().join("copy-to-compare")), ..self.address.clone() };
        let check = |options: &_| exit_on(crate::cli::PipelineOptions::conflict(options, &address));
        let config: Config = self.options.visiting(&self.options.name, &for_copies(self.recipe.clone()), check)?;
        let place = session.stores(&address.location, None).await?.0;
        let store = |folder: &str| if folder.is_empty() { Ok(place.clone()) } else { place.child(folder) };
        let mut sources = BTreeMap::new();
        for (folder, mirror) in &self.tables {
            Table::create_like(store(folder)?, mirror.existing()?).await?;
            sources.insert(folder.clone(), mirror.existing()?.keying.source.clone());
        }

        let met = Arc::new(Mutex::new((BTreeMap::<String, Route>::new(), BTreeSet::new())));
        let (wanted, noted) = (folders(&address, &config), met.clone());
        let mirrored = move |route: &Route| {
            let (Some(folder), Some(name)) = (wanted(route)?, route.full_name()) else { return Ok(None) };
            let (met, unmirrored) = &mut *noted.lock().unwrap_or_else(PoisonError::into_inner);
            let is_its = |source: &String| name == *source || name.ends_with(&format!(".{source}"));
            if !sources.get(&folder).is_some_and(|source| source.as_ref().is_none_or(is_its)) {
                unmirrored.extend((!folder.is_empty()).then_some(name));
                return Ok(None);
            }
            match met.insert(folder.clone(), route.clone()).filter(|other| other != route) {
                Some(other) => {
                    bail!("the table could be the mirror of {name} or of {}", other.full_name().unwrap_or_default())
                }
                None => Ok(Some(folder)),
            }
        };
        let (read, time) = (Arc::new(WholeRead::new(self.cursor())), session.world.now());
        let settings = Settings {
            folders: Arc::new(mirrored),
            whole_read: Some(read.clone()),
            has_many_tables: address.template.is_some(),
            ..Settings::new(&self.options.name, self.root.store().clone(), session.meter.clone())
        };
        let database: Arc<dyn Database> = match source {
            source::Address::Postgres(address) => {
                Arc::new(open_postgres(address, &PostgresOptions::default(), None, settings, session).await?)
            }
            source::Address::Mongo(url) => open_mongo(url, settings).await?,
            _ => bail!("only a database can be compared with; give a postgres:// or mongodb:// URL"),
        };
        let (before, tables) =
            (session.meter.counts().dead_letters, session.open(&address, &self.options, &config).await?);
        let reader = Box::new(Mirror::new(database.clone()));
        let mut pipeline = session.pipeline(config, tables, reader, &self.options, stop.clone()).await?;
        let words = |counts: crate::meter::Counts| format!("{} rows read", indicatif::HumanCount(counts.rows));
        progress::during(session.meter.clone(), words, pipeline.run(Intent::Land)).await?;

        let ((met, unmirrored), mut tables) =
            (met.lock().unwrap_or_else(PoisonError::into_inner).clone(), BTreeMap::new());
        for (folder, route) in met {
            tables.insert(folder.clone(), (route, Table::open(store(&folder)?).await?));
        }
        let ([position, end], dead_letters) = (read.span(), session.meter.counts().dead_letters - before);
        Ok(Copy {
            _folder: folder,
            tables,
            unmirrored,
            dead_letters,
            reading: Reading { position, time },
            end,
            database,
        })
    }
}
