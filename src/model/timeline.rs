//! A database's log can start over, after a failover or a restore. Each life of it is an epoch.
//!
//! A change's epoch follows from its database time, and a stored row's from its arrival: each epoch has a
//! range of arrivals to itself. So rows and markers need nothing more, and are never rewritten for it.

use super::{CLOCK_MARGIN, Rank, Timestamp};

/// MySQL dates a change by its statement's start, so a lock wait can put a key's times out of order by this much.
const LOCK_WAIT_MICROS: i64 = 60_000_000;
/// The low bits of a MySQL position, which are within one binlog file.
pub const BINLOG_FILE_BITS: u32 = 42;

/// When a change was made, and by which MySQL server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logged {
    pub time: Option<Timestamp>,
    pub server: Option<i64>,
}

/// How far an epoch has come: its greatest position, and the latest time on the way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub position: i64,
    pub logged: Logged,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Timeline {
    /// The epochs that have ended, each with the first arrival after it.
    pub ended: Vec<(Head, i64)>,
    pub head: Option<Head>,
    /// Rows from this arrival on were made later than the head and below it. Either their transactions
    /// overlapped the head's, or they are the first of a new log.
    pub suspect_from: Option<i64>,
}

impl Head {
    /// For rows whose database times were not kept. None was made later than it arrived, by any sound clock.
    pub fn of_arrived(position: i64, latest_arrival: Option<i64>) -> Self {
        let time = latest_arrival.map(|arrival| Timestamp(arrival).after(CLOCK_MARGIN));
        Self { position, logged: Logged { time, server: None } }
    }

    /// Whether a change was certainly made after everything up to the head.
    fn is_before(&self, position: i64, logged: Logged) -> bool {
        let is_same_file = logged.server.is_some()
            && logged.server == self.logged.server
            && position >> BINLOG_FILE_BITS == self.position >> BINLOG_FILE_BITS;
        let margin = if is_same_file { LOCK_WAIT_MICROS } else { 0 };
        logged.time.zip(self.logged.time).is_some_and(|(time, own)| time.0 > own.0.saturating_add(margin))
    }

    /// The head once it has come to `other` too.
    pub fn reaching(self, other: Self) -> Self {
        let (lower, higher) = if other.position < self.position { (other, self) } else { (self, other) };
        let (time, server) = (lower.logged.time.max(higher.logged.time), higher.logged.server.or(lower.logged.server));
        Self { position: higher.position, logged: Logged { time, server } }
    }
}

impl Timeline {
    fn current(&self) -> u32 {
        self.ended.len() as u32
    }

    /// A stored rank with its epoch.
    pub fn of_stored(&self, rank: Rank) -> Rank {
        Rank { epoch: self.ended.partition_point(|(_, next)| *next <= rank.arrival) as u32, ..rank }
    }

    /// A change's rank with its epoch.
    pub fn of_change(&self, rank: Rank, logged: Logged) -> Rank {
        let (Some(((last, _), earlier)), Some((position, _)), Some(_)) =
            (self.ended.split_last(), rank.in_database(), logged.time)
        else {
            return Rank { epoch: self.current(), ..rank };
        };
        // The old log's last changes may come after the new log's first, as from another partition.
        let is_straggler =
            |head: Head| head.position < last.position && position >= last.position && logged.time < head.logged.time;
        let epoch = match logged.time > last.logged.time && !self.head.is_some_and(is_straggler) {
            true => self.ended.len(),
            false => earlier.partition_point(|(end, _)| end.logged.time < logged.time),
        };
        Rank { epoch: epoch as u32, ..rank }
    }

    fn is_suspect(&self, stored: Rank) -> bool {
        self.suspect_from.is_some_and(|from| stored.arrival >= from)
    }

