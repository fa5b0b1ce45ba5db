//! An unchanging set of index entries, in memory or in a temporary file.
//!
//! Entries are grouped by their hashes' first bits, and a directory says where each group starts.
//! So a run is built with no comparison, and a key costs at most one read.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::delta::disk_failure;
use crate::delta::markers::{ENTRY_BYTES, Entry, Packed, entry};
use crate::model::KeyHash;

/// The entries in a group, as a power of two.
const GROUP_IN_MEMORY: u32 = 2;
const GROUP_ON_DISK: u32 = 4;
/// A merge holds about this many entries at a time.
const MERGED_BITS: u32 = 16;

pub struct Run {
    bits: u32,
    /// One more than there are groups.
    starts: Vec<u32>,
    entries: Entries,
}

enum Entries {
    /// With a sieve for each group: its entries' marks together. Most keys are in one run of many, and
    /// the sieves fit the processor's cache where the entries do not.
    Memory(Vec<Packed>, Vec<u32>),
    Disk(File),
}

#[derive(Clone, Copy)]
pub enum Medium {
    Memory,
    /// With the most bytes that the directory may take.
    Disk(usize),
}

#[inline(always)]
fn group(hash: KeyHash, bits: u32) -> usize {
    ((hash.0 >> 96) as u64 >> (32 - bits)) as usize
}

/// Two bits of a word, chosen by bits of the hash that do not choose its group.
#[inline(always)]
fn mark(hash: KeyHash) -> u32 {
    1 << (hash.0 & 31) | 1 << (hash.0 >> 5 & 31)
}

fn bits_for(entries: usize, group_bits: u32) -> u32 {
    entries.max(1).next_power_of_two().ilog2().saturating_sub(group_bits).min(30)
}

/// Appends `entries`, which all lie in `groups`, to `out` in order of group. Gives each group's size.
fn distribute(entries: &[Packed], bits: u32, groups: Range<usize>, out: &mut Vec<Packed>) -> Vec<u32> {
    let index = |packed| group(entry::hash(packed), bits) - groups.start;
    let mut sizes = vec![0; groups.len()];
    entries.iter().for_each(|packed| sizes[index(packed)] += 1);
    let base = out.len() as u32;
    let mut next: Vec<u32> = sizes.iter().scan(base, |sum, size| Some(std::mem::replace(sum, *sum + size))).collect();
    out.resize(out.len() + entries.len(), [0; ENTRY_BYTES]);
    for packed in entries {
        let at = &mut next[index(packed)];
        out[*at as usize] = *packed;
        *at += 1;
    }
    sizes
}

fn extend_starts(starts: &mut Vec<u32>, sizes: Vec<u32>) {
    let end = starts.last().copied().unwrap_or(0);
    starts.extend(sizes.into_iter().scan(end, |sum, size| {
        *sum += size;
        Some(*sum)
    }));
}

impl Entries {
    fn in_memory(grouped: Vec<Packed>, bits: u32) -> Self {
        let mut sieves = vec![0; 1 << bits];
        grouped.iter().map(entry::hash).for_each(|hash| sieves[group(hash, bits)] |= mark(hash));
        Self::Memory(grouped, sieves)
    }
}

impl Run {
    pub fn new(entries: &[Packed]) -> Self {
        let (bits, mut grouped) = (bits_for(entries.len(), GROUP_IN_MEMORY), Vec::with_capacity(entries.len()));
        let mut starts = Vec::with_capacity((1 << bits) + 1);
        starts.push(0);
        extend_starts(&mut starts, distribute(entries, bits, 0..1 << bits, &mut grouped));
        Self { bits, starts, entries: Entries::in_memory(grouped, bits) }
    }

