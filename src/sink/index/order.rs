//! What a keyed table records of the order of its changes, in `txn` actions. A stored format; see
//! docs/internals/format.md.

use crate::delta::{Proposal, Table};
use crate::merge::Run;
use crate::model::{AppId, EpochField, Floors, Head, Logged, Rank, TableField, Timeline, Timestamp};

/// Stands for a position, a time, a server or an arrival that there is none of.
const NONE: i64 = -1;
const TRUNCATED: [TableField; 3] =
    [TableField::TruncatedPosition, TableField::TruncatedOverlap, TableField::TruncatedArrival];
const EXPIRED: [TableField; 3] = [TableField::ExpiredPosition, TableField::ExpiredArrival, TableField::ExpiredAt];
const EPOCH: [EpochField; 4] = [EpochField::Position, EpochField::Time, EpochField::Server, EpochField::Arrival];

const RUN: [TableField; 3] = [TableField::RunPosition, TableField::RunEmitted, TableField::RunSnapshot];

fn some(number: Option<i64>) -> Option<i64> {
    number.filter(|number| *number != NONE)
}

pub fn timeline(table: &Table) -> Timeline {
    let mut timeline = Timeline::default();
    for number in 0.. {
        let field = |field| some(table.positions().get(&AppId::Epoch(number, field)).copied());
        let [position, time, server, arrival] = EPOCH.map(field);
        let head = position.map(|position| Head { position, logged: Logged { time: time.map(Timestamp), server } });
        // The arrival of an epoch that goes on is the one from which rows are suspect.
        match (head, arrival) {
            (Some(head), Some(next)) if table.positions().contains_key(&AppId::Epoch(number + 1, EPOCH[0])) => {
                timeline.ended.push((head, next))
            }
            _ => return Timeline { head, suspect_from: arrival, ..timeline },
        }
    }
    timeline
}

pub fn stamp_timeline(proposal: &mut Proposal, timeline: &Timeline) {
    let ended = timeline.ended.iter().map(|(head, next)| (Some(*head), Some(*next)));
    let current =
        (timeline.head.is_some() || !timeline.ended.is_empty()).then_some((timeline.head, timeline.suspect_from));
    for (number, (head, arrival)) in (0..).zip(ended.chain(current)) {
        let Logged { time, server } = head.map(|head| head.logged).unwrap_or_default();
        let values = [head.map(|head| head.position), time.map(|time| time.0), server, arrival];
        proposal.stamp(
            EPOCH.map(|field| AppId::Epoch(number, field)).into_iter().zip(values.map(|value| value.unwrap_or(NONE))),
        );
    }
}

pub fn floors(table: &Table, timeline: &Timeline) -> Floors {
    let rank = |position, overlap: i64, arrival| {
        timeline.of_stored(Rank { position: some(position), overlap: overlap as u32, arrival, ..Rank::UNKNOWN })
    };
    let [position, overlap, arrival] = TRUNCATED.map(|field| table.stored(field));
    let truncated = overlap.zip(arrival).map(|(overlap, arrival)| rank(position, overlap, arrival));
    let [position, arrival, time] = EXPIRED.map(|field| table.stored(field));
    Floors {
        truncated,
        expired: arrival.zip(time).map(|(arrival, time)| (rank(position, 0, arrival), Timestamp(time))),
    }
}

pub fn stamp_truncate(proposal: &mut Proposal, rank: Rank) {
    proposal.stamp(TRUNCATED.into_iter().zip([rank.position.unwrap_or(NONE), rank.overlap.into(), rank.arrival]));
}

pub fn stamp_expired(proposal: &mut Proposal, (rank, time): (Rank, Timestamp)) {
    let position = rank.in_database().map_or(NONE, |(position, _)| position);
    proposal.stamp(EXPIRED.into_iter().zip([position, rank.arrival, time.0]));
}

pub fn run(table: &Table) -> Option<Run> {
    let [position, emitted, snapshot] = RUN.map(|field| table.stored(field));
    Some(Run { position: position?, emitted: emitted?, is_in_snapshot: snapshot? != 0 })
}

pub fn stamp_run(proposal: &mut Proposal, run: Run) {
    proposal.stamp(RUN.into_iter().zip([run.position, run.emitted, run.is_in_snapshot.into()]));
}
