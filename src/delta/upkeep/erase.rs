//! Finds the stored files that hold some rows, and gets rid of them. The rows have been taken out of the table before.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use foldhash::{HashMap, HashSet};
use percent_encoding::percent_decode_str;
use roaring::RoaringTreemap;

use super::choose::Packing;
use super::copy::copy;
use super::needed::by_path;
use super::optimize::{Followed, Optimized};
use super::vacuum::{BEFORE_COMMIT, Listed, log_version, name};
use crate::delta::log::Wanted;
use crate::delta::log::actions::{Add, Properties, object_path};
use crate::delta::{Scan, StoredObject, Table, Version};
use crate::format::{Matcher, Record};
use crate::model::{Column, Timestamp};

/// Is given rows and their file's path, and tells which of them are wanted.
type Test<'a> = Box<dyn FnMut(&RecordBatch, &str) -> Result<Vec<bool>> + 'a>;

/// Reads each file once.
pub struct Search<'a> {
    test: Test<'a>,
    /// By path: the rows that were found, masked ones too, and how many there are in all.
    found: HashMap<String, (RoaringTreemap, u64)>,
}

#[derive(Default)]
pub struct Swept {
    pub files: u64,
    /// The first version that can still be read, if earlier ones no longer can.
    pub first_version: Option<Version>,
    /// Young files that no commit names, which a writer may be about to commit.
    pub spared: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn new(test: impl FnMut(&RecordBatch, &str) -> Result<Vec<bool>> + 'a) -> Self {
        Self { test: Box::new(test), found: HashMap::default() }
    }

    pub fn files(&self) -> u64 {
        self.found.len() as u64
    }

    async fn file(&mut self, table: &Table, file: &Add) -> Result<&(RoaringTreemap, u64)> {
        let path = object_path(&file.path);
        if !self.found.contains_key(&path) {
            let files = vec![(file.clone(), Some(RoaringTreemap::new()))];
            let mut scan = Scan::new(table.store(), Arc::clone(table.existing()?), files);
            let (mut found, mut first) = (RoaringTreemap::new(), 0);
            while let Some(rows) = scan.next().await? {
                found.extend((first..).zip((self.test)(&rows, &path)?).filter(|(_, is)| *is).map(|(row, _)| row));
                first += rows.num_rows() as u64;
            }
            self.found.insert(path.clone(), (found, first));
        }
        Ok(&self.found[&path])
    }

    /// The live files that hold any, each with those rows and its number of rows.
    pub async fn live(&mut self, table: &Table) -> Result<Vec<(Add, RoaringTreemap, u64)>> {
        let mut held = BTreeMap::new();
        for file in table.log.files().await? {
            let found = self.file(table, &file).await?;
            held.extend((!found.0.is_empty()).then(|| (file.identity(), found.clone())));
        }
        let mut holders = Vec::new();
        let with_statistics =
            |file: Add| holders.extend(held.remove(&file.identity()).map(|(rows, all)| (file, rows, all)));
        table.log.for_each_file(with_statistics).await.map(|()| holders)
    }

    /// Those of the files that are not live which hold any. One that cannot be read may.
    pub async fn among(&mut self, table: &Table, objects: Vec<StoredObject>) -> Result<Vec<StoredObject>> {
        let (mut holders, mut cut_short) = (Vec::new(), table.long_partition_values().await?);
        let definition = table.existing()?;
        let present = |(name, value): (String, Option<String>)| {
            (
                Column::named(&definition.columns, &name).map_or(&*name, |it| definition.physical_name(it)).to_owned(),
                value,
            )
        };
        for object in objects {
            let values = cut_short.remove(&object.path).unwrap_or_else(|| partition_values(&object.path));
            let (path, partition_values) = (object.path.replace('%', "%25"), values.into_iter().map(present).collect());
            let file = Add { path, partition_values, size: object.size, ..Add::default() };
            if !self.file(table, &file).await.is_ok_and(|(rows, _)| rows.is_empty()) {
                holders.push(object);
            }
        }
        Ok(holders)
    }
}

/// Those that a file's folders spell.
fn partition_values(path: &str) -> Properties {
    let plain = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = path.split('/').filter_map(|folder| folder.split_once('='));
    pairs
        .map(|(name, value)| (plain(name), Some(plain(value)).filter(|it| it != "__HIVE_DEFAULT_PARTITION__")))
        .collect()
}

impl Table {
    /// By path: those of the replaced files whose folders do not spell them whole.
    async fn long_partition_values(&self) -> Result<HashMap<String, Properties>> {
        let (mut all, mut replay) = (HashMap::default(), self.log.replay(self.version(), Wanted::Everything));
        while let Some(actions) = replay.next().await? {
            let removed = actions.iter().flat_map(|action| &action.remove);
            let known = removed.filter_map(|file| Some((object_path(&file.path), file.partition_values.clone()?)));
            all.extend(known.filter(|(path, values)| !values.is_empty() && *values != partition_values(path)));
        }
        Ok(all)
    }

