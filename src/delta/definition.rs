//! What a table is, apart from its files: protocol, columns, partitioning and properties.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::RecordBatch;
use arrow_schema::Field;

use super::log::actions::{FileFormat, Metadata};
use super::log::{Protocol, notes, schema};
use crate::model::{Column, Derivation, Hashed, Keying, Partition, Recipe, Type, fold_name};
use crate::runtime::World;

/// The version of everything that Alluvium stores beyond plain Delta. See docs/internals/format.md.
const FORMAT_VERSION: u32 = 2;
/// What does not parse cannot say which format it is in.
pub const DAMAGED_OR_LATER: &str = "is damaged and must be restored, or needs a later Alluvium";
const FORMAT_PROPERTY: &str = "alluvium.formatVersion";
const ADOPTED_PROPERTY: &str = "alluvium.adopted";
const DERIVED_PROPERTY: &str = "alluvium.derivedPartitions";
const FORMER_PROPERTY: &str = "alluvium.formerPartitions";
const KEYING_PROPERTY: &str = "alluvium.keying";
const NOTES_PROPERTY: &str = "alluvium.columns";
const RECIPES_PROPERTY: &str = "alluvium.pipelines";
const BLANK_PROPERTY: &str = "alluvium.blank";
const VECTORS_PROPERTY: &str = "delta.enableDeletionVectors";
const FEED_PROPERTY: &str = "delta.enableChangeDataFeed";
const HASHED_PROPERTY: &str = "alluvium.hashed";
/// The columns that readers of the feed add.
const FEED_COLUMNS: [&str; 3] = ["_change_type", "_commit_version", "_commit_timestamp"];
const DEFAULT_CHECKPOINT_INTERVAL: u64 = 100;
const MAPPING_MODE: &str = "delta.columnMapping.mode";
const MAPPING_ID: &str = "delta.columnMapping.id";
const MAPPING_NAME: &str = "delta.columnMapping.physicalName";
const MAPPING_MAX_ID: &str = "delta.columnMapping.maxColumnId";
pub const PARQUET_FIELD_ID: &str = parquet::arrow::PARQUET_FIELD_ID_META_KEY;

#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    pub(super) protocol: Protocol,
    pub(super) metadata: Metadata,
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    pub keying: Keying,
    pub hashed: Hashed,
    /// By pipeline.
    pub recipes: BTreeMap<String, Recipe>,
}

/// A folded path, with the names that its columns have now.
fn present_path(columns: &[Column], path: &str) -> String {
    let steps = Vec::from_iter(path.split('.').map(str::to_owned));
    let name = |at: usize| Column::at(columns, &steps[..=at]).map_or(steps[at].clone(), |it| fold_name(it.field()));
    Vec::from_iter((0..steps.len()).map(name)).join(".")
}

impl Definition {
    pub(super) fn new(protocol: Protocol, metadata: Metadata) -> Result<Self> {
        protocol.check_readable()?;
        ensure!(!metadata.schema_string.is_empty(), "it has no schema yet; let the engine that made it write first");
        let (mut columns, stored) = (schema::parse(&metadata.schema_string)?, metadata.property(NOTES_PROPERTY));
        notes::attach(&mut columns, stored, is_ours(&metadata))
            .with_context(|| format!("its property {NOTES_PROPERTY} {DAMAGED_OR_LATER}"))?;
        let derived: BTreeMap<String, Derivation> = parsed(&metadata, DERIVED_PROPERTY)?;
        for derivation in derived.values().filter(|_| stored.is_none()) {
            Column::at_mut(&mut columns, &derivation.of).into_iter().for_each(|it| it.notes_mut().reads_micros = true);
        }
        let partition = |name: &String| {
            let index = Column::find(&columns, name)
                .with_context(|| format!("its partition column {name:?} is not in its schema"))?;
            Ok(Partition { column: columns[index].name.clone(), derivation: derived.get(name).cloned() })
        };
        let partitions = metadata.partition_columns.iter().map(partition).collect::<Result<_>>()?;
        let (keying, recipes) = (parsed(&metadata, KEYING_PROPERTY)?, parsed(&metadata, RECIPES_PROPERTY)?);
        let hashed = parsed(&metadata, HASHED_PROPERTY)?;
        Ok(Self { protocol, metadata, columns, partitions, keying, hashed, recipes })
    }

