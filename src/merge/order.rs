//! Decides whether a change is newer than what its key has, or that this cannot be told.

use super::Change;
use super::fold::Folding;
use crate::model::{Order, Rank, Style};

pub enum Verdict {
    Newer,
    Outdated,
    /// With the words for its dead letter.
    InDoubt(&'static str),
}

const TWO_CLOCKS: &str = "it is older than its key's last change only by comparing a queue's clock with a writer's, \
     which proves no order; redrive with --force if it is the newer, or with --discard";
const TWO_SERVERS: &str = "another server made it than made its key's last change, and their times do not tell which \
     is the newer; redrive with --force if it is, or with --discard";
const FUTURE: &str = "its position is below its key's, and an earlier event dated in the future hides whether the \
     database's log has started over; check the clocks, and redrive with --force if it is the newer, or with --discard";
const FORGOTTEN: &str = "its key has no row, and may have been deleted longer ago than --delete-retention; \
     redrive with a longer one to land it all the same";

impl Folding<'_> {
    /// The greatest arrival that the table has, or will have by this fold.
    fn latest_arrival(&self) -> i64 {
        self.fold.effects.arrival.max(self.batch.latest_arrival).unwrap_or(0)
    }

    /// A change's rank, once a new epoch has begun if the change shows one. `key` is `None` for a truncate.
    pub(super) fn rank_of(&mut self, change: &Change, key: Option<usize>) -> Rank {
        let (timeline, order) = (&self.fold.effects.timeline, change.order);
        let mut rank = timeline.of_change(change.rank, change.logged);
        // A truncate is a change to every key, the head's among them.
        let head = timeline.head.map(|head| Rank { position: Some(head.position), epoch: rank.epoch, ..Rank::UNKNOWN });
        let own = key.map_or(head, |key| self.states[key].rank.or(self.expired.map(|(rank, _)| rank)));
        let is_expected = |old: &Rank| old.is_snapshot && rank.beats(*old, order);
        let shows_restart = |old: Rank| !is_expected(&old) && timeline.shows_restart(rank, change.logged, old);
        if own.into_iter().chain(self.floor).any(shows_restart) {
            self.restart();
            rank = self.fold.effects.timeline.of_change(rank, change.logged);
        }
        if let Some(state) = key.map(|key| &self.states[key])
            && matches!(order, Order::Lost(_))
            && !change.traits.is_redriven
        {
            // A queue's clock counts milliseconds. Within one, the message that is met later wins.
            let is_rival =
                |old: &&Rank| old.is_by_queue() && old.arrival.div_euclid(1000) == rank.arrival.div_euclid(1000);
            let last = state.rank.iter().chain(&state.held).filter(is_rival).map(|old| old.arrival).max();
            rank.arrival = last.map_or(rank.arrival, |last| last + 1);
        }
        rank
    }

    fn restart(&mut self) {
        let latest = self.latest_arrival();
        let timeline = &mut self.fold.effects.timeline;
        timeline.restart(latest);
        let stored = self.states.iter_mut().flat_map(|state| state.rank.iter_mut().chain(&mut state.held));
        let floors = self.floor.iter_mut().chain(self.expired.iter_mut().map(|(rank, _)| rank));
        stored.chain(floors).for_each(|rank| *rank = timeline.of_stored(*rank));
    }

    pub(super) fn judge(&self, change: &Change, rank: Rank, old: Option<Rank>) -> Verdict {
        let is_by_queue = matches!(change.order, Order::Lost(_));
        let mut verdict = Verdict::Newer;
        for old in self.floor.into_iter().chain(old).filter(|old| !rank.beats(*old, change.order)) {
            let doubt = match rank.position.and(old.position) {
                None if is_by_queue != old.is_by_queue() => TWO_CLOCKS,
                Some(_) if self.fold.effects.timeline.is_in_doubt(rank, change.logged, old) => TWO_SERVERS,
                Some(_)
                    if rank.epoch == old.epoch
                        && rank.in_database() < old.in_database()
                        && self.fold.effects.timeline.is_blinded(change.logged, self.known.now) =>
                {
                    FUTURE
                }
                _ => return Verdict::Outdated,
            };
            verdict = Verdict::InDoubt(doubt);
        }
        verdict
    }

    /// Why a change that would make a row may be older than a delete that is no longer remembered.
    pub(super) fn may_be_deleted(&self, change: &Change, rank: Rank, key: usize) -> Option<&'static str> {
        let cutoff = self.known.forgotten_before;
        let is_replay = self.expired.is_some_and(|(floor, expired_at)| {
            rank.position.is_some()
                && change.order != Order::Exact
                && !Rank { arrival: i64::MIN, ..rank }.follows(floor)
                && change.logged.time.unwrap_or(expired_at) < cutoff
        });
        let is_old_letter =
            change.traits.is_redriven && change.traits.style != Some(Style::Rows) && rank.arrival < cutoff.0;
        (self.states[key].rank.is_none() && (is_replay || is_old_letter)).then_some(FORGOTTEN)
    }

    /// The rank that a change is stored with, in place of `old`.
    pub(super) fn accept(&mut self, change: &Change, mut rank: Rank, old: Option<Rank>) -> Rank {
        if matches!(change.order, Order::Lost(_)) {
            rank.arrival = Rank::queue_arrival(rank.arrival);
        }
        let latest = self.latest_arrival();
        let timeline = &mut self.fold.effects.timeline;
        let stored = match old.filter(|_| rank.position.is_none()) {
            // A row with no position must still keep older changes out.
            Some(old) => timeline.inherit(rank, old),
            None => timeline.accept(rank, change.logged, latest),
        };
        self.fold.effects.arrival = self.fold.effects.arrival.max(Some(stored.arrival.max(rank.arrival)));
        stored
    }
}
