//! Sets aside the files that have not changed since they were read to their end, and finds the positions in the ledger
//! that the others may continue. Neither is held in memory beyond eight bytes a file.

use std::collections::HashSet;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::listing::{self, Input, Listed};
use super::matching::{is_compressed, split};
use super::position::FileKey;
use super::rotation;
use crate::delta::Ledger;
use crate::model::{FileField, FileId, Positions};

pub struct Known {
    /// Those that are new or have changed.
    pub files: Vec<Listed>,
    unchanged: Vec<u64>,
    /// The table's, with those of the ledger that matter.
    pub positions: Positions,
}

impl Known {
    pub fn new(input: &Input, positions: &Positions, ledger: &Ledger) -> Result<Self> {
        let mut unchanged = Vec::new();
        let files = listing::list(input, |file| {
            let in_ledger =
                || anyhow::Ok(ledger.file(&file.key.file)?.and_then(|record| record.get(FileField::Finished)));
            let finished =
                positions.get(&file.key.id(FileField::Finished)).copied().map_or_else(in_ledger, |it| Ok(Some(it)))?;
            unchanged.extend((finished == Some(file.version)).then(|| xxh3_64(file.key.file.path.as_bytes())));
            Ok(finished != Some(file.version))
        })?;
        unchanged.sort_unstable();
        let mut known = Self { files, unchanged, positions: positions.clone() };
        if !known.files.is_empty() {
            known.add_candidates(input, ledger)?;
        }
        Ok(known)
    }

    pub fn count(&self) -> usize {
        self.files.len() + self.unchanged.len()
    }

    pub fn is_unchanged(&self, file: &FileId) -> bool {
        file.displaced.is_none() && self.unchanged.binary_search(&xxh3_64(file.path.as_bytes())).is_ok()
    }

    /// More than [matching](super::matching) could choose: by identity, by a name or its rotations, and by folder.
    fn add_candidates(&mut self, input: &Input, ledger: &Ledger) -> Result<()> {
        let stems = |name: &str| rotation::originals(name).into_iter().chain([rotation::uncompressed(name).to_owned()]);
        let identities = HashSet::<_>::from_iter(self.files.iter().map(|file| file.stamp.identity));
        let names = HashSet::<_>::from_iter(self.files.iter().flat_map(|file| {
            let name = split(&file.key).1;
            stems(name)
                .chain(rotation::lower_numbers(name, |_| true).into_iter().map(|(name, _)| name))
                .map(|it| xxh3_64(it.as_bytes()))
        }));
        let packed = HashSet::<_>::from_iter(
            self.files.iter().filter(|file| is_compressed(&file.key)).map(|file| split(&file.key).0),
        );
        let mut found = Positions::new();
        ledger.for_each_file(|record| {
            let key = FileKey { pipeline: input.pipeline.clone(), file: record.file.clone() };
            let (folder, name) = split(&key);
            let may_matter = names.contains(&xxh3_64(rotation::uncompressed(name).as_bytes()))
                || record.get(FileField::Identity).is_some_and(|identity| identities.contains(&identity))
                || (packed.contains(folder) && !is_compressed(&key));
            if may_matter && !self.is_unchanged(&key.file) {
                found.extend(record.fields().map(|(field, number)| (key.id(field), number)));
            }
        })?;
        self.positions.append(&mut found);
        Ok(())
    }
}
