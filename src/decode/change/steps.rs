//! One table's changes, each as a step that the fold can take: a key, and what to do with it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use foldhash::HashMap;

use super::debezium::DELETED_FLAG;
use super::keying::keying;
use super::keys::{abandoned_key, read};
use super::mongo;
use super::values::Spellings;
use super::{Body, Change, Verb};
use crate::decode::json::{self, Certainty, Extras, Refusal, Rows};
use crate::decode::{Cdc, Options, SchemaChanges, Target, time};
use crate::record::{
    Column, Format, KeyHash, Keying, Order, Partition, RANK_COLUMNS, Rank, Style, TimeUnit, Type, fold_name, fold_names,
};

/// A table, as far as decoding is concerned.
#[derive(Clone)]
pub struct Destination {
    pub options: Arc<Options>,
    pub changes: SchemaChanges,
    /// Empty for a table that is still to be made.
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    pub keying: Keying,
    /// Its columns' types came from the user or from the database.
    pub is_ours: bool,
    /// The options are for many tables, and hold for this one only where it has the fields.
    pub shares_options: bool,
    pub latest_arrival: Option<i64>,
}

#[derive(Clone)]
pub(super) enum Action {
    Put(Bytes),
    /// A row that lacks these columns.
    Complete(Bytes, Vec<String>, Verb),
    Patch,
    Delete,
    Truncate,
    Skip,
    Refuse(String),
}

pub(super) struct Step {
    pub action: Action,
    pub key: Option<usize>,
}

pub struct Steps {
    pub(super) changes: Vec<Change>,
    pub(super) steps: Vec<Step>,
    pub(super) table: Destination,
    pub(super) target: Target,
    /// How many of the changes came from messages. The rest follow from those.
    pub(super) given: usize,
    pub keys: Vec<KeyHash>,
    /// What the user is to be warned of about the events' values.
    pub(super) notice: Option<String>,
}

impl Destination {
    /// Whether the change's message should have the table's key. Only a transport with topics has keys.
    pub(super) fn expects_key(&self, change: &Change) -> bool {
        self.keying.sent
            && change.route.topic.is_some()
            && fold_names(&self.options.key) != fold_names(&self.keying.key)
    }

    fn spellings(&self) -> Spellings<'_> {
        let (options, columns) = (&self.options, self.columns.iter());
        let declared = columns.clone().filter(|_| self.is_ours).chain(&options.schema).collect();
        Spellings::new(columns.chain(&options.schema).collect(), declared, options.decimals)
    }
}

impl Steps {
    pub fn new(mut changes: Vec<Change>, mut table: Destination) -> Result<Self> {
        // This writer's clock may be behind the last one's.
        let mut last = table.latest_arrival.unwrap_or(i64::MIN);
        for change in changes.iter_mut().filter(|change| change.order == Order::Kept) {
            last = Rank::writer_arrival(change.rank.arrival.max(last.saturating_add(1)));
            change.rank.arrival = last;
        }
        if table.options.is_keyed() {
            table.keying = keying(&changes, &table);
        }
        let is_transformed = |name: &&String| table.options.cdc != Cdc::Off && table.options.rules.writes(name);
        if let Some(name) = table.keying.key.iter().find(is_transformed) {
            bail!(
                "--transform sets {name:?}, which is in the key, so later changes would not find their rows; set another column"
            );
        }
        if let Some(name) = table.keying.key.iter().find(|name| table.options.drop.touches(name)) {
            bail!(
                "--drop takes out {name:?}, which is in the key and so must be stored; leave it in, or name other columns with --key"
            );
        }
        let has_own_key = !table.options.key.is_empty() && (!table.shares_options || table.options.has_own_key);
        ensure!(
            table.keying.style != Some(Style::Documents) || !has_own_key || table.options.key == [mongo::ID],
            "MongoDB's deletes and partial updates name their documents only by _id; leave out --key"
        );
        let needed = table.options.rules.reads(&table.options.drop);
        ensure!(
            table.keying.style != Some(Style::Documents) || needed.is_empty(),
            "an expression reads {:?}, which --drop keeps out of the table, so it could not be worked out again for \
             MongoDB's partial updates; leave out the one or the other",
            needed.spelled()
        );
        let given = changes.len();
        if !table.options.key.is_empty() {
            changes.extend(
                changes.iter().filter_map(|change| abandoned_key(change, &table.keying.key)).collect::<Vec<_>>(),
            );
        }
        let mut spellings = table.spellings();
        let (actions, keys): (Vec<_>, Vec<_>) =
            changes.iter().map(|change| read(change, &table, &mut spellings)).unzip();
        let steps: Vec<_> = actions.into_iter().map(|action| Step { action, key: None }).collect();
        let (target, notice) = (target(&changes, &steps, &keys, &table)?, spellings.notice());
        let mut this = Self { changes, steps, table, target, given, keys: Vec::new(), notice };
        this.hash(&keys)?;
        this.steps[given..].iter_mut().filter(|step| step.key.is_none()).for_each(|step| step.action = Action::Skip);
        Ok(this)
    }

