//! A few thousand index entries as columns, each only as wide as its values differ.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef};

use crate::delta::markers::{Entry, Kind};
use crate::model::{Column, KeyHash, Rank};

pub const BLOCK_BITS: u32 = 13;
pub const BLOCK_ENTRIES: usize = 1 << BLOCK_BITS;
pub const NO_POSITION: i64 = i64::MIN;

pub struct Block {
    pub keys: Keys,
    pub positions: Numbers,
    pub overlaps: Numbers,
    pub snapshots: Numbers,
    pub arrivals: Numbers,
    pub kinds: Numbers,
    pub slots: Numbers,
    pub rows: Numbers,
}

pub enum Keys {
    Hashes(Vec<KeyHash>),
    /// The commonest kind of key takes far less than its hash.
    Longs(Numbers),
}

/// The least, and how far above it each one is.
pub struct Numbers(i64, Offsets);

enum Offsets {
    None,
    Short(Vec<u16>),
    Medium(Vec<u32>),
    Long(Vec<u64>),
}

impl Numbers {
    pub fn all(value: i64) -> Self {
        Self(value, Offsets::None)
    }

    pub fn new(values: impl Iterator<Item = i64> + Clone) -> Self {
        let first = values.clone().next().unwrap_or(0);
        if values.clone().fold(0, |differences, value| differences | (value ^ first)) == 0 {
            return Self::all(first);
        }
        let (least, most) = values.clone().fold((first, first), |(least, most), it| (least.min(it), most.max(it)));
        let offsets = values.map(|value| value.wrapping_sub(least) as u64);
        let offsets = match most.abs_diff(least) {
            ..=0xFFFF => Offsets::Short(offsets.map(|offset| offset as u16).collect()),
            0x1_0000..=0xFFFF_FFFF => Offsets::Medium(offsets.map(|offset| offset as u32).collect()),
            _ => Offsets::Long(offsets.collect()),
        };
        Self(least, offsets)
    }

    #[inline(always)]
    fn get(&self, index: usize) -> i64 {
        self.0.wrapping_add_unsigned(match &self.1 {
            Offsets::None => 0,
            Offsets::Short(offsets) => offsets[index].into(),
            Offsets::Medium(offsets) => offsets[index].into(),
            Offsets::Long(offsets) => offsets[index],
        })
    }

    fn memory(&self) -> usize {
        match &self.1 {
            Offsets::None => 0,
            Offsets::Short(offsets) => size_of_val(&offsets[..]),
            Offsets::Medium(offsets) => size_of_val(&offsets[..]),
            Offsets::Long(offsets) => size_of_val(&offsets[..]),
        }
    }
}

impl Keys {
    /// Shows `each` the hash of every row.
    pub fn new(columns: &[ArrayRef], key: &[Column], mut each: impl FnMut(usize, KeyHash)) -> Result<Self> {
        if let [only] = columns
            && KeyHash::is_of_long(key)
            && let Some(values) = only.as_primitive_opt::<Int64Type>().filter(|values| values.null_count() == 0)
        {
            KeyHash::of_rows(columns, key, each)?;
            return Ok(Self::Longs(Numbers::new(values.values().iter().copied())));
        }
        let mut hashes = Vec::with_capacity(columns.first().map_or(0, Array::len));
        KeyHash::of_rows(columns, key, |row, hash| each(row, *hashes.push_mut(hash)))?;
        Ok(Self::Hashes(hashes))
    }
}

impl Block {
    pub fn new(entries: &[Entry]) -> Self {
        let column = |field: fn(&Entry) -> i64| Numbers::new(entries.iter().map(field));
        Self {
            keys: Keys::Hashes(entries.iter().map(|entry| entry.hash).collect()),
            positions: column(|entry| entry.rank.position.unwrap_or(NO_POSITION)),
            overlaps: column(|entry| entry.rank.overlap.into()),
            snapshots: column(|entry| entry.rank.is_snapshot.into()),
            arrivals: column(|entry| entry.rank.arrival),
            kinds: column(|entry| entry.kind as i64),
            slots: column(|entry| entry.slot.into()),
            rows: column(|entry| entry.row.into()),
        }
    }

    #[inline(always)]
    pub fn hash(&self, index: usize) -> KeyHash {
        match &self.keys {
            Keys::Hashes(hashes) => hashes[index],
            Keys::Longs(values) => KeyHash::of_long(values.get(index)),
        }
    }

    #[inline(always)]
    pub fn entry(&self, index: usize) -> Entry {
        let rank = Rank {
            epoch: 0,
            position: Some(self.positions.get(index)).filter(|position| *position != NO_POSITION),
            overlap: self.overlaps.get(index) as u32,
            is_snapshot: self.snapshots.get(index) != 0,
            arrival: self.arrivals.get(index),
        };
        let (kind, slot, row) =
            (Kind::ALL[self.kinds.get(index) as usize], self.slots.get(index), self.rows.get(index));
        Entry { hash: self.hash(index), kind, rank, slot: slot as u32, row: row as u32 }
    }

    pub fn memory(&self) -> usize {
        let Self { keys, positions, overlaps, snapshots, arrivals, kinds, slots, rows } = self;
        let keys = match keys {
            Keys::Hashes(hashes) => size_of_val(&hashes[..]),
            Keys::Longs(values) => values.memory(),
        };
        let others = [positions, overlaps, snapshots, arrivals, kinds, slots, rows].map(Numbers::memory);
        size_of::<Self>() + keys + others.iter().sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_from_the_narrowest_width_that_holds_them() {
        let spans =
            [(7, 7, 0), (-1, 0xFFFE, 2), (-1, 0xFFFF, 4), (1, 1 << 32, 4), (0, 1 << 32, 8), (i64::MIN, i64::MAX, 8)];
        for (least, most, width) in spans {
            let numbers = Numbers::new([most, least].into_iter());
            assert_eq!((numbers.get(0), numbers.get(1), numbers.memory()), (most, least, 2 * width));
        }
    }
}
