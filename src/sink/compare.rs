//! Compares a mirror with a fresh copy of its database table.
//!
//! Rows' hashes are summed in buckets by their keys. Only the buckets whose sums differ are then read row by row, as
//! many at a time as fit in memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{BooleanArray, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_select::filter::filter_record_batch;
use serde::Serialize;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::repair::Repairer;
use crate::delta::read::conformed;
use crate::delta::{Definition, Scan, Table};
use crate::json;
use crate::model::{ARRIVAL, Column, DELETED, KeyHash, POSITION, RANK_COLUMNS, ROW_HASH, Timestamp};
use crate::schema::SOURCE;

const BUCKETS: usize = 1 << 16;
const SHOWN_KEYS: usize = 5;
/// What a row takes while its bucket is compared, with its key's state if it differs.
const BYTES_A_ROW: usize = 256;
const UNFIT: &str =
    "its columns cannot hold the database's values; give them the database's types with `alluvium rewrite --schema`";

/// When a database was read.
#[derive(Clone, Copy)]
pub struct Reading {
    /// No change from this position on is sure to be in the copy.
    pub position: i64,
    pub time: Timestamp,
}

#[derive(Default, Serialize)]
pub struct Rows {
    pub count: u64,
    /// The first few.
    pub keys: Vec<Value>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// In the database.
    pub rows: u64,
    pub missing: Rows,
    pub extra: Rows,
    pub different: Rows,
    /// They differ only by what has changed since they were read.
    pub changed_meanwhile: u64,
    pub repaired: u64,
}

