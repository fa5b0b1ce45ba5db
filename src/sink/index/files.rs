//! Keeps the index in step with the table's data files, whoever adds, masks or removes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use futures::{StreamExt, TryStreamExt, stream};
use roaring::RoaringTreemap;

use super::load::{self, Loading};
use super::{KeyIndex, Stored};
use crate::delta::log::actions::{Add, object_path};
use crate::delta::read::Projection;
use crate::delta::{Table, Version, mask};
use crate::model::{Column, DELETED};

/// Further behind than this, the list of files is cheaper than the entries.
const FOLLOWED_VERSIONS: u64 = 200;
const PARALLEL_OPENS: usize = 8;

/// Each file that has changed, by its path: as it is now, or `None` if it has left the table.
type Changed = BTreeMap<String, Option<Add>>;

impl Stored {
    /// Masked ones too.
    pub(super) fn all(&self) -> RoaringTreemap {
        let mut rows = RoaringTreemap::new();
        rows.insert_range(..self.rows);
        rows
    }
}

impl KeyIndex {
    pub(super) async fn follow_files(&mut self, table: &Table) -> Result<()> {
        let is_near =
            self.version.is_some_and(|version| Version::after(table.version()).0 - version.0 <= FOLLOWED_VERSIONS);
        let followed = if is_near { table.log.changed_files(self.version).await? } else { None };
        let loaded_at_once = followed.is_none();
        let changed = match followed {
            Some(changed) => changed,
            None => self.changed_in_list(table).await?,
        };
        let mut added = Vec::new();
        for (path, file) in changed {
            match file {
                Some(file) => added.push((path, file)),
                None => self.forget(&path),
            }
        }
        let masks = mask::load_all(&self.store, added.iter().map(|(_, file)| file)).await?;
        let mut unread = Vec::new();
        for ((path, file), mask) in added.into_iter().zip(masks.into_iter().map(Arc::new)) {
            // A restore can bring back rows whose entries a merge has dropped.
            let known = self.paths.get(&path).filter(|slot| self.index.slots.0[*slot].is_subset(&mask));
            if let Some((slot, stored)) = known.and_then(|slot| Some((*slot, self.files.get_mut(slot)?))) {
                stored.file = file;
                self.index.set_mask(slot, mask);
            } else {
                self.forget(&path);
                let slot = self.index.open_slot(mask.clone());
                self.paths.insert(path, slot);
                unread.push((file, slot, mask));
            }
        }
        // First, so that a compacted file's keys take the place of those that it was made of.
        self.index.sweep().await?;
        if unread.is_empty() {
            return Ok(());
        }

        // Columns of keys take several times their size in Parquet on their way into runs.
        let _permit =
            self.budgets.workspace.acquire(unread.iter().map(|(file, ..)| file.size as usize * 8).sum()).await;
        let slots = Vec::from_iter(unread.iter().map(|(_, slot, _)| *slot));
        let projection = Arc::new(load::projection(table.existing()?, &self.key)?);
        let (store, files, columns) = (&self.store, &mut self.files, &table.existing()?.columns);
        let key = Vec::from_iter(self.key.iter().filter_map(|name| Column::named(columns, name).cloned()));
        let open = |(file, slot, mask): (Add, _, _)| {
            let loading = Loading { file: file.clone(), slot, mask, projection: projection.clone(), key: key.clone() };
            async move { anyhow::Ok((file, slot, loading.open(store.clone()).await?)) }
        };
        let opened = stream::iter(unread).map(open).buffered(PARALLEL_OPENS).map_ok(|(file, slot, (rows, groups))| {
            files.insert(slot, Stored { file, rows, marked: RoaringTreemap::new() });
            groups
        });
        let mut runs = opened.try_flatten().try_flatten_unordered(store.world.cores());
        while let Some(run) = runs.try_next().await? {
            self.index.insert(run).await?;
        }
        drop(runs);
        for slot in slots.into_iter().filter(|_| self.has_marks).collect::<Vec<_>>() {
            let marked = self.marked_in(&self.files[&slot], table).await?;
            self.files.entry(slot).and_modify(|stored| stored.marked = marked);
        }
        if loaded_at_once { self.index.consolidate().await } else { self.index.settle().await }
    }

    async fn marked_in(&self, stored: &Stored, table: &Table) -> Result<RoaringTreemap> {
        let projection = Projection::new(
            table.existing()?.clone(),
            Vec::from_iter(Column::named(&table.existing()?.columns, DELETED).cloned()),
        );
        let (mut batches, mut marked, mut first) =
            (self.read(&stored.file, stored.all(), projection), RoaringTreemap::new(), 0);
        while let Some(rows) = batches.try_next().await? {
            let flags = rows.columns().iter().filter_map(|flags| flags.as_boolean_opt()).flatten();
            marked.extend((first..).zip(flags).filter(|(_, flag)| *flag == Some(true)).map(|(row, _)| row));
            first += rows.num_rows() as u64;
        }
        Ok(marked)
    }

    fn forget(&mut self, path: &str) {
        if let Some(slot) = self.paths.remove(path) {
            self.files.remove(&slot);
            self.index.close_slot(slot);
        }
    }

    async fn changed_in_list(&self, table: &Table) -> Result<Changed> {
        let mut changed: Changed = self.paths.keys().map(|path| (path.clone(), None)).collect();
        table.log.for_each_file(|file| drop(changed.insert(object_path(&file.path), Some(file)))).await?;
        Ok(changed)
    }
}