    /// A new table, at the lowest protocol that its columns allow.
    pub fn create(columns: &[Column], partitions: &[Partition], world: &World) -> Result<Self> {
        let configuration = BTreeMap::from([(FORMAT_PROPERTY.to_owned(), Some(FORMAT_VERSION.to_string()))]);
        let metadata = Metadata {
            id: world.uuid().to_string(),
            name: None,
            description: None,
            format: FileFormat { provider: "parquet".to_owned(), options: BTreeMap::new() },
            schema_string: String::new(),
            partition_columns: Vec::new(),
            configuration,
            created_time: Some(world.now().millis()),
        };
        Self {
            protocol: Protocol::LOWEST,
            metadata,
            columns: Vec::new(),
            partitions: Vec::new(),
            keying: Keying::default(),
            hashed: Hashed::default(),
            recipes: BTreeMap::new(),
        }
        .with_layout(columns, partitions, world)
    }

    /// For files that are all written anew.
    pub fn with_layout(mut self, columns: &[Column], partitions: &[Partition], world: &World) -> Result<Self> {
        let name = |partition: &Partition| {
            Column::find(columns, &partition.column).map_or(&partition.column, |index| &columns[index].name).clone()
        };
        let derived: BTreeMap<_, _> =
            partitions.iter().filter_map(|partition| Some((name(partition), partition.derivation.as_ref()?))).collect();
        if !self.partitions.is_empty() && self.partitions != partitions {
            let mut former: BTreeSet<Vec<String>> = parsed(&self.metadata, FORMER_PROPERTY)?;
            former.insert(self.partitions.iter().map(|partition| fold_name(&partition.column)).collect());
            self.set(FORMER_PROPERTY, serde_json::to_string(&former)?);
        }
        self.metadata.configuration.remove(DERIVED_PROPERTY);
        if !derived.is_empty() {
            self.set(DERIVED_PROPERTY, serde_json::to_string(&derived)?);
        }
        self.metadata.partition_columns = partitions.iter().map(name).collect();
        // A renamed column holds hashes under its new name too.
        let mut hashed = self.hashed.clone();
        for path in &self.hashed.fields {
            hashed.fields.extend(Some(present_path(columns, path)).filter(|it| !hashed.fields.contains(it)));
        }
        if hashed != self.hashed {
            self = self.with_hashed(hashed)?;
        }
        self.redefined(columns, world)
    }

    /// Whether it had these partition columns before a rewrite.
    pub fn was_partitioned_by(&self, partitions: &[Partition]) -> Result<bool> {
        let former: BTreeSet<Vec<String>> = parsed(&self.metadata, FORMER_PROPERTY)?;
        Ok(former.contains(&Vec::from_iter(partitions.iter().map(|partition| fold_name(&partition.column)))))
    }

    /// This table once it has grown to `columns`.
    pub fn with_columns(&self, columns: &[Column], world: &World) -> Result<Self> {
        if columns == self.columns { Ok(self.clone()) } else { self.redefined(columns, world) }
    }

    fn redefined(&self, columns: &[Column], world: &World) -> Result<Self> {
        let (mut columns, mut metadata) = (columns.to_vec(), self.metadata.clone());
        if self.is_mapped() {
            let used =
                columns.iter().flat_map(Column::walk).filter_map(|column| column.metadata.get(MAPPING_ID)?.as_i64());
            let mut last_id =
                used.chain(metadata.property(MAPPING_MAX_ID).and_then(|id| id.parse().ok())).max().unwrap_or(0);
            assign_physical_names(&mut columns, &mut last_id, world);
            metadata.configuration.insert(MAPPING_MAX_ID.to_owned(), Some(last_id.to_string()));
        }
        metadata.schema_string = schema::to_json(&columns).to_string();
        metadata.configuration.insert(NOTES_PROPERTY.to_owned(), Some(notes::to_json(&columns)?));
        let has_ntz = columns.iter().flat_map(Column::walk).any(|column| column.kind == Type::TimestampNtz);
        Self::new(if has_ntz { self.protocol.with("timestampNtz") } else { self.protocol.clone() }, metadata)
    }

