//! A table as far as decoding is concerned, and the columns that its events are decoded into.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use foldhash::HashMap;

use super::debezium::DELETED_FLAG;
use super::values::FieldConverters;
use super::{Action, ChangeEvent, mongo};
use crate::format::{Cdc, Options};
use crate::json;
use crate::model::{Column, DELETED, Keying, Partition, RANK_COLUMNS, Style, TimeUnit, Type, fold_name, fold_names};
use crate::schema::{SchemaChanges, Target, time};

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

impl Destination {
    /// Whether the change's message should have the table's key. Only a transport with topics has keys.
    pub(super) fn expects_key(&self, change: &ChangeEvent) -> bool {
        self.keying.sent
            && change.route.topic.is_some()
            && fold_names(&self.options.key) != fold_names(&self.keying.key)
    }

    /// The other names that a top-level column's field has, or has had.
    pub(super) fn aliases_of(&self, name: &str) -> Vec<String> {
        let stored = Column::named(&self.columns, name);
        let mut aliases = Vec::from_iter(stored.iter().flat_map(|it| it.notes.aliases().chain([&it.name])).cloned());
        for rename in &self.options.renames {
            if let [old] = &rename.old[..]
                && [old, &rename.new].iter().any(|it| fold_name(it) == fold_name(name))
            {
                aliases.extend([old.clone(), rename.new.clone()]);
            }
        }
        aliases.retain(|alias| alias != name);
        aliases
    }

