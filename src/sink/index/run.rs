//! An unchanging set of index entries, in memory or in a temporary file.
//!
//! Entries are grouped by their hashes' first bits, and a directory says where each group starts.
//! So a run is built with no comparison, and a key costs at most one read.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::block::{BLOCK_BITS, BLOCK_ENTRIES, Block};
use crate::delta::disk_failure;
use crate::delta::markers::{ENTRY_BYTES, Entry, Packed, entry};
use crate::model::KeyHash;

/// The entries in a group, as a power of two.
const GROUP_IN_MEMORY: u32 = 2;
const GROUP_ON_DISK: u32 = 4;
/// A merge holds about this many entries at a time.
const MERGED_BITS: u32 = 16;
/// An estimate looks at about this many entries.
const SAMPLED_BITS: u32 = 6;

pub struct Run {
    bits: u32,
    /// One more than there are groups.
    starts: Vec<u32>,
    entries: Entries,
}

enum Entries {
    Memory {
        blocks: Vec<Block>,
        /// Each entry's block and its index there, in order of group. The bits that those leave hold a tag.
        places: Vec<u32>,
        /// Each group's marks together. Most keys are in one run of many, and these fit the processor's cache.
        sieves: Vec<u32>,
    },
    Disk(File),
}

#[derive(Clone, Copy)]
pub enum Medium {
    Memory,
    /// With the most bytes that the directory may take.
    Disk(usize),
}

/// The first bits of a hash choose its group, and the last ten its mark.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(u32);

impl Digest {
    /// Leaves the mark's bits alone.
    const MOST_BITS: u32 = 22;

    #[inline(always)]
    pub fn of(hash: KeyHash) -> Self {
        Self((hash.0 >> 96) as u32)
    }

    #[inline(always)]
    fn group(self, bits: u32) -> usize {
        (u64::from(self.0) >> (32 - bits)) as usize
    }

    /// Its last bits, in those of a place that are not `used`.
    #[inline(always)]
    fn tag(self, used: u32) -> u32 {
        self.0.wrapping_mul(used.wrapping_add(1))
    }

    /// Two bits of a word.
    #[inline(always)]
    fn mark(self) -> u32 {
        1 << (self.0 & 31) | 1 << (self.0 >> 5 & 31)
    }
}

fn bits_for(entries: usize, group_bits: u32) -> u32 {
    entries.max(1).next_power_of_two().ilog2().saturating_sub(group_bits).min(30)
}

/// Sorts items into `groups` by counting. Gives them in that order, and where each group starts.
#[inline(always)]
fn distribute<I, T: Copy>(
    items: &[I],
    groups: usize,
    blank: T,
    place: impl Fn(&I) -> (usize, T),
) -> (Vec<T>, Vec<u32>) {
    let (mut sorted, mut starts, mut sum) = (vec![blank; items.len()], vec![0; groups + 1], 0);
    items.iter().for_each(|item| starts[place(item).0] += 1);
    for end in &mut starts {
        sum += *end;
        *end = sum;
    }
    for (group, value) in items.iter().rev().map(place) {
        starts[group] -= 1;
        sorted[starts[group] as usize] = value;
    }
    (sorted, starts)
}

/// A run in memory that is being made.
#[derive(Default)]
pub struct RunBuilder {
    blocks: Vec<Block>,
    entries: Vec<(Digest, u32)>,
}

impl RunBuilder {
    pub fn with_capacity(entries: usize) -> Self {
        Self { blocks: Vec::new(), entries: Vec::with_capacity(entries) }
    }

    /// Has an entry of the next block count.
    #[inline(always)]
    pub fn admit(&mut self, index: usize, hash: KeyHash) {
        self.entries.push((Digest::of(hash), (self.blocks.len() << BLOCK_BITS | index) as u32));
    }

    pub fn push(&mut self, block: Block) {
        self.blocks.push(block);
    }

