//! Which of a table's files the log still needs, however it spells their paths. No I/O.

use anyhow::Result;
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::delta::log::actions::{Action, DeletionVector, object_path};
use crate::model::Timestamp;

pub struct Needed {
    cutoff: Timestamp,
    kept: HashSet<u128>,
    /// Files that were removed before the cutoff.
    released: HashSet<u128>,
}

/// Some disks take `c=US` and `c=us` for one folder, and list it under either name.
pub fn by_path(relative: &str) -> u128 {
    xxh3_128_with_seed(relative.trim_start_matches("./").replace("/./", "/").to_lowercase().as_bytes(), 0)
}

/// A link, a mount or another scheme can give one file many absolute paths.
fn by_name(path: &str) -> u128 {
    xxh3_128_with_seed(path.rsplit('/').next().unwrap_or(path).as_bytes(), 1)
}

fn key(path: &str) -> u128 {
    if path.starts_with('/') || path.contains(":/") { by_name(path) } else { by_path(path) }
}

impl Needed {
    pub fn new(cutoff: Timestamp) -> Self {
        Self { cutoff, kept: HashSet::default(), released: HashSet::default() }
    }

    pub fn add(&mut self, actions: &[Action]) -> Result<()> {
        let added =
            actions.iter().flat_map(|action| &action.add).map(|add| (&add.path, &add.deletion_vector, i64::MAX));
        let removed = actions.iter().flat_map(|action| &action.remove);
        let removed =
            removed.map(|remove| (&remove.path, &remove.deletion_vector, remove.deletion_timestamp.unwrap_or(0)));
        for (path, vector, until) in added.chain(removed) {
            let vector = vector.as_ref().filter(|vector| !vector.storage_type.is_empty());
            let paths = vector.map(DeletionVector::file).transpose()?.flatten().into_iter().chain([object_path(path)]);
            if until > self.cutoff.millis() { &mut self.kept } else { &mut self.released }
                .extend(paths.map(|path| key(&path)));
        }
        Ok(())
    }

    pub fn keeps(&self, relative: &str) -> bool {
        self.kept.contains(&by_path(relative)) || self.kept.contains(&by_name(relative))
    }

    /// Whether the file is known to have been committed, and so is no upload that still awaits its commit.
    pub fn has_released(&self, relative: &str) -> bool {
        self.released.contains(&by_path(relative))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::delta::log::actions::Add;

    #[test]
    fn a_live_file_is_kept_however_its_path_is_spelled() {
        for spelled in
            ["c=US/x.parquet", "./c=us/x.parquet", "c%3Dus/x.parquet", "dbfs:/mnt/t/c=us/x.parquet", "/link/x.parquet"]
        {
            let (mut needed, add) = (Needed::new(Timestamp(0)), Add { path: spelled.to_owned(), ..Add::default() });
            needed.add(&[Action { add: Some(Box::new(add)), ..Action::default() }]).unwrap();
            assert!(needed.keeps("c=us/x.parquet") && !needed.keeps("c=us/y.parquet"), "{spelled}");
        }
    }
}