    /// Fails if two database tables would go into this one, though the path is meant to give each its own.
    pub(super) fn check_routes<'a>(&self, events: impl Iterator<Item = &'a ChangeEvent>) -> Result<()> {
        let (keying, mut last) = (&self.keying, None);
        let Some(source) = keying.source.as_ref().filter(|_| self.shares_options) else { return Ok(()) };
        for event in events.filter(|event| last.replace(Arc::as_ptr(&event.route)) != Some(Arc::as_ptr(&event.route))) {
            let route = &event.route;
            let is_merged = route.topic.is_some() && route.topic == keying.topic;
            let is_namesake = route.table.as_ref().is_some_and(|table| source.ends_with(&format!(".{table}")));
            let is_row = event.style == Some(Style::Enveloped) && !event.is_redriven;
            ensure!(
                !is_row || !is_namesake || is_merged || route.has_full_name(source),
                "{} and {source} have one name in the table's path, and nothing of the first was acknowledged; use a path \
                 with {{db}}/{{schema}}/{{table}}, or leave one out with --exclude",
                route.full_name().unwrap_or_default()
            );
        }
        Ok(())
    }

    pub(super) fn converters(&self) -> FieldConverters<'_> {
        let (options, columns) = (&self.options, self.columns.iter());
        let declared = columns.clone().filter(|_| self.is_ours).chain(&options.schema).collect();
        FieldConverters::new(columns.chain(&options.schema).collect(), declared, options.decimals)
    }

    /// Whether Alluvium fills a keyed table's column from a change's rank or kind.
    pub(super) fn is_own(&self, column: &Column) -> bool {
        RANK_COLUMNS.contains(&column.name.as_str()) || (self.keying.marks_deletes && column.name == DELETED)
    }

    /// Has the keying say that `_deleted` is ours, if the options ask for it.
    pub(super) fn adopt_marks(&mut self) -> Result<()> {
        ensure!(
            !self.options.marks_deletes || self.keying.marks_deletes || Column::find(&self.columns, DELETED).is_none(),
            "--deletes mark needs the name {DELETED:?}, and the table has such a column; rename it with `alluvium rewrite`"
        );
        self.keying.marks_deletes |= self.options.marks_deletes;
        Ok(())
    }

    /// Fails if the options cannot go with the key.
    pub(super) fn check_options(&self) -> Result<()> {
        let is_transformed = |name: &&String| self.options.cdc != Cdc::Off && self.options.rules.writes(name);
        if let Some(name) = self.keying.key.iter().find(is_transformed) {
            bail!(
                "--transform sets {name:?}, which is in the key, so later changes would not find their rows; set another column"
            );
        }
        if let Some(name) = self.keying.key.iter().find(|name| self.options.drop.touches(name)) {
            bail!(
                "--drop takes out {name:?}, which is in the key and so must be stored; leave it in, or name other columns with --key"
            );
        }
        let has_own_key = !self.options.key.is_empty() && (!self.shares_options || self.options.has_own_key);
        ensure!(
            self.keying.style != Some(Style::Documents) || !has_own_key || self.options.key == [mongo::ID],
            "MongoDB's deletes and partial updates name their documents only by _id; leave out --key"
        );
        let needed = self.options.rules.reads(&self.options.drop);
        ensure!(
            self.keying.style != Some(Style::Documents) || needed.is_empty(),
            "an expression reads {:?}, which --drop keeps out of the table, so it could not be worked out again for \
             MongoDB's partial updates; leave out the one or the other",
            needed.spelled()
        );
        Ok(())
    }

    /// The columns to append into, before any record has been seen.
    pub fn target(&self) -> Result<Target> {
        Target::new(self.options.schema_settings(self.changes), &self.columns, self.partitions.clone())
    }

    /// The columns to decode events into, with what schema blocks say of their types. The key's are settled.
    pub(super) fn target_for<'a>(
        &self,
        events: impl Iterator<Item = (&'a ChangeEvent, &'a Action)> + Clone,
        keys: impl Iterator<Item = &'a [u8]> + Clone,
        observes_keys: bool,
    ) -> Result<Target> {
        let (options, mut partitions) = (&self.options, self.partitions.clone());
        let mut settings = options.schema_settings(self.changes);
        settings.marks_deletes = self.keying.marks_deletes;
        let columns: Vec<_> =
            self.columns.iter().filter(|column| !options.is_keyed() || !self.is_own(column)).cloned().collect();
        let declared = &mut settings.declared;
        declared
            .retain(|column| !self.shares_options || settings.is_raw || Column::find(&columns, &column.name).is_none());
        if self.shares_options
            && !settings.is_raw
            && (!declared.is_empty() || (columns.is_empty() && !partitions.is_empty()))
        {
            // Each field, and whether it has had a value.
            let mut fields = HashMap::<_, bool>::default();
            let row = |(event, action): (&ChangeEvent, &Action)| action.row().cloned().or(event.spelled_whole(action));
            let rows = Vec::from_iter(events.clone().filter_map(row));
            for field in rows.iter().filter_map(|row| json::members(row).ok()).flatten() {
                *fields.entry(field.name).or_default() |= field.value != b"null";
            }
            let typed = events.clone().next().map_or(&[][..], |(event, _)| event.fields());
            fields.extend(typed.iter().map(|field| (field.name.as_str().into(), true)));
            let has = |name: &str| {
                let found =
                    fields.iter().find(|(field, _)| fold_name(field) == fold_name(name)).map(|(_, valued)| *valued);
                found.or((options.cdc != Cdc::Off && options.rules.writes(name)).then_some(true))
            };
            // Deletes have no rows, and their keys must hash as the rows' do.
            let key = fold_names(&self.keying.key);
            declared.retain(|column| has(&column.name).is_some() || key.contains(&fold_name(&column.name)));
            partitions.retain(|partition| {
                let field = partition.derivation.as_ref().map_or(&partition.column, |derivation| &derivation.of[0]);
                !columns.is_empty() || has(field) == Some(true) || Column::find(declared, field).is_some()
            });
        }
        let new_keys = columns.is_empty().then(|| keys.clone()).into_iter().flatten().filter(|key| key.contains(&b'.'));
        let fine_times: BTreeSet<_> = new_keys.flat_map(|key| finer_than_micros(key, TimeUnit::Micros)).collect();
        let fine_times: Vec<_> = fine_times.into_iter().map(|name| Column::of_field(&name, Type::String)).collect();
        let mut shapes = Vec::new();
        if self.keying.style == Some(Style::Documents) {
            ensure!(
                columns.is_empty()
                    || Column::find(&columns, mongo::ID).is_some_and(|index| columns[index].kind == Type::String),
                "a table of MongoDB documents needs a string column _id; add one, or use a new table"
            );
            declared.retain(|column| column.name != mongo::ID);
            declared.splice(..0, [mongo::ID, mongo::DOCUMENT].map(|name| Column::new(name, Type::String)));
            settings.renames.clear();
        } else {
            let shaped = events.filter(|(event, action)| event.shape.is_some() && !matches!(action, Action::Refuse(_)));
            let mut met = foldhash::HashSet::default();
            shapes.extend(shaped.filter_map(|(event, _)| event.shape.as_ref()));
            shapes.dedup_by(|a, b| Arc::ptr_eq(a, b));
            shapes.retain(|shape| met.insert(Arc::as_ptr(shape)));
        }
        let mut target = Target::new(settings, &columns, partitions)?;
        target.suggest(fine_times.iter());
        for shape in shapes {
            target.suggest(options.columns_of(shape).filter(|column| column.name != DELETED_FLAG));
        }
        if observes_keys || self.keying.key.iter().any(|name| Column::find(&target.columns, name).is_none()) {
            target.infer(keys);
            target.settle();
        }
        Ok(target)
    }
}

/// The fields of a key that would lose digits as timestamps.
pub fn finer_than_micros(key: &[u8], unit: TimeUnit) -> Vec<String> {
    let is_finer = |value: &[u8]| match json::integer(value) {
        Some(number) => unit == TimeUnit::Nanos && number % 1000 != 0,
        None => json::string(value).is_some_and(|text| time::is_finer_than_micros(text.as_bytes())),
    };
    let fields = json::members(key).unwrap_or_default().into_iter();
    fields.filter(|field| is_finer(field.value)).map(|field| field.name.into_owned()).collect()
}
