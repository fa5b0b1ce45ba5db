//! Which of two changes to one key is the newer.

use super::Timestamp;

/// The columns in which a keyed table's rows record their rank.
pub const POSITION: &str = "_position";
pub const OVERLAP: &str = "_overlap";
pub const SNAPSHOT: &str = "_snapshot";
pub const ARRIVAL: &str = "_arrival";
pub const RANK_COLUMNS: [&str; 4] = [POSITION, OVERLAP, SNAPSHOT, ARRIVAL];

/// True in the last values of a deleted row, in a table that keeps those.
pub const DELETED: &str = "_deleted";

/// A queue's clock counts milliseconds. This many microseconds at the start of each are for its messages, and
/// the rest for writers' clocks, so an arrival tells whose clock gave it.
const QUEUE_MICROS: i64 = 16;

/// What a source knows of a message's place among those with its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// It is read after those that were sent before it.
    #[default]
    Kept,
    /// As `Kept`, from the database itself, so its position alone says whether a copy holds it.
    Exact,
    /// It may be read at any time, and was sent at this one.
    Lost(Timestamp),
    /// It is a dead letter from a source that keeps order, where it had this arrival.
    Recorded(i64),
}

impl Order {
    pub fn is_kept(self) -> bool {
        matches!(self, Self::Kept | Self::Exact)
    }
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// How often the database's log had started over. It is not stored: the [timeline](super::Timeline) gives it.
    pub epoch: u32,
    /// The database's own position, where that is exact.
    pub position: Option<i64>,
    /// How far past `position` the commit before this change's own was.
    ///
    /// PostgreSQL logs an insert before it waits for its key to be free, so the insert can have a
    /// lower position than the delete that it waited for. That delete's commit puts them in order.
    pub overlap: u32,
    pub is_snapshot: bool,
    /// Microseconds, raised where needed so that a later message has a greater number.
    pub arrival: i64,
}

impl Rank {
    /// Of a row that another engine wrote. Every change beats it.
    pub const UNKNOWN: Self = Self { epoch: 0, position: None, overlap: 0, is_snapshot: false, arrival: i64::MIN };

    /// Rises with each change to a key, within an epoch.
    pub fn in_database(self) -> Option<(i64, i64)> {
        self.position.map(|position| (position.saturating_add(self.overlap.into()), position))
    }

    /// Whether this is the newer, by what is recorded of both.
    pub fn follows(self, old: Self) -> bool {
        match (self.in_database(), old.in_database()) {
            (Some(_), Some(_)) if self.epoch != old.epoch => self.epoch > old.epoch,
            (Some(new), Some(known)) if new != known => new > known,
            (Some(_), Some(_)) if self.is_snapshot != old.is_snapshot => old.is_snapshot,
            _ => self.arrival > old.arrival,
        }
    }

    /// Whether a change with this rank replaces what has `old`.
    ///
    /// A transaction that was open during a snapshot is streamed after it with a lower position.
    /// Only the order in which they were sent can tell it from a change that the snapshot already holds.
    pub fn beats(self, old: Self, order: Order) -> bool {
        let is_unordered = matches!(order, Order::Lost(_));
        let is_comparable = order != Order::Exact && self.epoch == old.epoch && (!is_unordered || old.is_by_queue());
        match (self.is_snapshot, old.is_snapshot) {
            (false, true) if is_comparable && self.arrival > old.arrival => true,
            (true, false) if is_comparable && is_unordered && self.arrival < old.arrival => false,
            _ => self.follows(old),
        }
    }

    /// Whether a queue's clock gave the arrival.
    pub fn is_by_queue(self) -> bool {
        self.arrival.rem_euclid(1000) < QUEUE_MICROS
    }

    /// The first arrival from this one on that a writer may give.
    pub fn writer_arrival(earliest: i64) -> i64 {
        earliest.saturating_add((QUEUE_MICROS - earliest.rem_euclid(1000)).max(0))
    }

    /// The last arrival up to this one that a queue may give.
    pub fn queue_arrival(latest: i64) -> i64 {
        latest - (latest.rem_euclid(1000) + 1 - QUEUE_MICROS).max(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_rank_by_epoch_then_position_then_arrival() {
        let (queue, rank) =
            (Order::Lost(Timestamp(0)), |position, arrival| Rank { position, arrival, ..Rank::UNKNOWN });
        let snapshot = |position, arrival| Rank { is_snapshot: true, ..rank(position, arrival) };
        for (why, new, old, order, expected) in [
            ("position", rank(Some(2), 100), rank(Some(1), 200), Order::Kept, true),
            ("a replay", rank(Some(1), 200), rank(Some(2), 100), Order::Kept, false),
            ("a tie", rank(Some(1), 200), rank(Some(1), 100), Order::Kept, true),
            ("no position", rank(None, 100), rank(Some(1), 200), Order::Kept, false),
            ("overlap", Rank { overlap: 5, ..rank(Some(1), 0) }, rank(Some(4), 100), Order::Kept, true),
            ("epoch", Rank { epoch: 1, ..rank(Some(1), 0) }, rank(Some(9), 100), Order::Kept, true),
            ("an old log", rank(Some(9), 200), Rank { epoch: 1, ..snapshot(Some(1), 100) }, Order::Kept, false),
            ("an open transaction", rank(Some(1), 200), snapshot(Some(2), 100), Order::Kept, true),
            ("a change that a copy holds", rank(Some(1), 200), snapshot(Some(2), 100), Order::Exact, false),
            ("the same on a queue", rank(Some(1), 2000), snapshot(Some(2), 1000), queue, true),
            ("the same, overtaking", snapshot(Some(2), 1000), rank(Some(1), 2000), queue, false),
            ("a later snapshot", snapshot(Some(2), 2000), rank(Some(1), 1000), queue, true),
            ("a loaded snapshot", rank(Some(1), 2000), snapshot(Some(2), 1500), queue, false),
        ] {
            assert_eq!(new.beats(old, order), expected, "{why}");
        }
    }

    #[test]
    fn an_arrival_tells_whose_clock_gave_it() {
        for micros in -2000..2000 {
            let is_by_queue = |arrival| Rank { arrival, ..Rank::UNKNOWN }.is_by_queue();
            assert!(is_by_queue(Rank::queue_arrival(micros)) && !is_by_queue(Rank::writer_arrival(micros)));
        }
    }
}