    pub fn key(&self) -> &[String] {
        &self.table.keying.key
    }

    /// A change's old row, spelled as its new one is.
    pub(super) fn before(&self, index: usize) -> Option<Bytes> {
        let change = &self.changes[index];
        let (Body::Delete(Some(before)) | Body::Replace(_, before)) = &change.body else { return None };
        let values = self.table.spellings().read(before, [change.shape.as_deref(), None]).ok()?;
        Some(values.rewritten().unwrap_or_else(|| before.clone()))
    }

    /// Decodes the keys as their columns will hold them, so that `"1"` and `1` are one key.
    fn hash(&mut self, keys: &[Option<Bytes>]) -> Result<()> {
        let names = &self.table.keying.key;
        if keys.iter().all(Option::is_none) {
            return Ok(());
        }
        if names.iter().any(|name| Column::find(&self.target.columns, name).is_none()) {
            self.target.survey_records(keys.iter().flatten().map(|key| &key[..]));
            self.target.settle();
        }
        let target = self.target.of_key(names)?;
        let is_time = |column: &&Column| matches!(column.kind, Type::Timestamp | Type::TimestampNtz);
        let times: Vec<_> = target.columns.iter().filter(is_time).map(|column| fold_name(&column.name)).collect();
        let (mut rows, mut decoded) = (Rows::new(&target, Certainty::Surveyed, keys.len()), Vec::new());
        for (index, key) in keys.iter().enumerate().filter_map(|(index, key)| Some((index, key.as_ref()?))) {
            rows.take_cells();
            let extras = self.extras(index, Extras::default());
            let is_cut = |name: &String| times.contains(&fold_name(name));
            if !times.is_empty()
                && let Some(name) = finer_than_micros(key, extras.time_unit).into_iter().find(is_cut)
            {
                self.steps[index].action = Action::Refuse(format!(
                    "its key {name:?} is finer than a microsecond, so a timestamp column would take two keys for one; \
                     mirror to a new table with that column as a string in --schema"
                ));
                continue;
            }
            match rows.push_json(key, &extras) {
                Err(Refusal::Bad(why)) => {
                    let cause = why.split("; ").next().unwrap_or_default().replace(
                        "missing or null, but the column is NOT NULL",
                        "empty, which a partition takes for null",
                    );
                    self.steps[index].action = Action::Refuse(format!(
                        "its key does not fit: {cause}; correct it at its producer, or mirror to a new table"
                    ));
                }
                _ => decoded.push(index),
            }
        }
        let mut numbers = HashMap::<KeyHash, usize>::default();
        KeyHash::of_rows(rows.finish()?.0.columns(), |row, hash| {
            let number = *numbers.entry(hash).or_insert_with(|| (self.keys.len(), self.keys.push(hash)).0);
            self.steps[decoded[row]].key = Some(number);
        })
    }

    pub(super) fn extras(&self, index: usize, others: Extras) -> Extras {
        let change = &self.changes[index];
        Extras {
            time_unit: self.table.options.time_unit.unwrap_or_else(|| change.batch.origin.time_unit(change.message())),
            ..others
        }
    }
}

impl Action {
    /// The columns that its row lacks.
    pub(super) fn missing(&self) -> &[String] {
        if let Self::Complete(_, missing, _) = self { missing } else { &[] }
    }

