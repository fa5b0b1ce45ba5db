//! The columns that records are decoded into: the table's, the user's, and the inferred ones.

use anyhow::{Result, bail, ensure};

use super::declared::{Rename, declare};
use super::evolve::{evolve, reconcile};
use super::infer::{Inference, MAX_COLUMNS, Powers};
use crate::model::{Column, DELETED, DateOrder, FileLayout, Notes, Partition, RANK_COLUMNS, Type, fold_name};

pub const RESCUED: &str = "_rescued_data";
pub const SOURCE: &str = "_source";
pub const RAW_VALUE: &str = "value";
/// sqs-ingest's column for the day that a message was sent.
pub const DS: &str = "ds";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SchemaChanges {
    /// As `Add`, and types follow their source.
    #[default]
    Follow,
    Add,
    Ignore,
    Reject,
}

impl SchemaChanges {
    /// Whether new fields get columns, and misfits are rescued.
    pub fn adds(self) -> bool {
        matches!(self, Self::Follow | Self::Add)
    }
}

/// What the user's options say of a table's columns.
#[derive(Clone, Default)]
pub struct SchemaSettings {
    pub changes: SchemaChanges,
    /// The columns of `--schema`.
    pub declared: Vec<Column>,
    pub renames: Vec<Rename>,
    pub date_order: Option<DateOrder>,
    /// `--time-unit` speaks for every column.
    pub has_time_unit: bool,
    /// A record is one value, and has no fields.
    pub is_raw: bool,
    pub has_source: bool,
    pub is_keyed: bool,
    pub marks_deletes: bool,
}

#[derive(Clone)]
pub struct Target {
    pub settings: SchemaSettings,
    /// The settled columns, then the inferred ones.
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    /// The table's columns and those that the user has named. Their types change only by a rewrite.
    pub settled: Vec<Column>,
    /// The table's alone.
    stored: Vec<Column>,
    inference: Inference,
    has_rescue_column: bool,
}

impl Target {
    /// `table` is empty for a table that does not exist yet. Its first batch is inferred whatever
    /// the settings say.
    pub fn new(settings: SchemaSettings, table: &[Column], partitions: Vec<Partition>) -> Result<Self> {
        let mut settled = table.to_vec();
        if table.is_empty() {
            settled.clone_from(&settings.declared);
        }
        settings.renames.iter().for_each(|rename| _ = rename.apply(&mut settled));
        declare(&mut settled, &settings.declared, "", false)?;
        if settings.is_raw {
            let kind = add(&mut settled, RAW_VALUE, Type::Binary);
            ensure!(
                matches!(kind, Type::Binary | Type::String),
                "--format raw needs \"{RAW_VALUE}\" to be binary or string, and it is {kind}"
            );
        }
        declare_partitions(&mut settled, &partitions);
        if settings.has_source {
            let kind = add(&mut settled, SOURCE, source_type());
            ensure!(
                kind.to_string() == source_type().to_string(),
                "the table has its own column \"{SOURCE}\"; leave out --metadata"
            );
        }
        if let Some(index) = Column::find(&settled, RESCUED).filter(|_| settings.changes.adds()) {
            ensure!(
                settled[index].kind == Type::String,
                "\"{RESCUED}\" must be a string column; rename it, or use --schema-changes ignore"
            );
        }

        let (stored, inference) = (table.to_vec(), inference(&settled, table, &settings));
        let mut target =
            Self { settings, columns: Vec::new(), partitions, settled, stored, inference, has_rescue_column: false };
        target.refresh();
        Ok(target)
    }

    pub fn may_grow(&self) -> bool {
        self.inference.may_grow()
    }

    pub fn follows(&self) -> bool {
        self.settings.changes == SchemaChanges::Follow
    }

    /// Lets inference see a JSON object. False if the text is anything else. Call [`Self::refresh`] after the last.
    pub fn observe(&mut self, record: &[u8]) -> bool {
        self.observe_in(record, None)
    }

    /// As [`Self::observe`], for a record that may be a file's.
    pub fn observe_in(&mut self, record: &[u8], layout: Option<&FileLayout>) -> bool {
        self.inference.observe(record, layout.and_then(|layout| layout.csv.clone()))
    }