    fn extend(&mut self, entries: &[Entry]) {
        for entries in entries.chunks(BLOCK_ENTRIES) {
            entries.iter().enumerate().for_each(|(index, entry)| self.admit(index, entry.hash));
            self.push(Block::new(entries));
        }
    }

    pub fn finish(self) -> Run {
        let bits = bits_for(self.entries.len(), GROUP_IN_MEMORY).min(Digest::MOST_BITS);
        let used = used_bits(&self.blocks);
        let place = |(digest, place): &(Digest, u32)| (digest.group(bits), digest.tag(used) | place);
        let (places, starts) = distribute(&self.entries, 1 << bits, 0, place);
        let mut sieves = vec![0; 1 << bits];
        self.entries.iter().for_each(|(digest, _)| sieves[digest.group(bits)] |= digest.mark());
        Run { bits, starts, entries: Entries::Memory { blocks: self.blocks, places, sieves } }
    }
}

/// The bits of a place that lead to its entry.
#[inline(always)]
fn used_bits(blocks: &[Block]) -> u32 {
    ((blocks.len().next_power_of_two() << BLOCK_BITS) - 1) as u32
}

#[inline(always)]
fn locate(blocks: &[Block], place: u32) -> (&Block, usize) {
    let place = place & used_bits(blocks);
    (&blocks[place as usize >> BLOCK_BITS], place as usize % BLOCK_ENTRIES)
}

impl Run {
    pub fn new(entries: &[Entry]) -> Self {
        let mut run = RunBuilder::with_capacity(entries.len());
        run.extend(entries);
        run.finish()
    }

    /// The entries of `runs` that are still live, as one run.
    pub fn merge(runs: &[&Run], medium: Medium, is_live: impl Fn(&Entry) -> bool) -> Result<Self> {
        let most: usize = runs.iter().map(|run| run.len()).sum();
        anyhow::ensure!(u32::try_from(most).is_ok(), "a keyed table can hold about four billion rows; split it");
        let Medium::Disk(directory) = medium else {
            let (mut merged, mut waiting) = (RunBuilder::with_capacity(most), Vec::new());
            for run in runs {
                run.for_each(|entry| {
                    waiting.extend(Some(entry).filter(&is_live));
                    if waiting.len() == BLOCK_ENTRIES {
                        merged.extend(&std::mem::replace(&mut waiting, Vec::with_capacity(BLOCK_ENTRIES)));
                    }
                })?;
            }
            merged.extend(&waiting);
            return Ok(merged.finish());
        };
        let bits = bits_for(most, GROUP_ON_DISK).min((directory / 4).max(1 << 10).ilog2());
        let (step_bits, mut file) =
            (bits_for(most, MERGED_BITS).min(bits), tempfile::tempfile().with_context(disk_failure)?);
        let (mut starts, mut gathered, mut written) = (Vec::with_capacity((1 << bits) + 1), Vec::new(), 0);
        for step in 0..1 << step_bits {
            gathered.clear();
            for run in runs {
                run.read(covering(step, step_bits, run.bits), |entry| {
                    if Digest::of(entry.hash).group(step_bits) == step && is_live(&entry) {
                        gathered.push(entry.pack());
                    }
                })?;
            }
            let groups = covering(step, step_bits, bits);
            let place = |packed: &Packed| (Digest::of(entry::hash(packed)).group(bits) - groups.start, *packed);
            let (sorted, own) = distribute(&gathered, groups.len(), [0; ENTRY_BYTES], place);
            starts.extend(own[..groups.len()].iter().map(|start| written + start));
            written += sorted.len() as u32;
            file.write_all(sorted.as_flattened()).with_context(disk_failure)?;
        }
        starts.push(written);
        Ok(Self { bits, starts, entries: Entries::Disk(file) })
    }

