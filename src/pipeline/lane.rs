//! One table as a pipeline sees it: its settings, its positions, and what decoding must know of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::{Config, Period};
use crate::decode::change::Destination;
use crate::decode::{Cdc, Options, SchemaChanges, Target};
use crate::meter::Meter;
use crate::record::{AppId, Column, Partition, Positions, RoutedField, SourceId, Style, Timestamp, Type, fold_names};
use crate::source::Source;
use crate::table::{Chore, Definition, Keys, Pool, Store, Table};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The pipeline's one table.
    Only,
    /// One of many. Its positions only filter replays.
    Routed,
    /// It holds the positions of many, and decides the dead letters that belong to none.
    Root,
}

pub struct Lane {
    pub table: Table,
    pub role: Role,
    pub config: Arc<Config>,
    pub keys: Keys,
    /// The table's positions as the source knows them. A commit is made only if they still hold.
    pub seen: Positions,
    /// The positions by which a routed table's messages are left out.
    pub covered: Positions,
    /// A routed table's folder, under which the root records how far it has come.
    pub folder: Option<Arc<str>>,
    /// The warnings that the user has had.
    warned: BTreeSet<String>,
}

impl Lane {
    pub fn new(table: Table, role: Role, config: Arc<Config>, pool: &Arc<Pool>) -> Self {
        let keys = Keys::new(table.store(), config.keys, pool.clone());
        Self {
            table,
            role,
            config,
            keys,
            seen: Positions::new(),
            covered: Positions::new(),
            folder: None,
            warned: BTreeSet::new(),
        }
    }

    pub async fn align(&mut self, source: &dyn Source, root: &Positions) -> Result<()> {
        self.check_not_behind(root).await?;
        self.seen = self.table.positions().clone();
        self.covered = source.verify(&self.seen, root).await?;
        Ok(())
    }

    /// The `txn` actions by which the root knows a routed table: a hash of its id, and its version.
    fn ids_in_root(&self) -> Option<[AppId; 2]> {
        let (pipeline, folder) = (Arc::<str>::from(&*self.config.name), self.folder.as_ref()?);
        let id = |field| AppId::Source(pipeline.clone(), SourceId::Routed(folder.clone(), field));
        Some([RoutedField::Id, RoutedField::Version].map(id))
    }

    fn state(&self) -> Option<[i64; 2]> {
        Some([xxh3_64(self.table.definition()?.id().as_bytes()) as i64, self.table.version()?.0 as i64])
    }

    /// What the root is to record of this table.
    pub fn entry_in_root(&self) -> Positions {
        self.ids_in_root().into_iter().flatten().zip(self.state().into_iter().flatten()).collect()
    }

    /// Whether this is the table that the root knows, with all of its versions. `None` if the root knows none.
    pub fn matches_root(&self, root: &Positions) -> Option<bool> {
        let [id, version] = self.ids_in_root()?.map(|id| root.get(&id).copied());
        let (id, version) = id.zip(version)?;
        Some(self.state().is_some_and(|[own_id, own_version]| own_id == id && own_version >= version))
    }

    /// Reading resumes from the root, so what a routed table has lost is not read again.
    async fn check_not_behind(&mut self, root: &Positions) -> Result<()> {
        if self.matches_root(root) == Some(false) {
            self.table.refresh().await?;
        }
        if self.matches_root(root) != Some(false) {
            return Ok(());
        }
        let what = format!(
            "{} has been deleted, replaced or put back to an earlier state, and its rows will not be read again; \
             restore it, or delete the _pipelines table as well to read the source from its start",
            self.table.name()
        );
        self.config.on_data_loss.report(&what, "go on with only its new rows")
    }

    /// Fails if the options and the table cannot go together.
    pub fn destination(&self) -> Result<Destination> {
        let (config, layout) = (&self.config, self.table.layout().filter(|_| self.role != Role::Root));
        let is_ours = layout.is_none_or(|definition| definition.is_ours());
        let partitions = match layout {
            Some(definition) => self.check_key(definition).and_then(|()| self.partitions(definition)),
            None => Ok(config.partition_by.clone()),
        };
        Ok(Destination {
            options: self.options(),
            changes: config.schema_changes.unwrap_or(if is_ours { SchemaChanges::Add } else { SchemaChanges::Ignore }),
            columns: layout.map(|definition| definition.columns.clone()).unwrap_or_default(),
            partitions: partitions.with_context(|| self.refusal())?,
            keying: self.table.definition().map(|definition| definition.keying.clone()).unwrap_or_default(),
            is_ours,
            shares_options: self.role != Role::Only,
            latest_arrival: Keys::latest_arrival(&self.table),
        })
    }

    /// A blank table keeps the types that it was given, for a redrive that does not repeat them.
    fn options(&self) -> Arc<Options> {
        let mut options = self.config.decode.clone();
        let blank = self.table.definition().filter(|_| self.table.layout().is_none());
        for column in blank.iter().flat_map(|blank| &blank.columns).filter(|column| !column.name.starts_with('_')) {
            if Column::find(&options.schema, &column.name).is_none() {
                Arc::make_mut(&mut options).schema.push(column.clone());
            }
        }
        options
    }