impl Findings {
    pub fn differences(&self) -> u64 {
        self.missing.count + self.extra.count + self.different.count
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Sum {
    rows: u64,
    hash: u64,
}

impl Sum {
    fn add(&mut self, hash: u64) {
        (self.rows, self.hash) = (self.rows + 1, self.hash.wrapping_add(hash));
    }
}

/// What is read of both tables.
struct Layout {
    /// The key's columns as the mirror has them, and then the copy's others.
    compared: Vec<Column>,
    /// How many are the key's. With none, a row is known by its values.
    key: usize,
    converter: RowConverter,
    reading: Reading,
}

impl Layout {
    fn new(mirror: &Definition, copy: &Definition, reading: Reading) -> Result<Self> {
        let names = mirror.keying.key.iter().filter(|_| !mirror.keying.is_keyless());
        let mut compared = Vec::from_iter(names.filter_map(|name| Column::named(&mirror.columns, name).cloned()));
        let is_own = |name: &str| {
            RANK_COLUMNS.contains(&name)
                || name == SOURCE
                || (name == DELETED && copy.keying.marks_deletes)
                || (name == ROW_HASH && copy.keying.is_keyless())
        };
        let key = compared.len();
        let others = copy.columns.iter().filter(|it| !is_own(&it.name) && Column::find(&compared, &it.name).is_none());
        compared.extend(Vec::from_iter(others.map(|column| Column { nullable: true, ..column.clone() })));
        let fields = compared.iter().map(|column| SortField::new(column.arrow_field().data_type().clone()));
        Ok(Self { converter: RowConverter::new(fields.collect())?, compared, key, reading })
    }

    /// It gives the compared columns, and then those of ours that are needed to leave rows out.
    async fn scan(&self, table: &Table, is_mirror: bool) -> Result<Scan> {
        let definition = table.existing()?;
        let marks = definition.keying.marks_deletes.then_some(DELETED);
        let ranks = [POSITION, ARRIVAL].into_iter().filter(|_| is_mirror && self.key == 0);
        let own = marks.into_iter().chain(ranks).filter_map(|name| Column::named(&definition.columns, name).cloned());
        Ok(table.scan().await?.of_columns(self.compared.iter().cloned().chain(own).collect()))
    }

    /// Each row's index, key and hash. Marked rows are left out, and with no key those that are newer than the copy.
    fn digest(&self, rows: &RecordBatch, mut each: impl FnMut(usize, KeyHash, u64)) -> Result<()> {
        let own = |name| {
            rows.schema_ref().index_of(name).ok().filter(|at| *at >= self.compared.len()).map(|at| rows.column(at))
        };
        let marks = own(DELETED).and_then(|it| it.as_boolean_opt());
        let positions = own(POSITION).and_then(|it| it.as_primitive_opt::<Int64Type>());
        let arrivals = own(ARRIVAL).and_then(|it| it.as_primitive_opt::<TimestampMicrosecondType>());
        let is_left_out = |row: usize| {
            marks.is_some_and(|marks| marks.value(row))
                || (positions.is_some_and(|it| it.value(row) >= self.reading.position)
                    && arrivals.is_some_and(|it| it.value(row) >= self.reading.time.0))
        };
        let encoded = self.converter.convert_columns(&rows.columns()[..self.compared.len()])?;
        let mut give = |row: usize, key: Option<KeyHash>| {
            let hash = xxh3_64(encoded.row(row).as_ref());
            if !is_left_out(row) {
                each(row, key.unwrap_or(KeyHash(hash.into())), hash);
            }
        };
        if self.key == 0 {
            (0..rows.num_rows()).for_each(|row| give(row, None));
            return Ok(());
        }
        KeyHash::of_rows(&rows.columns()[..self.key], &self.compared[..self.key], |row, key| give(row, Some(key)))
    }

    async fn fold<T>(
        &self,
        table: &Table,
        is_mirror: bool,
        mut all: T,
        add: impl Fn(&mut T, KeyHash, u64),
    ) -> Result<T> {
        let mut scan = self.scan(table, is_mirror).await?;
        while let Some(rows) = scan.next().await? {
            self.digest(&rows, |_, key, hash| add(&mut all, key, hash))?;
        }
        Ok(all)
    }

    /// The keys of the first few of these rows, or all their values if they have none.
    async fn spell(&self, table: &Table, mut wanted: HashSet<KeyHash>, keys: &mut Vec<Value>) -> Result<()> {
        let (mut scan, shown) =
            (self.scan(table, false).await?, if self.key > 0 { self.key } else { self.compared.len() });
        while !wanted.is_empty()
            && keys.len() < SHOWN_KEYS
            && let Some(rows) = scan.next().await?
        {
            let mut found = Vec::new();
            self.digest(&rows, |row, key, _| found.extend(wanted.remove(&key).then_some(row)))?;
            for row in found.into_iter().take(SHOWN_KEYS - keys.len()) {
                keys.push(serde_json::from_slice(&json::lines(
                    &rows.slice(row, 1).project(&Vec::from_iter(0..shown))?,
                )?)?);
            }
        }
        Ok(())
    }
}

fn bucket(key: KeyHash) -> usize {
    key.0 as usize % BUCKETS
}

pub struct Comparison {
    layout: Arc<Layout>,
    copy: Table,
    /// As it was when it was summed.
    pub mirror: Table,
    sums: [Vec<Sum>; 2],
}

fn sums(layout: &Arc<Layout>, table: &Table, is_mirror: bool) -> tokio::task::JoinHandle<Result<Vec<Sum>>> {
    let (layout, table) = (layout.clone(), table.fork());
    tokio::spawn(async move {
        layout
            .fold(&table, is_mirror, vec![Sum::default(); BUCKETS], |sums, key, hash| sums[bucket(key)].add(hash))
            .await
    })
}

impl Comparison {
    pub async fn new(mirror: Table, copy: Table, reading: Reading) -> Result<Self> {
        let layout = Arc::new(Layout::new(mirror.existing()?, copy.existing()?, reading)?);
        let (copied, mirrored) = (sums(&layout, &copy, false), sums(&layout, &mirror, true));
        Ok(Self { sums: [copied.await??, mirrored.await??], layout, copy, mirror })
    }

    pub fn rows(&self) -> u64 {
        self.sums[0].iter().map(|sum| sum.rows).sum()
    }

    pub fn is_equal(&self) -> bool {
        self.sums[0] == self.sums[1]
    }

    /// Takes the mirror as it is now.
    pub async fn refresh(&mut self) -> Result<()> {
        let before = self.mirror.version();
        self.mirror.refresh().await?;
        if self.mirror.version() != before {
            self.sums[1] = sums(&self.layout, &self.mirror, true).await??;
        }
        Ok(())
    }

    /// The buckets that differ, in groups of about this many rows.
    fn passes(&self, most: u64) -> Vec<Vec<bool>> {
        let (mut passes, mut rows) = (Vec::new(), u64::MAX);
        for (bucket, (copy, mirror)) in
            self.sums[0].iter().zip(&self.sums[1]).enumerate().filter(|(_, it)| it.0 != it.1)
        {
            if rows >= most {
                (rows, _) = (0, passes.push(vec![false; BUCKETS]));
            }
            rows += copy.rows.max(mirror.rows);
            passes.last_mut().into_iter().for_each(|pass| pass[bucket] = true);
        }
        passes
    }

    /// The keys of some buckets that differ, each with what the copy and the mirror have of it, and whether a `second`
    /// copy has something else.
    async fn differing(&self, pass: &[bool], second: Option<&Table>) -> Result<Vec<(KeyHash, [u64; 2], bool)>> {
        let mut rows = Vec::new();
        for (side, table) in [&self.copy, &self.mirror].into_iter().chain(second).enumerate() {
            let add = |rows: &mut Vec<_>, key, hash| rows.extend(pass[bucket(key)].then_some((key, side, hash)));
            rows = self.layout.fold(table, side == 1, rows, add).await?;
        }
        rows.sort_unstable();
        let judge = |rows: &[(KeyHash, usize, u64)]| {
            let mut sums = [Sum::default(); 3];
            rows.iter().for_each(|(_, side, hash)| sums[*side].add(*hash));
            let [copy, mirror, again] = sums;
            (copy != mirror).then_some((rows[0].0, [copy.rows, mirror.rows], second.is_some() && again != copy))
        };
        Ok(rows.chunk_by(|a, b| a.0 == b.0).filter_map(judge).collect())
    }

    /// The keys as the mirror's index has them. It knows a row with no key by the hash that was stored with it.
    async fn indexed(&self, mut keys: Vec<KeyHash>) -> Result<Vec<KeyHash>> {
        let column = Column::named(&self.copy.existing()?.columns, ROW_HASH).filter(|_| self.layout.key == 0);
        let Some(column) = column.map(std::slice::from_ref) else { return Ok(keys) };
        let places = HashMap::<_, _>::from_iter(keys.iter().copied().zip(0_usize..));
        let mut scan = self.copy.scan().await?.of_columns([&self.layout.compared, column].concat());
        while let Some(rows) = scan.next().await? {
            let mut found = vec![None; rows.num_rows()];
            self.layout.digest(&rows, |row, key, _| found[row] = places.get(&key))?;
            KeyHash::of_rows(&rows.columns()[self.layout.compared.len()..], column, |row, stored| {
                found[row].into_iter().for_each(|place| keys[*place] = stored);
            })?;
        }
        Ok(keys)
    }

    /// A difference counts only if the mirror has had no later change to its key, and a `second` copy agrees with the
    /// first.
    pub async fn find(&self, second: Option<&Table>, repairer: &mut Repairer, repairs: bool) -> Result<Findings> {
        let (mut findings, layout) = (Findings { rows: self.rows(), ..Findings::default() }, &self.layout);
        for pass in self.passes((repairer.budgets.whole.limit() / 4 / BYTES_A_ROW) as u64) {
            let differing = self.differing(&pass, second).await?;
            let keys = self.indexed(differing.iter().map(|it| it.0).collect()).await?;
            let are_newer = repairer.are_newer(&keys).await?;
            let [mut missing, mut extra, mut different] = [(); 3].map(|()| HashSet::new());
            for ((key, [copied, mirrored], has_changed), is_newer) in differing.into_iter().zip(are_newer) {
                let (found, keys) = match () {
                    () if has_changed || is_newer => {
                        findings.changed_meanwhile += 1;
                        continue;
                    }
                    () if copied > mirrored => (&mut findings.missing, &mut missing),
                    () if copied == 0 || layout.key == 0 => (&mut findings.extra, &mut extra),
                    () => (&mut findings.different, &mut different),
                };
                found.count += if layout.key == 0 { copied.abs_diff(mirrored) } else { 1 };
                keys.insert(key);
            }
            layout.spell(&self.copy, missing.clone(), &mut findings.missing.keys).await?;
            layout.spell(&self.mirror, extra.clone(), &mut findings.extra.keys).await?;
            layout.spell(&self.copy, different.clone(), &mut findings.different.keys).await?;
            if repairs && layout.key > 0 {
                missing.extend(different);
                let repair = self.repair(missing, Vec::from_iter(extra), repairer);
                findings.repaired += repair.await.with_context(|| format!("cannot repair {}", self.mirror.name()))?;
            }
        }
        Ok(findings)
    }

    async fn repair(
        &self,
        mut wanted: HashSet<KeyHash>,
        mut extra: Vec<KeyHash>,
        repairer: &mut Repairer,
    ) -> Result<u64> {
        let (layout, world, copy) = (&self.layout, self.copy.world(), self.copy.existing()?);
        let (mut scan, mut batches, mut bytes, mut repaired) = (self.copy.scan().await?, Vec::new(), 0, 0);
        if !wanted.is_empty() {
            repairer.add_columns(&copy.columns).await?;
        }
        while !wanted.is_empty()
            && let Some(rows) = scan.next().await?
        {
            let compared = conformed(rows.clone(), &layout.compared, world)?;
            let (mut is_wanted, mut keys) = (vec![false; rows.num_rows()], Vec::new());
            layout.digest(&compared, |row, key, _| {
                is_wanted[row] = wanted.remove(&key);
                keys.extend(is_wanted[row].then_some(key));
            })?;
            let is_wanted = BooleanArray::from(is_wanted);
            let rows = conformed(filter_record_batch(&rows, &is_wanted)?, repairer.columns()?, world).context(UNFIT)?;
            let [stored, read] =
                [conformed(rows.clone(), &layout.compared, world)?, filter_record_batch(&compared, &is_wanted)?];
            ensure!(
                layout
                    .converter
                    .convert_columns(stored.columns())?
                    .iter()
                    .eq(layout.converter.convert_columns(read.columns())?.iter()),
                UNFIT
            );
            bytes += rows.get_array_memory_size();
            batches.extend((!keys.is_empty()).then_some((rows, keys)));
            if bytes > repairer.budgets.whole.limit() / 16 {
                repaired += repairer.land(&std::mem::take(&mut batches), &std::mem::take(&mut extra)).await?;
                bytes = 0;
            }
        }
        Ok(repaired + repairer.land(&batches, &extra).await?)
    }
}