    pub fn row(&self) -> Option<&Bytes> {
        match self {
            Self::Put(row) | Self::Complete(row, ..) => Some(row),
            _ => None,
        }
    }
}

pub(super) fn is_rank_column(column: &Column) -> bool {
    RANK_COLUMNS.contains(&column.name.as_str())
}

/// The fields of a key that would lose digits as timestamps.
fn finer_than_micros(key: &[u8], unit: TimeUnit) -> Vec<String> {
    let is_finer = |value: &[u8]| match json::integer(value) {
        Some(number) => unit == TimeUnit::Nanos && number % 1000 != 0,
        None => json::string(value).is_some_and(|text| time::is_finer_than_micros(text.as_bytes())),
    };
    let fields = json::members(key).unwrap_or_default().into_iter();
    fields.filter(|field| is_finer(field.value)).map(|field| field.name.into_owned()).collect()
}

/// The columns to decode into, with what schema blocks say of their types.
fn target(changes: &[Change], steps: &[Step], keys: &[Option<Bytes>], table: &Destination) -> Result<Target> {
    let (mut options, mut partitions) = (Options::clone(&table.options), table.partitions.clone());
    let columns: Vec<_> =
        table.columns.iter().filter(|column| !options.is_keyed() || !is_rank_column(column)).cloned().collect();
    let rows = || steps.iter().filter_map(|step| step.action.row());
    if table.shares_options && options.format != Format::Raw && !(options.schema.is_empty() && partitions.is_empty()) {
        // Each field, and whether it has had a value.
        let mut fields = HashMap::<_, bool>::default();
        for field in rows().flat_map(|row| json::members(row).unwrap_or_default()) {
            *fields.entry(field.name).or_default() |= field.value != b"null";
        }
        let has = |name: &str| {
            let found = fields.iter().find(|(field, _)| fold_name(field) == fold_name(name)).map(|(_, valued)| *valued);
            found.or((table.options.cdc != Cdc::Off && table.options.rules.writes(name)).then_some(true))
        };
        options.schema.retain(|column| has(&column.name).is_some() && Column::find(&columns, &column.name).is_none());
        partitions.retain(|partition| {
            let field = partition.derivation.as_ref().map_or(&partition.column, |derivation| &derivation.of[0]);
            !columns.is_empty() || has(field) == Some(true) || Column::find(&options.schema, field).is_some()
        });
    }

    let new_keys = keys.iter().flatten().filter(|key| columns.is_empty() && key.contains(&b'.'));
    let fine_times: BTreeSet<_> = new_keys.flat_map(|key| finer_than_micros(key, TimeUnit::Micros)).collect();
    let mut suggested: Vec<_> = fine_times.into_iter().map(|name| Column::new(name, Type::String)).collect();
    if table.keying.style == Some(Style::Documents) {
        ensure!(
            columns.is_empty()
                || Column::find(&columns, mongo::ID).is_some_and(|index| columns[index].kind == Type::String),
            "a table of MongoDB documents needs a string column _id; add one, or use a new table"
        );
        options.schema.retain(|column| column.name != mongo::ID);
        options.schema.splice(..0, [mongo::ID, mongo::DOCUMENT].map(|name| Column::new(name, Type::String)));
    } else {
        let taken = changes.iter().zip(steps).filter(|(_, step)| !matches!(step.action, Action::Refuse(_)));
        let mut shapes: Vec<_> = taken.filter_map(|(change, _)| change.shape.as_ref()).collect();
        shapes.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let columns = shapes.iter().flat_map(|shape| &shape.columns).filter(|column| column.name != DELETED_FLAG);
        suggested.extend(columns.filter(|column| options.keeps_as_sent(&column.name)).cloned());
        let mut given: Vec<_> =
            changes.iter().filter_map(|change| change.batch.origin.types(change.message())).collect();
        given.dedup_by(|a, b| Arc::ptr_eq(a, b));
        suggested.extend(
            given
                .into_iter()
                .flat_map(|types| &types.columns)
                .filter(|column| options.keeps_as_sent(&column.name))
                .cloned(),
        );
    }
    let mut target = Target::new(Arc::new(options), table.changes, &columns, partitions)?;
    target.suggest(suggested);
    Ok(target)
}
