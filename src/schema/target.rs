//! The columns that records are decoded into: the table's, the user's, and the inferred ones.

use anyhow::{Result, bail, ensure};

use super::infer::{Inference, MAX_COLUMNS};
use crate::model::{Column, Partition, RANK_COLUMNS, Type, fold_name};

pub const RESCUED: &str = "_rescued_data";
pub const SOURCE: &str = "_source";
pub const RAW_VALUE: &str = "value";
/// sqs-ingest's column for the day that a message was sent.
pub const DS: &str = "ds";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SchemaChanges {
    #[default]
    Add,
    Ignore,
    Reject,
}

/// What the user's options say of a table's columns.
#[derive(Clone, Default)]
pub struct SchemaSettings {
    pub changes: SchemaChanges,
    /// The columns of `--schema`.
    pub declared: Vec<Column>,
    /// A record is one value, and has no fields.
    pub is_raw: bool,
    pub has_source: bool,
    pub is_keyed: bool,
}

#[derive(Clone)]
pub struct Target {
    pub settings: SchemaSettings,
    /// The settled columns, then the inferred ones.
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    /// The table's columns and those that the user has named. Their types do not change.
    pub settled: Vec<Column>,
    /// `None` when no column may be added.
    inference: Option<Inference>,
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
        declare(&mut settled, &settings.declared, "")?;
        let mut add = |name: &str, kind: Type| {
            let index = Column::find(&settled, name).unwrap_or_else(|| {
                settled.push(Column::new(name, kind));
                settled.len() - 1
            });
            settled[index].kind.clone()
        };
        if settings.is_raw {
            let kind = add(RAW_VALUE, Type::Binary);
            ensure!(
                matches!(kind, Type::Binary | Type::String),
                "--format raw needs \"{RAW_VALUE}\" to be binary or string, and it is {kind}"
            );
        }
        for partition in &partitions {
            if let Some(derivation) = &partition.derivation {
                add(&partition.column, derivation.part.column_type());
            }
        }
        if settings.has_source {
            let kind = add(SOURCE, source_type());
            ensure!(
                kind.to_string() == source_type().to_string(),
                "the table has its own column \"{SOURCE}\"; leave out --metadata"
            );
        }
        if let Some(index) = Column::find(&settled, RESCUED).filter(|_| settings.changes == SchemaChanges::Add) {
            ensure!(
                settled[index].kind == Type::String,
                "\"{RESCUED}\" must be a string column; rename it, or use --schema-changes ignore"
            );
        }

        let infers = !settings.is_raw && (settings.changes == SchemaChanges::Add || table.is_empty());
        let inference = infers.then(|| inference(&settled, &settings));
        Ok(Self { settings, columns: settled.clone(), partitions, settled, inference, has_rescue_column: false })
    }

    pub fn may_grow(&self) -> bool {
        self.inference.as_ref().is_some_and(|inference| !inference.is_full())
    }

    /// Lets inference see a JSON object. False if the text is anything else. Call [`Self::refresh`] after the last.
    pub fn observe(&mut self, record: &[u8]) -> bool {
        self.inference.as_mut().is_none_or(|inference| inference.observe(record, &self.settled))
    }

    pub fn infer<'a>(&mut self, records: impl IntoIterator<Item = &'a [u8]>) {
        records.into_iter().for_each(|record| _ = self.observe(record));
        self.refresh();
    }

    /// Whether [`Self::suggest`] would add any of the columns.
    pub fn lacks<'c>(&self, mut columns: impl Iterator<Item = &'c Column>) -> bool {
        let is_reserved = |column: &Column| reserved(&self.settings).contains(&&*fold_name(&column.name));
        self.may_grow()
            && columns.any(|column| Column::find(&self.columns, &column.name).is_none() && !is_reserved(column))
    }

    /// Fixes the types that have been inferred so far.
    pub fn settle(&mut self) {
        self.settled.clone_from(&self.columns);
        self.inference = self.inference.take().map(|_| inference(&self.settled, &self.settings));
    }

    /// Adds the columns that it lacks, as far as inference would have.
    pub fn suggest(&mut self, columns: Vec<Column>) {
        let mut names: foldhash::HashSet<_> = self.columns.iter().map(|column| fold_name(&column.name)).collect();
        names.extend(reserved(&self.settings).into_iter().map(str::to_owned));
        let room = if self.inference.is_some() { MAX_COLUMNS.saturating_sub(self.columns.len()) } else { 0 };
        self.columns.extend(columns.into_iter().filter(|column| names.insert(fold_name(&column.name))).take(room));
        self.settle();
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
        Self::new(SchemaSettings { changes: SchemaChanges::Reject, ..SchemaSettings::default() }, &columns, partitions)
    }

    pub fn add_rescue_column(&mut self) -> Result<()> {
        ensure!(Column::find(&self.columns, RESCUED).is_none(), "\"{RESCUED}\" must be a string column; rename it");
        self.has_rescue_column = true;
        self.refresh();
        Ok(())
    }

    pub fn refresh(&mut self) {
        self.columns =
            self.inference.as_ref().map_or_else(|| self.settled.clone(), |inference| inference.columns(&self.settled));
        if self.has_rescue_column && Column::find(&self.columns, RESCUED).is_none() {
            self.columns.push(Column::new(RESCUED, Type::String));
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
    [RESCUED].into_iter().chain(settings.has_source.then_some(SOURCE)).chain(ranks).collect()
}

fn inference(settled: &[Column], settings: &SchemaSettings) -> Inference {
    Inference::new(settled, &reserved(settings))
}

fn source_type() -> Type {
    Type::Struct(vec![
        Column::new("source", Type::String),
        Column::new("position", Type::String),
        Column::new("arrived", Type::Timestamp),
        Column::new("attributes", Type::map(Type::String, Type::String)),
    ])
}

/// Adds what `--schema` names to the table's columns.
fn declare(columns: &mut Vec<Column>, declared: &[Column], path: &str) -> Result<()> {
    for wanted in declared {
        let path = format!("{path}{}", wanted.name);
        match Column::find(columns, &wanted.name) {
            Some(index) => declare_type(&mut columns[index].kind, &wanted.kind, &path)?,
            None => {
                ensure!(
                    wanted.nullable,
                    "cannot add \"{path}\" as NOT NULL to a table that exists; leave NOT NULL out of --schema"
                );
                columns.push(wanted.clone());
            }
        }
    }
    Ok(())
}

fn declare_type(kind: &mut Type, wanted: &Type, path: &str) -> Result<()> {
    match (kind, wanted) {
        (Type::Struct(columns), Type::Struct(declared)) => declare(columns, declared, &format!("{path}.")),
        (kind @ Type::Array(_), Type::Array(_)) | (kind @ Type::Map(_), Type::Map(_)) => {
            let mut pairs = kind.children_mut().iter_mut().zip(wanted.children());
            pairs.try_for_each(|(column, wanted)| declare_type(&mut column.kind, &wanted.kind, path))
        }
        (kind, wanted) if kind == wanted => Ok(()),
        (kind, wanted) => bail!(
            "--schema says \"{path}\" is {wanted}, but the table has it as {kind}; a column's type cannot change, so match it or use a new table"
        ),
    }
}
