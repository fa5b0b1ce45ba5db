//! An event's `source` block: its table, its time, and its place in its database's log.
//!
//! Positions are a stored format; see docs/internals/format.md.

use crate::json::{Number, integer, string};
use crate::model::{BINLOG_FILE_BITS, Logged, Timestamp};

#[derive(Clone, Copy)]
pub enum Field {
    Collection = 4,
    Connector,
    Snapshot,
    Millis,
    ServerId,
    Lsn,
    Sequence,
    CommitLsn,
    ChangeLsn,
    File,
    Offset,
    Row,
    /// Only a flattened event has it among these.
    Op,
}

/// The table's names, and then in the order of [`Field`].
const FIELDS: [&str; 17] = [
    "name",
    "db",
    "schema",
    "table",
    "collection",
    "connector",
    "snapshot",
    "ts_ms",
    "server_id",
    "lsn",
    "sequence",
    "commit_lsn",
    "change_lsn",
    "file",
    "pos",
    "row",
    "op",
];

/// Each field's JSON. It is empty for one that is missing.
#[derive(Default)]
pub struct Source<'a>(pub [&'a [u8]; FIELDS.len()]);

impl<'a> Source<'a> {
    pub fn slot(name: &str) -> Option<usize> {
        FIELDS.iter().position(|field| *field == name)
    }

    #[inline(always)]
    pub fn get(&self, field: Field) -> Option<&'a [u8]> {
        Some(self.0[field as usize]).filter(|value| !matches!(value, [] | [b'n', ..]))
    }

    /// The server, the database, the schema, and the table or the collection.
    pub fn names(&self) -> [&'a [u8]; 5] {
        std::array::from_fn(|slot| self.0[slot])
    }

    pub fn logged(&self) -> Logged {
        let number = |field| integer(self.get(field)?).filter(|number| *number > 0);
        let time = number(Field::Millis).and_then(|millis| millis.checked_mul(1000)).map(Timestamp);
        Logged { time, server: number(Field::ServerId) }
    }

    /// The position, the overlap, and PostgreSQL's previous commit.
    pub fn position(&self) -> (Option<i64>, u32, Option<i64>) {
        let number = |field| integer(self.get(field)?).filter(|number| *number >= 0);
        let text = |field| string(self.get(field)?);
        let overlap = |commit: i64, position: i64| (commit - position).clamp(0, u32::MAX.into()) as u32;
        if let Some(lsn) = number(Field::Lsn) {
            let commit = self.get(Field::Sequence).and_then(|sequence| previous_commit(sequence, lsn));
            return (Some(lsn), commit.map_or(0, |commit| overlap(commit, lsn)), commit);
        }
        if let Some(commit) = text(Field::CommitLsn).and_then(|lsn| sql_server(&lsn)) {
            let change = text(Field::ChangeLsn).and_then(|lsn| sql_server(&lsn)).unwrap_or(commit);
            return (Some(change), overlap(commit, change), None);
        }
        (text(Field::File).zip(number(Field::Offset)).and_then(|(file, offset)| binlog(&file, offset)), 0, None)
    }
}

/// From a string that holds `["the previous commit's lsn","this change's lsn"]`. A null commit is 0.
fn previous_commit(mut sequence: &[u8], lsn: i64) -> Option<i64> {
    let mut next = || {
        let rest = &sequence[sequence.iter().position(u8::is_ascii_digit)?..];
        let number = Number::scan(rest)?;
        sequence = &rest[number.text.len()..];
        number.to_long()
    };
    match (next()?, next()) {
        (commit, Some(own)) => (own == lsn).then_some(commit),
        (own, None) => (own == lsn).then_some(0),
    }
}

/// MySQL's file and offset. Its `row` starts over inside a compressed transaction, and so gives no order.
fn binlog(file: &str, offset: i64) -> Option<i64> {
    let file: i64 =
        file.rsplit('.').next()?.parse().ok().filter(|file| (0..1 << (63 - BINLOG_FILE_BITS)).contains(file))?;
    Some(file << BINLOG_FILE_BITS | offset.checked_mul(256).filter(|within| *within < 1 << BINLOG_FILE_BITS)?)
}

/// SQL Server's `file:block:slot` has 80 bits. In 63 it keeps its order, and is exact for the first 16 million
/// virtual log files of up to 32 GiB. Past those, neighbours may tie.
fn sql_server(lsn: &str) -> Option<i64> {
    let mut parts = lsn
        .split(':')
        .zip([8, 8, 4, 0])
        .map(|(part, digits)| u32::from_str_radix(part, 16).ok().filter(|_| part.len() == digits).map(i64::from));
    let (file, block, slot, None) = (parts.next()??, parts.next()??, parts.next()??, parts.next()) else { return None };
    let within = |block_bits: u32, slot_bits: u32| {
        (block << slot_bits | slot.min((1 << slot_bits) - 1)).min((1 << (block_bits + slot_bits)) - 1)
    };
    Some(if file < 1 << 24 { file << 38 | within(26, 12) } else { 1 << 62 | file << 30 | within(22, 8) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binlog_positions_rise_with_the_file_and_the_offset() {
        let rising = [("b.000009", 4), ("b.000009", 1000), ("b.000009", 4 << 30), ("b.000010", 4), ("b.1000000", 4)];
        assert!(rising.map(|(file, offset)| binlog(file, offset).unwrap()).is_sorted_by(|a, b| a < b));
        assert_eq!(binlog("", 0), None);
    }

    #[test]
    fn sql_server_positions_rise_with_the_file_the_block_and_the_slot() {
        let rising = [
            "00000027:00000758:0005",
            "00000027:00000758:0a00",
            "00000027:00000759:0001",
            "00000027:03ffffff:0001",
            "00000027:ffffffff:ffff",
            "00000028:00000010:0001",
            "00ffffff:00000010:0001",
            "01000000:00000010:0001",
            "ffffffff:00000010:0001",
            "ffffffff:00000010:0002",
        ];
        assert!(rising.map(|lsn| sql_server(lsn).unwrap()).is_sorted_by(|a, b| a < b));
        assert_eq!(["NULL", "00000027:00000758", "00000000:00000758:0000000000000005"].map(sql_server), [None; 3]);
    }
}
