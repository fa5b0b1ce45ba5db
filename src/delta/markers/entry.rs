//! What the index holds about one key. On disk, and as a delete marker, it takes 44 bytes.

use crate::model::{KeyHash, Rank, RowAddress};

pub const ENTRY_BYTES: usize = 44;
pub type Packed = [u8; ENTRY_BYTES];

/// The other bits of a slot's word hold the kind and the snapshot flag.
pub const SLOTS: u32 = 1 << 29;
const NO_POSITION: i64 = i64::MIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Row = 0,
    Deleted = 1,
    /// A change to the key went to the dead letters.
    Held = 2,
    /// Found by a delete's database position, and leads to the row that it removed. The rank's
    /// `arrival` holds that row's file.
    Vacated = 3,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Row, Self::Deleted, Self::Held, Self::Vacated];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub hash: KeyHash,
    pub kind: Kind,
    pub rank: Rank,
    /// A data file, or a set of markers. The entry counts only while that does.
    pub slot: u32,
    pub row: u32,
}

impl Entry {
    pub fn place(&self) -> RowAddress {
        RowAddress { file: self.slot, row: self.row }
    }

    #[inline(always)]
    pub fn pack(&self) -> Packed {
        let mut packed = [0; ENTRY_BYTES];
        let word = self.slot | u32::from(self.rank.is_snapshot) << 29 | (self.kind as u32) << 30;
        packed[..16].copy_from_slice(&self.hash.0.to_le_bytes());
        packed[16..24].copy_from_slice(&self.rank.position.unwrap_or(NO_POSITION).to_le_bytes());
        packed[24..32].copy_from_slice(&self.rank.arrival.to_le_bytes());
        packed[32..36].copy_from_slice(&word.to_le_bytes());
        packed[36..40].copy_from_slice(&self.row.to_le_bytes());
        packed[40..].copy_from_slice(&self.rank.overlap.to_le_bytes());
        packed
    }

    #[inline(always)]
    pub fn unpack(packed: &Packed) -> Self {
        let word = u32::from_le_bytes(field(packed, 32));
        Self {
            hash: hash(packed),
            kind: Kind::ALL[word as usize >> 30],
            rank: Rank {
                epoch: 0,
                position: Some(i64::from_le_bytes(field(packed, 16))).filter(|position| *position != NO_POSITION),
                overlap: u32::from_le_bytes(field(packed, 40)),
                is_snapshot: word & SLOTS != 0,
                arrival: i64::from_le_bytes(field(packed, 24)),
            },
            slot: word % SLOTS,
            row: u32::from_le_bytes(field(packed, 36)),
        }
    }
}

#[inline(always)]
pub fn hash(packed: &Packed) -> KeyHash {
    KeyHash(u128::from_le_bytes(field(packed, 0)))
}

#[inline(always)]
fn field<const N: usize>(packed: &Packed, at: usize) -> [u8; N] {
    packed[at..].first_chunk().copied().unwrap_or([0; N])
}
