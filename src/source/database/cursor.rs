//! How far a database has been read, as `txn` actions. A stored format; see docs/internals/format.md.

use std::sync::Arc;

use bytes::Bytes;

use crate::model::{AppId, DatabaseField, Positions, SourceId, Timestamp};

/// A place in a database's log. Later ones are greater.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Every transaction that committed before this is behind it.
    pub position: i64,
    /// So are this many changes of the one that commits there.
    pub changes: i64,
    pub token: Bytes,
}

/// A copy takes its tables, their parts and the ranges of those in order. All before this have landed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub table: u32,
    pub part: u32,
    pub range: u32,
}

impl Mark {
    /// Stands for all of a table's parts, or all of a part's ranges.
    pub const ALL: u32 = u32::MAX;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Chosen anew whenever reading does not go on from the last place. 0 before the first.
    pub log: i64,
    /// Names the file with what is known of the tables.
    pub catalog: i64,
    pub place: Place,
    /// The mirror has all that was committed before this.
    pub time: Timestamp,
    /// PostgreSQL's retained WAL in bytes, or the seconds that are left of MongoDB's oplog.
    pub retained: i64,
    /// Greater for each unbroken run of a copy, with how many bytes that has given.
    pub copy: i64,
    pub copied_bytes: i64,
    pub mark: Mark,
}

impl Cursor {
    pub fn of(positions: &Positions, pipeline: &Arc<str>) -> Self {
        let stored = |id| positions.get(&AppId::Source(pipeline.clone(), id)).copied().unwrap_or(0);
        let number = |field| stored(SourceId::Database(field));
        let pieces = (0..=u16::MAX).flat_map(|piece| stored(SourceId::Token(piece)).to_be_bytes());
        Self {
            log: number(DatabaseField::Log),
            catalog: number(DatabaseField::Catalog),
            place: Place {
                position: number(DatabaseField::Position),
                changes: number(DatabaseField::Changes),
                token: pieces.take(number(DatabaseField::TokenLength) as usize).collect(),
            },
            time: Timestamp(number(DatabaseField::Time)),
            retained: number(DatabaseField::Retained),
            copy: number(DatabaseField::Copy),
            copied_bytes: number(DatabaseField::CopiedBytes),
            mark: Mark {
                table: number(DatabaseField::CopiedTable) as u32,
                part: number(DatabaseField::CopiedPart) as u32,
                range: number(DatabaseField::CopiedRange) as u32,
            },
        }
    }

    pub fn positions(&self, pipeline: &Arc<str>) -> Positions {
        let numbers = [
            (DatabaseField::Log, self.log),
            (DatabaseField::Catalog, self.catalog),
            (DatabaseField::Position, self.place.position),
            (DatabaseField::Changes, self.place.changes),
            (DatabaseField::TokenLength, self.place.token.len() as i64),
            (DatabaseField::Time, self.time.0),
            (DatabaseField::Retained, self.retained),
            (DatabaseField::Copy, self.copy),
            (DatabaseField::CopiedBytes, self.copied_bytes),
            (DatabaseField::CopiedTable, self.mark.table.into()),
            (DatabaseField::CopiedPart, self.mark.part.into()),
            (DatabaseField::CopiedRange, self.mark.range.into()),
        ];
        let pieces = (0..=u16::MAX).zip(self.place.token.chunks(8)).map(|(piece, bytes)| {
            let padded = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
            (SourceId::Token(piece), i64::from_be_bytes(padded))
        });
        let all = numbers.into_iter().map(|(field, number)| (SourceId::Database(field), number)).chain(pieces);
        all.map(|(id, number)| (AppId::Source(pipeline.clone(), id), number)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shorter_token_is_read_back_over_a_longer_one() {
        let (pipeline, mut positions) = ("default".into(), Positions::new());
        for token in [&[0xFF; 21][..], &[1, 0, 0], &[]] {
            let place = Place { position: 7, changes: 2, token: Bytes::copy_from_slice(token) };
            let cursor =
                Cursor { log: -3, place, mark: Mark { table: 9, part: Mark::ALL, range: 0 }, ..Cursor::default() };
            positions.extend(cursor.positions(&pipeline));
            assert_eq!(Cursor::of(&positions, &pipeline), cursor);
        }
    }
}