    /// A table that exists only to hold positions. Its first rows choose its columns anew.
    pub(super) fn blank(columns: &[Column], world: &World) -> Result<Self> {
        let placeholder = [Column::new("_rescued_data", Type::String)];
        let mut blank = Self::create(if columns.is_empty() { &placeholder } else { columns }, &[], world)?;
        blank.set(BLANK_PROPERTY, "true".to_owned());
        Ok(blank)
    }

    pub fn is_blank(&self) -> bool {
        self.metadata.is_on(BLANK_PROPERTY)
    }

    /// A new table that takes over a blank one's identity, if there is one.
    pub(super) fn in_place_of(mut self, blank: Option<&Arc<Self>>) -> Self {
        if let Some(blank) = blank {
            let mut configuration = blank.metadata.configuration.clone();
            configuration.retain(|name, _| name != BLANK_PROPERTY && name != NOTES_PROPERTY);
            (self.recipes, self.hashed) = (blank.recipes.clone(), blank.hashed.clone());
            self.metadata.configuration.append(&mut configuration);
            (self.metadata.id, self.keying) = (blank.metadata.id.clone(), blank.keying.clone());
            if blank.protocol != Protocol::LOWEST {
                let needs_ntz = self.protocol.has("timestampNtz");
                self.protocol = if needs_ntz { blank.protocol.with("timestampNtz") } else { blank.protocol.clone() };
            }
        }
        self
    }

    fn set(&mut self, property: &str, value: String) {
        self.metadata.configuration.insert(property.to_owned(), Some(value));
    }

    pub fn with_keying(mut self, keying: Keying) -> Result<Self> {
        self.set(KEYING_PROPERTY, serde_json::to_string(&keying)?);
        Ok(Self { keying, ..self })
    }

    pub fn with_recipe(mut self, pipeline: &str, recipe: Recipe) -> Result<Self> {
        self.recipes.insert(pipeline.to_owned(), recipe);
        self.set(RECIPES_PROPERTY, serde_json::to_string(&self.recipes)?);
        Ok(self)
    }

    /// Whether a column wants what only a rewrite can give.
    pub fn awaits_rewrite(&self) -> bool {
        self.columns.iter().flat_map(Column::walk).any(|column| column.notes.awaits_rewrite())
    }

    pub fn with_deletion_vectors(mut self) -> Self {
        self.set(VECTORS_PROPERTY, "true".to_owned());
        Self { protocol: self.protocol.with("deletionVectors"), ..self }
    }

    pub fn has_deletion_vectors(&self) -> bool {
        self.protocol.has("deletionVectors") && self.metadata.is_on(VECTORS_PROPERTY)
    }

    pub fn with_change_feed(mut self, is_on: bool) -> Self {
        self.set(FEED_PROPERTY, is_on.to_string());
        Self { protocol: if is_on { self.protocol.with_change_feed() } else { self.protocol }, ..self }
    }

    pub fn has_change_feed(&self) -> bool {
        self.metadata.is_on(FEED_PROPERTY)
    }

    /// Fails if its readers could not tell one of the table's columns from their own.
    pub fn check_change_feed(&self) -> Result<()> {
        let taken = FEED_COLUMNS.iter().find(|name| Column::find(&self.columns, name).is_some());
        match taken.filter(|_| self.has_change_feed()) {
            Some(name) => bail!(
                "the change feed needs the name {name:?}; leave that field out with --drop, or pass --change-feed off"
            ),
            None => Ok(()),
        }
    }

    /// What the feed's files are written with.
    pub(super) fn of_change_files(&self) -> Self {
        let mut definition = self.clone();
        definition.columns.push(Column::new(FEED_COLUMNS[0], Type::String));
        definition
    }