    pub fn infer<'a>(&mut self, records: impl IntoIterator<Item = &'a [u8]>) {
        records.into_iter().for_each(|record| _ = self.observe(record));
        self.refresh();
    }

    /// Whether [`Self::suggest`] would change anything.
    pub fn lacks<'c>(&self, columns: impl Iterator<Item = &'c Column>) -> bool {
        self.evolved(columns) != self.columns
    }

    /// Fixes the types that have been inferred so far.
    pub fn settle(&mut self) {
        self.settled.clone_from(&self.columns);
        self.inference = inference(&self.settled, &self.stored, &self.settings);
    }

    /// Follows one schema of the source's own.
    pub fn suggest<'c>(&mut self, columns: impl Iterator<Item = &'c Column>) {
        let evolved = self.evolved(columns);
        if evolved != self.columns {
            self.columns = evolved;
            self.settle();
            self.refresh();
        }
    }

    fn evolved<'c>(&self, incoming: impl Iterator<Item = &'c Column>) -> Vec<Column> {
        let (mut columns, reserved, powers) =
            (self.columns.clone(), reserved(&self.settings), powers(&self.stored, &self.settings));
        let incoming: Vec<_> = incoming.filter(|column| !reserved.contains(&&*fold_name(&column.name))).collect();
        let mut room = if powers.adds { MAX_COLUMNS.saturating_sub(columns.len()) } else { 0 };
        evolve(&mut columns, &incoming, powers, &mut room);
        if columns.len() > self.columns.len() {
            self.settings.renames.iter().for_each(|rename| _ = rename.apply(&mut columns));
            self.merge_new(&mut columns);
        }
        reconcile(&mut columns, &self.stored, false);
        columns
    }

    /// The table has neither name of a renamed column, and a flush has brought both.
    fn merge_new(&self, columns: &mut Vec<Column>) {
        let new = columns.split_off(self.stored.len());
        columns.extend(super::granted(&new));
    }

    /// A target of the key's columns alone, which refuses whatever does not fit them.
    pub fn of_key(&self, names: &[String]) -> Result<Self> {
        let column = |name: &String| match Column::find(&self.columns, name).map(|index| &self.columns[index]) {
            Some(column) if column.kind.is_primitive() => Ok(column.clone().not_null()),
            Some(column) => bail!("the key's column {name:?} is {}; name plain columns with --key", column.kind),
            None => bail!("the key's column {name:?} is not in the table; check --key"),
        };
        let columns = names.iter().map(column).collect::<Result<Vec<_>>>()?;
        let partitions = self.partitions.iter().filter(|partition| Column::find(&columns, &partition.column).is_some());
        let partitions = partitions.map(|partition| Partition { derivation: None, ..partition.clone() }).collect();
        let settings = SchemaSettings { changes: SchemaChanges::Reject, ..SchemaSettings::default() };
        Self::new(SchemaSettings { has_time_unit: self.settings.has_time_unit, ..settings }, &columns, partitions)
    }

    pub fn add_rescue_column(&mut self) -> Result<()> {
        ensure!(Column::find(&self.columns, RESCUED).is_none(), "\"{RESCUED}\" must be a string column; rename it");
        self.has_rescue_column = true;
        self.refresh();
        Ok(())
    }

    pub fn refresh(&mut self) {
        let derivations = self.partitions.iter().filter_map(|partition| partition.derivation.as_ref());
        let timed: Vec<_> = derivations.map(|derivation| &derivation.of[..]).collect();
        self.columns = self.inference.columns(&timed);
        if let Some(order) = self.settings.date_order {
            for_each_time(&mut self.columns, &self.partitions, |notes| notes.date_order = Some(order));
        }
        let has_rescued = self.follows() && Column::find(&self.stored, RESCUED).is_some();
        reconcile(&mut self.columns, &self.stored, has_rescued);
        if self.has_rescue_column && Column::find(&self.columns, RESCUED).is_none() {
            let mut column = Column::new(RESCUED, Type::String);
            column.notes_mut().is_temporary =
                self.columns.iter().flat_map(Column::walk).any(|column| column.notes.wanted_type.is_some());
            self.columns.push(column);
        }
    }

    /// Gives a new table what it needs to exist even though no record has shown it: its partition
    /// columns, and one column besides. True if that changed anything.
    pub fn complete(&mut self, rows: u64) -> Result<bool> {
        let before = self.columns.len();
        for partition in self.partitions.clone() {
            let from = partition.derivation.as_ref().map(|derivation| &derivation.of[..]);
            let needed = from.unwrap_or(std::slice::from_ref(&partition.column));
            let found = needed.iter().try_fold(&self.columns[..], |columns, name| {
                Some(columns[Column::find(columns, name)?].kind.children())
            });
            if found.is_none() && rows > 0 {
                bail!(
                    "--partition-by needs the field \"{}\", and no record has it; check its spelling, or name it in --schema",
                    needed.join(".")
                );
            }
            match Column::find(&self.columns, &partition.column).map(|index| &self.columns[index].kind) {
                Some(kind) => ensure!(
                    kind.is_primitive(),
                    "cannot partition by \"{}\", which is {kind}; choose a plain value",
                    partition.column
                ),
                None => self.columns.push(Column::new(&partition.column, Type::String)),
            }
        }
        if self.columns.len() <= self.partitions.len() {
            self.has_rescue_column = true;
            self.columns.push(Column::new(RESCUED, Type::String));
        }
        Ok(self.columns.len() != before)
    }
}