    pub fn len(&self) -> usize {
        self.starts.last().map_or(0, |end| *end as usize)
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.entries, Entries::Disk(_))
    }

    pub fn memory(&self) -> usize {
        let Entries::Memory { blocks, places, sieves } = &self.entries else { return size_of_val(&self.starts[..]) };
        (self.starts.len() + places.len() + sieves.len()) * 4 + blocks.iter().map(Block::memory).sum::<usize>()
    }

    #[inline(always)]
    fn read(&self, groups: Range<usize>, each: impl FnMut(Entry)) -> Result<()> {
        let span = self.starts[groups.start] as usize..self.starts[groups.end] as usize;
        match &self.entries {
            Entries::Memory { blocks, places, .. } => {
                places[span].iter().map(|place| locate(blocks, *place)).map(|(it, at)| it.entry(at)).for_each(each)
            }
            Entries::Disk(file) => {
                let mut packed = vec![[0; ENTRY_BYTES]; span.len()];
                let offset = (span.start * ENTRY_BYTES) as u64;
                file.read_exact_at(packed.as_flattened_mut(), offset).with_context(disk_failure)?;
                packed.iter().map(Entry::unpack).for_each(each);
            }
        }
        Ok(())
    }

    /// Adds each entry that has one of the `wanted` keys, with that key's index.
    pub fn find(&self, keys: &[KeyHash], wanted: &[(Digest, u32)], found: &mut Vec<(usize, Entry)>) -> Result<()> {
        let Entries::Memory { blocks, places, sieves } = &self.entries else {
            return wanted.iter().try_for_each(|(digest, key)| {
                let (group, key) = (digest.group(self.bits), *key as usize);
                self.read(group..group + 1, |entry| found.extend((entry.hash == keys[key]).then_some((key, entry))))
            });
        };
        // A step at a time for all keys, so that the reads which miss the cache overlap.
        let (mut sifted, mut count, used) = (wanted.to_vec(), 0, used_bits(blocks));
        for (digest, key) in wanted {
            sifted[count] = (*digest, *key);
            count += usize::from(digest.mark() & !sieves[digest.group(self.bits)] == 0);
        }
        let span = |group: usize| self.starts[group] as usize..self.starts[group + 1] as usize;
        let spans: Vec<_> = sifted[..count].iter().map(|(digest, _)| span(digest.group(self.bits))).collect();
        let mut tagged = Vec::new();
        for ((digest, key), span) in sifted.into_iter().zip(spans) {
            for place in places[span].iter().filter(|place| *place & !used == digest.tag(used)) {
                tagged.push((key as usize, locate(blocks, *place)));
            }
        }
        let entries = tagged.into_iter().map(|(key, (block, index))| (key, block.entry(index)));
        found.extend(entries.filter(|(key, entry)| entry.hash == keys[*key]));
        Ok(())
    }

    /// About how many entries are `counted`. Hashes are random, so the first groups are a fair sample.
    pub fn estimate(&self, is_counted: impl Fn(&Entry) -> bool) -> Result<usize> {
        let (mut seen, mut counted) = (0, 0);
        self.read(covering(0, bits_for(self.len(), SAMPLED_BITS).min(self.bits), self.bits), |entry| {
            seen += 1;
            counted += usize::from(is_counted(&entry));
        })?;
        Ok((self.len() * counted).checked_div(seen).unwrap_or(self.len()))
    }

    pub fn for_each(&self, mut each: impl FnMut(Entry)) -> Result<()> {
        let step_bits = bits_for(self.len(), MERGED_BITS).min(self.bits);
        (0..1 << step_bits).try_for_each(|step| self.read(covering(step, step_bits, self.bits), &mut each))
    }
}

/// The groups of `bits` that hold all the hashes whose first `step_bits` are `step`.
fn covering(step: usize, step_bits: u32, bits: u32) -> Range<usize> {
    let first = (step << bits) >> step_bits;
    first..(((step + 1) << bits) >> step_bits).max(first + 1)
}