    pub fn announce_upkeep(&self) {
        let (upkeep, name) = (&self.config.upkeep, self.table.name());
        if upkeep.optimize == Period::Usual && upkeep.period(Chore::Optimize, &self.table).is_none() {
            tracing::info!(
                "upkeep is off, since another engine made {name}; --optimize-every and --vacuum-every turn it on"
            );
        }
    }

    pub fn refusal(&self) -> String {
        format!("cannot write to {}", self.table.name())
    }

    /// The columns to append into, before any record has been seen.
    pub fn target(&self) -> Result<Target> {
        let Destination { options, changes, columns, partitions, .. } = self.destination()?;
        Target::new(options, changes, &columns, partitions).with_context(|| self.refusal())
    }

    fn check_key(&self, definition: &Definition) -> Result<()> {
        let (options, keying) = (&self.config.decode, &definition.keying);
        if !options.is_keyed() {
            let option = if keying.style == Some(Style::Rows) { "--key" } else { "--cdc debezium" };
            ensure!(
                keying.key.is_empty(),
                "it has one row for each {:?}, and appending would double them; pass {option}",
                keying.key
            );
            return Ok(());
        }
        ensure!(
            options.cdc != Cdc::Off || matches!(keying.style, None | Some(Style::Rows)),
            "it mirrors a database; pass --cdc debezium"
        );
        definition.check_upsertable()?;
        if self.role == Role::Only && !options.key.is_empty() {
            ensure!(
                keying.key.is_empty() || fold_names(&keying.key) == fold_names(&options.key),
                "its key is {:?}, and --key says otherwise; match it, or use a new table",
                keying.key
            );
            if let Some(name) = options.key.iter().find(|name| Column::find(&definition.columns, name).is_none()) {
                bail!("the key's column {name:?} is not in the table; check --key");
            }
        }
        Ok(())
    }

    /// An existing table's partitioning, with any derivations that the user gives for it.
    fn partitions(&self, definition: &Definition) -> Result<Vec<Partition>> {
        let (mut partitions, wanted) = (definition.partitions.clone(), &self.config.partition_by);
        let column = |partition: &Partition| Column::find(&definition.columns, &partition.column);
        let agree = |(has, wanted): (&Partition, &Partition)| {
            column(has) == column(wanted)
                && (wanted.derivation.is_none() || has.derivation.is_none() || has.derivation == wanted.derivation)
        };
        if partitions.len() == wanted.len() && partitions.iter().zip(wanted).all(agree) {
            for (partition, wanted) in partitions.iter_mut().zip(wanted) {
                partition.derivation = partition.derivation.take().or_else(|| wanted.derivation.clone());
            }
        } else if !wanted.is_empty() && self.role == Role::Only {
            let names: Vec<_> = partitions.iter().map(|partition| partition.column.as_str()).collect();
            bail!(
                "its partition columns are {names:?}, and --partition-by says otherwise; leave the option out, or use a new table"
            );
        }
        Ok(partitions)
    }

    /// Tells the meter of a commit. `happened` is when the database made its last change.
    pub fn report(&self, meter: &Meter, rows: u64, happened: Option<Timestamp>) {
        let now = self.table.store().world.now();
        meter.update(|health| {
            let freshness = health.tables.entry(self.table.name().to_owned()).or_default();
            freshness.last_row = (rows > 0).then_some(now).or(freshness.last_row);
            freshness.delay = happened.map(|happened| now.since(happened)).or(freshness.delay);
        });
    }

    /// Each warning is given once.
    pub fn warn(&mut self, words: String) {
        if self.warned.len() < 1000 && !self.warned.contains(&words) {
            tracing::warn!("{words}");
            self.warned.insert(words);
        }
    }

    pub fn warn_of_ignored(&mut self, fields: BTreeSet<String>) {
        for field in fields {
            self.warn(format!(
                "the field {field:?} is not a column of {}, and is left out; use --schema-changes add to keep it",
                self.table.name()
            ));
        }
    }

    pub fn warn_of_trino(&mut self, letters: &Store) {
        let (table, name) = (self.table.store().identity(), self.table.name());
        if !self.table.is_written_by_trino() {
            return;
        }
        let mut warnings = Vec::new();
        if letters.identity().strip_prefix(table).is_some_and(|rest| rest.starts_with('/')) {
            warnings.push(format!(
                "Trino has written to {name}, and its vacuum would delete the dead letters in {}; \
                 keep them outside the table with --dead-letters",
                letters.name()
            ));
        }
        let key = self.table.definition().into_iter().flat_map(|table| {
            table.keying.key.iter().filter_map(|name| Some(&table.columns[Column::find(&table.columns, name)?]))
        });
        warnings.extend(key.filter(|column| column.kind == Type::Timestamp).map(|column| {
            format!(
                "Trino has written to {name}, and rounds times to milliseconds in the files that it rewrites, so a change \
                 may not find its row by {:?}; compact with `alluvium optimize` instead",
                column.name
            )
        }));
        warnings.into_iter().for_each(|words| self.warn(words));
    }
}
