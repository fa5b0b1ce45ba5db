//! Gives stored rows other columns. What a cast cannot do exactly is done by reading the row again as JSON, so a
//! rewritten value comes out as one that has just been ingested does.

mod cast;
mod migration;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array};
use arrow_schema::Schema;
use arrow_select::interleave::interleave;
use arrow_select::take::take;

pub use self::migration::Migration;
use super::change::restored;
use super::rows::{Certainty, Extras, Refusal, Rows};
use super::{DropList, Hashing};
use crate::json::{self, Number};
use crate::model::{Column, Partition, Type, arrow_fields};
use crate::schema::{RESCUED, SchemaChanges, SchemaSettings, Target, rescued};

pub struct Reshape {
    /// With what each wants.
    from: Vec<Column>,
    to: Vec<Column>,
    sources: Vec<Vec<usize>>,
    /// The new partitions, whose values must be made or checked.
    partitions: Vec<Partition>,
    drop: DropList,
    hash: Hashing,
    /// Set if this is all that is done.
    migration: Option<Migration>,
}

/// Why the new columns will not do.
#[derive(Debug)]
pub enum Setback {
    /// A column's wanted type does not hold all of its values. The indices lead to it.
    TooNarrow(Vec<usize>),
    NeedsRescueColumn,
}

impl std::fmt::Display for Setback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the new columns do not hold all of the values")
    }
}

impl std::error::Error for Setback {}

fn batch(columns: &[Column], values: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let (schema, options) = (Schema::new(arrow_fields(columns)), RecordBatchOptions::new().with_row_count(Some(rows)));
    Ok(RecordBatch::try_new_with_options(Arc::new(schema), values, &options)?)
}

impl Reshape {
    pub fn new(from: Vec<Column>, to: Vec<Column>, partitions: Vec<Partition>, drop: DropList) -> Self {
        Self {
            sources: cast::sources(&from, &to),
            from,
            to,
            partitions,
            drop,
            hash: Hashing::default(),
            migration: None,
        }
    }

    pub fn hashing(self, hash: Hashing) -> Self {
        Self { hash, ..self }
    }

    pub fn migrating(migration: Migration) -> Self {
        Self { migration: Some(migration), ..Self::new(Vec::new(), Vec::new(), Vec::new(), DropList::default()) }
    }