    /// Whether positions and times put two changes to one key in opposite orders, which one log cannot do.
    pub fn shows_restart(&self, new: Rank, logged: Logged, old: Rank) -> bool {
        let (Some(head), Some(position), Some(known)) = (self.head, new.in_database(), old.in_database()) else {
            return false;
        };
        if new.epoch != self.current() || old.epoch != self.current() || position.max(known).0 > head.position {
            return false;
        }
        match self.is_suspect(old) {
            false => position < known && head.is_before(position.0, logged),
            true => {
                let is_streamed = !new.is_snapshot && !old.is_snapshot;
                is_streamed && position > known && logged.time.is_some() && logged.time <= head.logged.time
            }
        }
    }

    /// Ends the epoch. `latest` is the greatest arrival that the table has.
    pub fn restart(&mut self, latest: i64) {
        let next = self.suspect_from.take().unwrap_or(latest.saturating_add(1));
        self.ended.extend(self.head.take().map(|head| (head, next)));
    }

    /// Whether another server made the change, too near the head's time to tell which log is the later.
    pub fn is_in_doubt(&self, new: Rank, logged: Logged, old: Rank) -> bool {
        let head = self.ended.get(new.epoch as usize).map(|(head, _)| *head).or(self.head);
        let is_near = |head: &Head| {
            logged
                .time
                .zip(head.logged.time)
                .is_none_or(|(time, own)| time.since(own).max(own.since(time)) <= CLOCK_MARGIN)
        };
        let servers = head.filter(is_near).and_then(|head| head.logged.server.zip(logged.server));
        new.epoch == old.epoch && !self.is_suspect(old) && servers.is_some_and(|(own, other)| own != other)
    }

    /// Whether a change from the future has left the head's time unable to show that this one is of a new log.
    pub fn is_blinded(&self, logged: Logged, now: Timestamp) -> bool {
        let is_future = |time: Timestamp| time > now.after(CLOCK_MARGIN);
        self.head.and_then(|head| head.logged.time).is_some_and(is_future)
            && logged.time.is_some_and(|time| !is_future(time))
    }

    /// Takes in a change that is to be stored, and gives its rank with an arrival in its epoch's range.
    pub fn accept(&mut self, rank: Rank, logged: Logged, latest: i64) -> Rank {
        let Some((position, _)) = rank.in_database() else { return rank };
        let mut is_suspect = false;
        if rank.epoch == self.current() {
            let reached = Head { position, logged };
            match self.head {
                Some(head) if position < head.position => is_suspect = head.is_before(position, logged),
                Some(head) if logged.time <= head.logged.time => self.head = Some(head.reaching(reached)),
                head => {
                    (self.head, self.suspect_from) = (Some(head.map_or(reached, |head| head.reaching(reached))), None)
                }
            }
        }
        if is_suspect {
            self.suspect_from.get_or_insert(latest.saturating_add(1));
        }
        self.confine(rank, is_suspect)
    }

    /// The rank of a change with no position, which takes the place of `old` in the log.
    pub fn inherit(&self, rank: Rank, old: Rank) -> Rank {
        let rank = Rank { epoch: old.epoch, position: old.position, overlap: old.overlap, ..rank };
        if old.position.is_some() { self.confine(rank, self.is_suspect(old)) } else { rank }
    }

    /// The rank of a change that is only remembered, and does not move the head.
    pub fn confined(&self, rank: Rank) -> Rank {
        if rank.position.is_some() { self.confine(rank, false) } else { rank }
    }

    fn confine(&self, rank: Rank, is_suspect: bool) -> Rank {
        let start = |epoch: usize| self.ended.get(epoch.checked_sub(1)?).map(|(_, next)| *next);
        let (first, next) = match is_suspect {
            true => (self.suspect_from, None),
            false => (start(rank.epoch as usize), start(rank.epoch as usize + 1).or(self.suspect_from)),
        };
        let arrival = rank.arrival.min(next.map_or(i64::MAX, |next| next.saturating_sub(1)));
        Rank { arrival: arrival.max(first.unwrap_or(i64::MIN)), ..rank }
    }

    /// Whether ranks mean the same by both.
    pub fn has_epochs_of(&self, other: &Self) -> bool {
        self.ended == other.ended && self.suspect_from == other.suspect_from
    }
}