/// The names that no field may take.
fn reserved(settings: &SchemaSettings) -> Vec<&'static str> {
    let ranks = RANK_COLUMNS.into_iter().filter(|_| settings.is_keyed);
    [RESCUED]
        .into_iter()
        .chain(settings.has_source.then_some(SOURCE))
        .chain(ranks)
        .chain(settings.marks_deletes.then_some(DELETED))
        .collect()
}

fn powers(stored: &[Column], settings: &SchemaSettings) -> Powers {
    let adds = !settings.is_raw && (settings.changes.adds() || stored.is_empty());
    Powers { adds, follows: adds && settings.changes == SchemaChanges::Follow, settles_units: !settings.has_time_unit }
}

fn inference(settled: &[Column], stored: &[Column], settings: &SchemaSettings) -> Inference {
    let (powers, expected) = (powers(stored, settings), settings.renames.iter().filter_map(Rename::expected));
    let expected = expected.filter(|column| powers.adds && Column::find(settled, &column.name).is_none());
    Inference::new(settled, expected.collect(), &reserved(settings), powers)
}

/// Gives the column's type, which is `kind` if it was missing.
fn add(columns: &mut Vec<Column>, name: &str, kind: Type) -> Type {
    let index = Column::find(columns, name).unwrap_or_else(|| {
        columns.push_mut(Column::new(name, kind)).notes_mut().is_fixed = true;
        columns.len() - 1
    });
    columns[index].kind.clone()
}

/// Changes the notes of every column that is read as a time: by its type, or because a partition is derived from it.
pub fn for_each_time(columns: &mut [Column], partitions: &[Partition], change: impl Fn(&mut Notes)) {
    for column in columns.iter_mut() {
        column.visit(&mut |column| _ = column.kind.is_time().then(|| change(column.notes_mut())));
    }
    for derivation in partitions.iter().filter_map(|partition| partition.derivation.as_ref()) {
        Column::at_mut(columns, &derivation.of).into_iter().for_each(|column| change(column.notes_mut()));
    }
}

/// Adds the columns of the partitions that are derived.
pub fn declare_partitions(columns: &mut Vec<Column>, partitions: &[Partition]) {
    for partition in partitions {
        if let Some(derivation) = &partition.derivation {
            add(columns, &partition.column, derivation.part.column_type());
        }
    }
}

fn source_type() -> Type {
    Type::Struct(vec![
        Column::new("source", Type::String),
        Column::new("position", Type::String),
        Column::new("arrived", Type::Timestamp),
        Column::new("attributes", Type::map(Type::String, Type::String)),
    ])
}