    /// Fails with a [`Setback`] if other columns would do.
    pub fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        if let Some(migration) = &self.migration {
            return migration.apply(rows);
        }
        let count = rows.num_rows();
        if count == 0 {
            return Ok(RecordBatch::new_empty(Arc::new(Schema::new(arrow_fields(&self.to)))));
        }
        let cast = |(sources, to): (&Vec<usize>, &Column)| {
            let is_partitioning = self.partitions.iter().any(|partition| {
                let source = partition.derivation.iter().map(|derivation| &derivation.of[0]);
                source.chain([&partition.column]).any(|name| Column::find(std::slice::from_ref(to), name).is_some())
            });
            let loses_field =
                self.drop.touches(&to.name) || sources.iter().any(|it| self.drop.touches(&self.from[*it].name));
            let is_plain = !is_partitioning && (!loses_field || to.name == RESCUED) && !self.hash.touches(&to.name);
            let sources = if to.name == RESCUED && loses_field { &[] } else { &sources[..] };
            is_plain.then(|| cast::member(rows.columns(), &self.from, sources, to, count))?
        };
        let mut values: Vec<_> = self.sources.iter().zip(&self.to).map(cast).collect();
        let rescued = rows.column_by_name(RESCUED).and_then(|values| values.as_string_opt::<i32>());
        let rescued = rescued.filter(|_| !self.drop.touches(RESCUED));
        let reads_all = values.iter().any(Option::is_none);
        let is_read = |row: &u32| reads_all || rescued.is_some_and(|it| it.is_valid(*row as usize));
        let read: Vec<u32> = (0..count as u32).filter(is_read).collect();
        if !read.is_empty() {
            // The columns that no cast has made, and those that a rescued value may be for.
            let (mut old, mut new) = (BTreeSet::new(), BTreeSet::new());
            let paths: BTreeSet<_> = rescued.into_iter().flatten().flatten().flat_map(rescued::paths).collect();
            old.extend(paths.iter().filter_map(|path| rescued::trail(&self.from, path).first().copied()));
            new.extend(paths.iter().filter_map(|path| rescued::trail(&self.to, path).first().copied()));
            new.extend((0..self.to.len()).filter(|index| {
                values[*index].is_none()
                    || self.to[*index].name == RESCUED
                    || self.sources[*index].iter().any(|it| old.contains(it))
            }));
            old.extend(new.iter().flat_map(|index| &self.sources[*index]));
            old.extend(Column::find(&self.from, RESCUED));
            old.retain(|index| self.from[*index].name != RESCUED || rescued.is_some());
            let decoded = self.read_again(rows, &read, &old, &new)?;
            let mut places: Vec<_> = (0..count).map(|row| (0, row)).collect();
            read.iter().enumerate().for_each(|(place, row)| places[*row as usize] = (1, place));
            for (index, decoded) in new.into_iter().zip(decoded.columns()) {
                let cast = values[index].take().unwrap_or_else(|| new_null_array(decoded.data_type(), 0));
                values[index] = Some(interleave(&[&*cast, &**decoded], &places)?);
            }
        }
        batch(&self.to, values.into_iter().flatten().collect(), count)
    }

    /// Decodes the `old` columns of some rows into the `new` ones.
    fn read_again(
        &self,
        rows: &RecordBatch,
        read: &[u32],
        old: &BTreeSet<usize>,
        new: &BTreeSet<usize>,
    ) -> Result<RecordBatch> {
        let (indices, mut spelled, mut values) = (UInt32Array::from(read.to_vec()), Vec::new(), Vec::new());
        // Of two columns that are merged, the one that has the name keeps its value.
        let (renamed, others) =
            old.iter().partition::<Vec<_>, _>(|index| self.from[**index].notes.wanted_name.is_some());
        for index in others.into_iter().chain(renamed) {
            let into = self.sources.iter().position(|sources| sources.contains(index)).map(|into| &self.to[into].kind);
            let into = into.filter(|_| !self.hash.touches(&self.from[*index].name));
            let column = cast::with_field_names(&self.from[*index], into.or(Some(&self.from[*index].kind)));
            values.push(cast::relabelled(take(rows.column(*index), &indices, None)?, &column)?);
            spelled.push(column);
        }
        let old_rows = batch(&spelled, values, read.len())?;
        let mut columns: Vec<_> = new.iter().map(|index| self.to[*index].clone()).collect();
        columns.iter_mut().for_each(|column| column.visit(&mut |it| it.notes_mut().field = None));
        let settings = SchemaSettings { changes: SchemaChanges::Add, ..SchemaSettings::default() };
        let mut target = Target::new(settings, &columns, self.partitions.clone())?;
        target.settle();
        let mut decoded = Rows::new(&target, Certainty::Inferred, read.len());
        let lines = json::split(&json::sparse_lines(&old_rows)?.into());
        for line in &lines {
            let record = restored(line);
            let record = self.drop.try_apply(&record).map_err(|why| anyhow!("a row cannot lose its field: {why}"))?;
            let record = self.hash.apply(&record).map_err(|why| anyhow!("a row cannot be hashed: {why}"))?;
            decoded.take_cells();
            match decoded.push(&record, &Extras::default()) {
                Ok(()) => {}
                Err(Refusal::Bad(why)) => return Err(self.too_narrow_in_essential(&why)),
                Err(_) => bail!(Setback::NeedsRescueColumn),
            }
        }
        let decoded = decoded.finish()?.0;
        let rescued = |rows: &RecordBatch| Some(rows.column_by_name(RESCUED)?.as_string_opt::<i32>()?.clone());
        let (before, after) = (rescued(&old_rows), rescued(&decoded));
        for (row, now) in after.iter().flatten().enumerate().filter_map(|(row, now)| Some((row, now?))) {
            let then = before.as_ref().filter(|before| before.is_valid(row)).map_or("{}", |before| before.value(row));
            let then: BTreeSet<_> = rescued::paths(then).map(|path| rescued::trail(&self.from, &path)).collect();
            for misfit in json::members(now.as_bytes()).unwrap_or_default() {
                let trail = rescued::trail(&self.from, &misfit.name);
                // A large integer may have been waiting for a decimal when a fraction asked for a double.
                let wants_double =
                    rescued::along(&self.from, &misfit.name).last().map(Column::wanted_kind) == Some(&Type::Double);
                let is_decimal = wants_double && Number::scan(misfit.value).is_some_and(|it| it.scaled(18).is_some());
                if let Some(trail) =
                    Some(trail).filter(|it| is_decimal || !then.contains(it)).and_then(|it| self.widened_on(it))
                {
                    bail!(Setback::TooNarrow(trail));
                }
            }
        }
        Ok(decoded)
    }

    /// The start of a trail that leads to a column whose wanted type the user has not chosen.
    fn widened_on(&self, mut trail: Vec<usize>) -> Option<Vec<usize>> {
        let mut columns = &self.from[..];
        let is_widened = |index: &usize| {
            let column = &columns[*index];
            columns = column.kind.children();
            column.notes.wanted_type.is_some() && !column.notes.is_fixed
        };
        let length = trail.iter().position(is_widened)? + 1;
        trail.truncate(length);
        Some(trail)
    }

    /// A misfit that cannot be rescued is known by the path that its words start with.
    fn too_narrow_in_essential(&self, why: &str) -> anyhow::Error {
        let path = why.strip_prefix('"').and_then(|rest| rest.split('"').next()).unwrap_or_default();
        match self.widened_on(rescued::trail(&self.from, path)) {
            Some(trail) => Setback::TooNarrow(trail).into(),
            None => {
                anyhow!("a row does not fit: {}; choose other columns or options", why.replace("redrive", "rewrite"))
            }
        }
    }
}
