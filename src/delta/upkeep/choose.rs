//! Which files to rewrite together. No I/O.

use std::cmp::Reverse;
use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

use crate::delta::log::actions::Add;

/// A file with this share of its rows masked costs readers more than rewriting it costs.
const HEAVILY_MASKED: f64 = 0.25;
/// With [`Effort::Thrifty`], a file is left until those smaller than it add up to this share of it.
const WORTH_JOINING: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// For a schedule. A replaced file is paid for until the vacuum, so a large one is not rewritten
    /// each time to take in a few rows.
    Thrifty,
    Full,
    /// Also every file that has a masked row.
    Purge,
}

#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub file_bytes: usize,
    pub effort: Effort,
    pub memory: usize,
}

/// As little of a file as choosing needs, since a table may have very many.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The caller's number for it, which falls from older files to newer.
    pub number: u64,
    partition: [u8; 16],
    modified: i64,
    pub live_bytes: u64,
    pub rows: u64,
    is_overmasked: bool,
}

impl Packing {
    /// The rows whose new places can be remembered until a commit.
    pub fn most_rows(&self) -> u64 {
        self.memory as u64 / 16
    }

    /// The files whose log actions can be held until a commit.
    pub fn most_files(&self) -> usize {
        (self.memory / 8192).max(64)
    }

    /// `None` for a file that is good as it is.
    pub fn candidate(&self, file: &Add, number: u64) -> Option<Candidate> {
        // With no statistics, a row is taken to be small.
        let rows = file.rows().unwrap_or(file.size / 8);
        let masked_share =
            file.deletion_vector.as_ref().map_or(0.0, |vector| vector.cardinality as f64 / rows.max(1) as f64);
        let live_bytes = (file.size as f64 * (1.0 - masked_share)) as u64;
        let is_overmasked =
            masked_share >= HEAVILY_MASKED || (self.effort == Effort::Purge && file.deletion_vector.is_some());
        let is_small = live_bytes < self.file_bytes as u64 * 3 / 4 && file.clustering_provider.is_none();
        (is_small || is_overmasked).then(|| {
            let mut hasher = Xxh3::new();
            file.partition_values.hash(&mut hasher);
            let partition = hasher.digest128().to_le_bytes();
            Candidate { number, partition, modified: file.modification_time, live_bytes, rows, is_overmasked }
        })
    }

    /// Each group is oldest first. None has more than `most_rows`, but for one file.
    pub fn groups(&self, mut candidates: Vec<Candidate>, most_rows: u64) -> Vec<Vec<Candidate>> {
        candidates.sort_unstable_by_key(|file| (file.partition, file.modified, Reverse(file.number)));
        let mut groups = Vec::new();
        let mut close = |group: Vec<Candidate>| {
            if group.len() > 1 || group.iter().any(|file| file.is_overmasked) {
                groups.push(group);
            }
        };
        for files in candidates.chunk_by(|a, b| a.partition == b.partition) {
            let largest = match self.effort {
                Effort::Thrifty => worth_joining(files.iter().map(|file| file.live_bytes).collect()),
                Effort::Full | Effort::Purge => u64::MAX,
            };
            let (mut group, mut bytes, mut rows) = (Vec::new(), 0, 0);
            for file in files.iter().filter(|file| file.live_bytes <= largest || file.is_overmasked) {
                let is_full = bytes >= 2 * self.file_bytes as u64 || group.len() >= self.most_files();
                if is_full || file.rows.saturating_add(rows) > most_rows {
                    close(std::mem::take(&mut group));
                    (bytes, rows) = (0, 0);
                }
                (bytes, rows) = (file.live_bytes.saturating_add(bytes), file.rows.saturating_add(rows));
                group.push(*file);
            }
            close(group);
        }
        groups
    }
}

/// The size of the largest file that the smaller ones make it worth rewriting.
fn worth_joining(mut sizes: Vec<u64>) -> u64 {
    sizes.sort_unstable();
    let smaller = sizes.iter().scan(0, |sum, size| Some(std::mem::replace(sum, *sum + size)));
    let worthy = sizes
        .iter()
        .zip(smaller)
        .filter(|(size, smaller)| **size < 1 << 20 || *smaller as f64 >= **size as f64 * WORTH_JOINING);
    worthy.last().map_or(0, |(size, _)| *size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_leaves_a_large_file_until_enough_has_gathered_beside_it() {
        let sizes = |effort, mebibytes: &[u64]| {
            let packing = Packing { file_bytes: 128 << 20, effort, memory: 1 << 30 };
            let files = (0..)
                .zip(mebibytes.iter().rev())
                .filter_map(|(number, size)| packing.candidate(&Add { size: size << 20, ..Add::default() }, number));
            let groups = packing.groups(files.collect(), u64::MAX);
            groups.iter().map(|group| group.iter().map(|file| file.live_bytes >> 20).collect()).collect::<Vec<Vec<_>>>()
        };
        assert_eq!(sizes(Effort::Thrifty, &[60, 2, 2, 120]), [[2, 2]]);
        assert_eq!(sizes(Effort::Thrifty, &[60, 8, 8]), [[60, 8, 8]]);
        assert_eq!(sizes(Effort::Full, &[60, 2, 2, 120]), [[60, 2, 2]]);
        assert!(sizes(Effort::Full, &[60, 120]).is_empty());
    }
}