    /// Replaces live files by copies without their masked rows. Another writer may come first.
    pub async fn purge(&mut self, files: Vec<Add>, packing: Packing) -> Result<()> {
        let paths = files.iter().map(|file| (object_path(&file.path), Some(file.clone())));
        let (mut followed, definition) =
            (Followed { version: self.version(), files: paths.collect() }, self.existing()?.clone());
        for file in files {
            let copied = copy(self.store(), &definition, None, vec![file], packing).await?;
            if !self.commit_copies(&[copied], &mut followed, &mut Optimized::default()).await? {
                break;
            }
        }
        Ok(())
    }

    /// Its `data` are the files that are not live. Also gives the keys of the paths of all that is stored.
    async fn list_replaced(&mut self) -> Result<(Listed, HashSet<u128>)> {
        let (store, partitions) = (self.store().clone(), self.existing()?.metadata.partition_columns.clone());
        let add = |(listed, stored): &mut (Listed, HashSet<u128>), object: StoredObject| {
            stored.insert(by_path(&object.path));
            listed.add(object, Timestamp(i64::MAX), &partitions, |_| false);
        };
        let (mut listed, stored) = store.fold_all(add).await?;
        self.refresh().await?;
        let (live, mut data) = (self.needed(Timestamp(i64::MAX)).await?, std::mem::take(&mut listed.data));
        data.retain(|it| !live.keeps(&it.path) && !listed.is_nested(&it.path) && store.contains(&it.path));
        data.retain(|it| !name(it).starts_with("deletion_vector_"));
        listed.data = data;
        Ok((listed, stored))
    }

    /// Replaced files, those of the change feed, and uploads.
    pub async fn replaced_files(&mut self) -> Result<Vec<StoredObject>> {
        Ok(self.list_replaced().await?.0.data)
    }

    /// They may be cut short, so they go unsearched. A writer that is still at one writes it again.
    async fn delete_staged(&mut self, staged: &[StoredObject]) -> Result<()> {
        // Until its version is taken, an entry's writer could publish another's file that has got the freed name.
        if staged.iter().filter_map(log_version).max() > self.version() {
            self.record("ERASE END").await?;
        }
        self.store().delete_all(staged).await
    }

    /// Deletes what is not live and holds any of the rows. The log loses them first, so that after a kill they are
    /// found again.
    pub async fn sweep(&mut self, search: &mut Search<'_>, matcher: &Matcher, is_rehearsal: bool) -> Result<Swept> {
        let listed_at = self.version();
        let (Listed { mut data, mut log, mut notes, .. }, stored) = self.list_replaced().await?;
        let kinds = [&mut data, &mut log, &mut notes].into_iter();
        let staged = Vec::from_iter(kinds.flat_map(|kind| kind.extract_if(.., |it| it.staged_as().is_some())));
        let named = self.named_files(&log, listed_at, matcher).await?;
        let settled = self.world().now().before(BEFORE_COMMIT);
        let is_over = |it: &StoredObject| it.modified < settled || named.all.contains(&by_path(&it.path));
        let (mut doomed, spared): (Vec<_>, Vec<_>) = search.among(self, data).await?.into_iter().partition(is_over);
        let mut gone = HashSet::from_iter(doomed.iter().map(|object| by_path(&object.path)));
        let is_vacuumed = |key: &&u128| !stored.contains(*key);
        let must_scrub = !gone.is_empty() || named.has_predicate || named.suspects.iter().any(|it| is_vacuumed(&it));
        gone.extend(named.removed.iter().filter(is_vacuumed));
        for note in notes.iter().filter(|note| name(note).starts_with("deleted-")) {
            let rows = self.store().get(&note.path).await?.unwrap_or_default().0;
            if rows.split(|byte| *byte == b'\n').any(|row| matcher.record(&[Record::new(row)])) {
                doomed.push(note.clone());
            }
        }
        let spared = spared.into_iter().map(|object| format!("{}/{}", self.name(), object.path)).collect();
        let mut swept = Swept { files: doomed.len() as u64, first_version: None, spared };
        if is_rehearsal {
            swept.first_version = must_scrub.then(|| Version::after(self.version()));
            return Ok(swept);
        }
        if must_scrub {
            swept.first_version = Some(self.scrub(&gone, &notes, matcher).await?);
        }
        self.delete_staged(&staged).await?;
        self.store().delete_all(&doomed).await?;
        self.store().remove_empty_folders();
        Ok(swept)
    }
}