    /// The entries of `runs` that are still live, as one run.
    pub fn merge(runs: &[&Run], medium: Medium, is_live: impl Fn(&Entry) -> bool) -> Result<Self> {
        let most: usize = runs.iter().map(|run| run.len()).sum();
        anyhow::ensure!(u32::try_from(most).is_ok(), "a keyed table can hold about four billion rows; split it");
        let (bits, mut file, mut grouped) = match medium {
            Medium::Memory => (bits_for(most, GROUP_IN_MEMORY), None, Vec::with_capacity(most)),
            Medium::Disk(directory) => {
                let bits = bits_for(most, GROUP_ON_DISK).min((directory / 4).max(1 << 10).ilog2());
                (bits, Some(tempfile::tempfile().with_context(disk_failure)?), Vec::new())
            }
        };
        let step_bits = bits_for(most, MERGED_BITS).min(bits);
        let (mut starts, mut gathered, mut scratch) = (Vec::with_capacity((1 << bits) + 1), Vec::new(), Vec::new());
        starts.push(0);
        for step in 0..1 << step_bits {
            gathered.clear();
            for run in runs {
                let found = run.read(covering(step, step_bits, run.bits), &mut scratch)?.iter();
                gathered.extend(
                    found.filter(|packed| {
                        group(entry::hash(packed), step_bits) == step && is_live(&Entry::unpack(packed))
                    }),
                );
            }
            extend_starts(&mut starts, distribute(&gathered, bits, covering(step, step_bits, bits), &mut grouped));
            if let Some(file) = &mut file {
                file.write_all(grouped.as_flattened()).with_context(disk_failure)?;
                grouped.clear();
            }
        }
        grouped.shrink_to_fit();
        Ok(Self { bits, starts, entries: file.map_or_else(|| Entries::in_memory(grouped, bits), Entries::Disk) })
    }

    pub fn len(&self) -> usize {
        self.starts.last().map_or(0, |end| *end as usize)
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.entries, Entries::Disk(_))
    }

    pub fn memory(&self) -> usize {
        size_of_val(&self.starts[..])
            + match &self.entries {
                Entries::Memory(entries, sieves) => size_of_val(&entries[..]) + size_of_val(&sieves[..]),
                Entries::Disk(_) => 0,
            }
    }

    fn read<'a>(&'a self, groups: Range<usize>, scratch: &'a mut Vec<Packed>) -> Result<&'a [Packed]> {
        let span = self.starts[groups.start] as usize..self.starts[groups.end] as usize;
        match &self.entries {
            Entries::Memory(entries, _) => Ok(&entries[span]),
            Entries::Disk(file) => {
                scratch.resize(span.len(), [0; ENTRY_BYTES]);
                let offset = (span.start * ENTRY_BYTES) as u64;
                file.read_exact_at(scratch.as_flattened_mut(), offset).with_context(disk_failure)?;
                Ok(scratch)
            }
        }
    }

    /// Adds each entry that has one of the keys, with that key's number.
    pub fn find(&self, keys: &[(KeyHash, usize)], found: &mut Vec<(usize, Entry)>) -> Result<()> {
        let may_have = |hash: KeyHash| match &self.entries {
            Entries::Memory(_, sieves) => mark(hash) & !sieves[group(hash, self.bits)] == 0,
            Entries::Disk(_) => true,
        };
        let mut scratch = Vec::new();
        for (hash, number) in keys.iter().filter(|(hash, _)| may_have(*hash)) {
            let group = group(*hash, self.bits);
            let matches =
                self.read(group..group + 1, &mut scratch)?.iter().filter(|packed| entry::hash(packed) == *hash);
            found.extend(matches.map(|packed| (*number, Entry::unpack(packed))));
        }
        Ok(())
    }

    pub fn for_each(&self, mut each: impl FnMut(Entry)) -> Result<()> {
        let (step_bits, mut scratch) = (bits_for(self.len(), MERGED_BITS).min(self.bits), Vec::new());
        for step in 0..1 << step_bits {
            self.read(covering(step, step_bits, self.bits), &mut scratch)?
                .iter()
                .map(Entry::unpack)
                .for_each(&mut each);
        }
        Ok(())
    }
}

/// The groups of `bits` that hold all the hashes whose first `step_bits` are `step`.
fn covering(step: usize, step_bits: u32, bits: u32) -> Range<usize> {
    let first = (step << bits) >> step_bits;
    first..(((step + 1) << bits) >> step_bits).max(first + 1)
}