    /// Whether a field lands in a column that is hashed, under any of its names.
    pub fn holds_hashes(&self, path: &str) -> bool {
        self.hashed.fields.contains(&present_path(&self.columns, path))
    }

    pub fn with_hashed(mut self, hashed: Hashed) -> Result<Self> {
        self.set(HASHED_PROPERTY, serde_json::to_string(&hashed)?);
        Ok(Self { hashed, ..self })
    }

    /// An earlier one's metadata. A protocol never falls, and a column's id is never used again.
    pub(super) fn put_back_to(&self, earlier: &Self) -> Result<Self> {
        let mut restored = Self::new(self.protocol.clone(), earlier.metadata.clone())?;
        if let Some(id) = self.metadata.property(MAPPING_MAX_ID) {
            restored.set(MAPPING_MAX_ID, id.to_owned());
        }
        Ok(restored)
    }

    pub fn check_upsertable(&self) -> Result<()> {
        ensure!(
            !self.metadata.is_on("delta.appendOnly"),
            "it uses the Delta feature appendOnly, which upserts cannot honour; set delta.appendOnly to false, or use another table"
        );
        Ok(())
    }

    /// How long a replaced file is kept.
    pub(super) fn file_retention(&self) -> Result<Duration> {
        Ok(self.metadata.interval("delta.deletedFileRetentionDuration")?.unwrap_or(Duration::from_secs(7 * 86_400)))
    }

    pub fn checkpoint_interval(&self) -> u64 {
        let interval = self.metadata.property("delta.checkpointInterval").and_then(|text| text.trim().parse().ok());
        interval.filter(|interval| *interval > 0).unwrap_or(DEFAULT_CHECKPOINT_INTERVAL)
    }

    pub fn id(&self) -> &str {
        &self.metadata.id
    }

    /// Whether Alluvium made the table.
    pub fn is_ours(&self) -> bool {
        is_ours(&self.metadata)
    }

    /// Whether it was written before tables remembered their pipelines' options.
    pub fn predates_recipes(&self) -> bool {
        self.is_in_format_1() || (self.is_ours() && !self.is_blank() && self.recipes.is_empty())
    }

    pub fn is_in_format_1(&self) -> bool {
        self.metadata.property(FORMAT_PROPERTY) == Some("1")
    }

    /// With the format's version, so that an earlier Alluvium refuses the table instead of missing its positions.
    pub(super) fn in_current_format(&self) -> Cow<'_, Self> {
        let (stored, current) = (self.metadata.property(FORMAT_PROPERTY), FORMAT_VERSION.to_string());
        if stored == Some(&current) {
            return Cow::Borrowed(self);
        }
        let mut migrated = self.clone();
        if stored.is_none() {
            migrated.set(ADOPTED_PROPERTY, "true".to_owned());
        }
        migrated.set(FORMAT_PROPERTY, current);
        Cow::Owned(migrated)
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if let Some(version) = self.metadata.property(FORMAT_PROPERTY) {
            ensure!(
                version.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION),
                "a later Alluvium wrote it (format {version}); upgrade this one"
            );
        }
        self.protocol.check_writable(&self.metadata, &self.columns)
    }

    /// Whether files written for one are right for the other.
    pub fn same_layout(&self, other: &Self) -> bool {
        self.columns == other.columns
            && self.partitions == other.partitions
            && self.is_mapped() == other.is_mapped()
            && self.is_blank() == other.is_blank()
            && self.keying == other.keying
            && self.hashed == other.hashed
            && self.has_change_feed() == other.has_change_feed()
    }

    fn is_mapped(&self) -> bool {
        let mode = self.metadata.property(MAPPING_MODE);
        self.protocol.has("columnMapping") && mode.is_some_and(|mode| !mode.eq_ignore_ascii_case("none"))
    }

    /// In column mapping's `name` mode, a file's field ids mean nothing.
    pub(super) fn is_mapped_by_id(&self) -> bool {
        self.metadata.property(MAPPING_MODE).is_some_and(|mode| mode.eq_ignore_ascii_case("id"))
    }

    /// The column's name in files, statistics and partition values.
    pub(super) fn physical_name<'c>(&self, column: &'c Column) -> &'c str {
        column
            .metadata
            .get(MAPPING_NAME)
            .and_then(|name| name.as_str())
            .filter(|_| self.is_mapped())
            .unwrap_or(&column.name)
    }

    /// Whether any column, at any depth, has this name.
    pub(super) fn has_name(&self, name: &str) -> bool {
        self.columns.iter().flat_map(Column::walk).any(|column| column.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn field_id(&self, column: &Column) -> Option<String> {
        column.metadata.get(MAPPING_ID).filter(|_| self.is_mapped()).map(ToString::to_string)
    }

    pub(super) fn physical_field(&self, column: &Column) -> Field {
        let kind = column.kind.arrow_type(&|inner| self.physical_field(inner));
        let id: HashMap<_, _> = self.field_id(column).map(|id| (PARQUET_FIELD_ID.to_owned(), id)).into_iter().collect();
        Field::new(self.physical_name(column), kind, column.nullable).with_metadata(id)
    }

    pub(super) fn is_partition(&self, column: &Column) -> bool {
        self.partitions.iter().any(|partition| partition.column == column.name)
    }

    /// The indices of the partition columns, in the order of the partitioning.
    pub(super) fn partition_indices(&self) -> Vec<usize> {
        self.partitions.iter().filter_map(|partition| Column::find(&self.columns, &partition.column)).collect()
    }

    /// The columns that files hold.
    pub(super) fn data_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| self.is_stored(column))
    }

    /// Rows of all columns, less those that files do not hold.
    pub(super) fn stored_of(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let stored: Vec<_> = (0..self.columns.len()).filter(|index| self.is_stored(&self.columns[*index])).collect();
        Ok(rows.project(&stored)?)
    }

    fn is_stored(&self, column: &Column) -> bool {
        !self.is_partition(column) && column.kind != Type::Void
    }
}

fn is_ours(metadata: &Metadata) -> bool {
    metadata.property(FORMAT_PROPERTY).is_some() && !metadata.is_on(ADOPTED_PROPERTY)
}

fn parsed<T: Default + serde::de::DeserializeOwned>(metadata: &Metadata, property: &str) -> Result<T> {
    let value = metadata.property(property).map(serde_json::from_str).transpose();
    Ok(value.with_context(|| format!("its property {property} {DAMAGED_OR_LATER}"))?.unwrap_or_default())
}

fn assign_physical_names(columns: &mut [Column], last_id: &mut i64, world: &World) {
    fn inside(kind: &mut Type, last_id: &mut i64, world: &World) {
        match kind {
            Type::Struct(columns) => assign_physical_names(columns, last_id, world),
            other => other.children_mut().iter_mut().for_each(|child| inside(&mut child.kind, last_id, world)),
        }
    }
    for column in columns {
        if !column.metadata.contains_key(MAPPING_ID) {
            *last_id += 1;
            column.metadata.insert(MAPPING_ID.to_owned(), (*last_id).into());
            column.metadata.insert(MAPPING_NAME.to_owned(), format!("col-{}", world.uuid()).into());
        }
        inside(&mut column.kind, last_id, world);
    }
}

impl Definition {
    /// What `basis` becomes with these columns. `partitions` are for a table that has no layout yet.
    pub fn grown(
        basis: Option<&Arc<Self>>,
        columns: &[Column],
        partitions: &[Partition],
        world: &World,
    ) -> Result<Arc<Self>> {
        Ok(match basis.filter(|basis| !basis.is_blank()) {
            Some(layout) if layout.columns == columns => layout.clone(),
            Some(layout) => Arc::new(layout.with_columns(columns, world)?),
            None => Arc::new(Self::create(columns, partitions, world)?.in_place_of(basis)),
        })
    }

    /// For a commit with no rows. If there is no table yet, it is made blank.
    pub fn or_blank(basis: Option<&Arc<Self>>, columns: &[Column], world: &World) -> Result<Arc<Self>> {
        basis.cloned().map_or_else(|| Self::blank(columns, world).map(Arc::new), Ok)
    }
}
