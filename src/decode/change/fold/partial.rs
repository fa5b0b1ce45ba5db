//! Changes that lack values: completing them from their rows, and mending a row when one has overtaken
//! the change that it should have built on.
//!
//! From a source with no order, each such change leaves a marker with the rank of the change that its
//! values came from. A late change between the two is the one that it should have built on.

use bytes::Bytes;

use super::{Folding, Lookup, Row};
use crate::decode::change::steps::Action;
use crate::decode::change::{Body, Change, Verb, mongo, toast};
use crate::decode::json::members;
use crate::record::{Former, KeyHash, Order, Rank};

/// Stands for any of a row's columns.
const ANY: &str = "";

/// The markers that say where a row with this rank got the values that a change has, or lacks.
pub fn markers_for(action: &Action, key: KeyHash, row: Rank) -> Vec<KeyHash> {
    let sent = action.row().and_then(|row| members(row).ok()).unwrap_or_default();
    let columns = sent.iter().map(|member| &*member.name).chain(action.missing().iter().map(String::as_str));
    columns
        .filter(|_| row.position.is_some())
        .chain([ANY])
        .map(|column| KeyHash::of_inherited(key, row, column))
        .collect()
}

impl Folding<'_> {
    /// The rank of the change that set a column, if the key's row with this rank only inherited it.
    fn origin(&self, key: usize, row: Rank, column: &str) -> Option<Rank> {
        let marker = KeyHash::of_inherited(self.steps.keys[key], row, column);
        let found = self.fold.upsert.inherited.get(&marker).or(self.known.inherited.get(&marker));
        found.map(|rank| self.fold.upsert.timeline.of_stored(*rank))
    }

    fn set_origin(&mut self, key: usize, row: Rank, column: &str, origin: Rank) {
        self.fold.upsert.inherited.insert(KeyHash::of_inherited(self.steps.keys[key], row, column), origin);
    }

    /// Records that the row with rank `new` has values that it took from `old`, or from another key's row.
    pub(super) fn inherit(&mut self, key: usize, new: Rank, old: Option<Rank>, missing: &[String]) {
        for column in missing.iter().map(String::as_str).filter(|_| new.position.is_some()).chain([ANY]) {
            let first = Rank { position: new.position.map(|_| 0), ..Rank::UNKNOWN };
            let origin = old.map_or(first, |old| self.origin(key, old, column).unwrap_or(old));
            self.set_origin(key, new, column, origin);
        }
    }

    /// Takes in a change that is older than its key's row. False if the row owes nothing to it.
    pub(super) fn mend(&mut self, index: usize, key: usize, rank: Rank) -> Result<bool, String> {
        let (action, change) = (&self.steps.steps[index].action, &self.steps.changes[index]);
        let Some(row) = self.states[key].rank.filter(|row| row.follows(rank)) else { return Ok(false) };
        let is_owed = |column: &str| self.origin(key, row, column).is_some_and(|origin| rank.follows(origin));
        if !is_owed(ANY) || matches!(action, Action::Delete) {
            return Ok(false);
        }
        let sent = action.row().map(|sent| members(sent)).transpose()?.unwrap_or_default();
        let (owed, others): (Vec<_>, Vec<_>) =
            sent.iter().map(|member| member.name.to_string()).partition(|name| is_owed(name));
        let mended = match (action, self.text(&self.states[key].row)) {
            (Action::Refuse(why), _) => return Err(why.clone()),
            _ if let Body::Document(_) = change.body => {
                let Some(document) = self.look_up(change, key, "a later partial update has overtaken it")? else {
                    return Ok(true);
                };
                change.shaped(document, &[], &self.steps.table.options)?
            }
            _ if owed.is_empty() && row.position.is_some() && rank.position.is_some() => return Ok(false),
            (Action::Put(late) | Action::Complete(late, ..), Some(stored)) if !owed.is_empty() => {
                let mended = toast::complete(&toast::without(&stored, &owed)?, &owed, late)?;
                change.shaped(mended, &[&others[..], action.missing()].concat(), &self.steps.table.options)?
            }
            _ => {
                return Err("a later change that lacks its large values has overtaken it, and left them out of date; \
                            update that row in the database, and use a FIFO queue or REPLICA IDENTITY FULL"
                    .to_owned());
            }
        };
        owed.iter().for_each(|column| self.set_origin(key, row, column, self.fold.upsert.timeline.confined(rank)));
        self.put(key, row, mended.map_or(Row::Absent, |mended| Row::Made(index, mended)));
        Ok(true)
    }

    /// Fails if a null may stand for an array that PostgreSQL left out, as it does for most types of item.
    pub(super) fn check_nulls(&self, change: &Change, key: usize, row: &[u8]) -> Result<(), String> {
        let earlier = match change.verb_without_before() {
            Some(Verb::Update) => self.text(&self.states[key].row),
            Some(Verb::Create) => change.rank.position.and_then(|position| self.text(&self.vacated_at(position)?)),
            None => None,
        };
        match earlier
            .and_then(|earlier| toast::nulled_array(row, &earlier))
            .filter(|_| !self.steps.table.options.is_forced)
        {
            Some(column) => Err(format!(
                "its {column:?} is null, which is also how Debezium sends a large array that has not changed; use REPLICA \
                 IDENTITY FULL and update the row again, or redrive with --force if the array was set to null"
            )),
            None => Ok(()),
        }
    }

    /// Whether a change between the key's row and this one is in the dead letters.
    pub(super) fn is_held(&self, change: &Change, key: usize, rank: Rank) -> bool {
        let state = &self.states[key];
        state.held.iter().any(|held| rank.follows(*held) && state.rank.is_none_or(|old| held.beats(old, change.order)))
    }

    /// The whole row after a partial change, or `None` if the change turns out not to matter.
    pub(super) fn complete(&mut self, index: usize, key: usize, rank: Rank) -> Result<Option<Bytes>, String> {
        let (state, change) = (&self.states[key], &self.steps.changes[index]);
        let is_held = self.is_held(change, key, rank);
        let own = self.text(&state.row).filter(|_| !is_held);
        let cause = if is_held {
            "an earlier change to its key is in the dead letters"
        } else {
            "the table has no row with its key"
        };

        if let Action::Complete(row, missing, verb) = &self.steps.steps[index].action {
            let vacated = rank.position.and_then(|position| self.text(&self.vacated_at(position)?));
            if let Some((_, entry)) = rank.position.and_then(|position| self.vacated.get(&position)) {
                self.fold.upsert.deleted[*entry].2 = Former::Unneeded;
            }
            let is_repeat = state.rank.is_some_and(|old| old.position == rank.position);
            let earlier = if *verb == Verb::Create { vacated.or(own.filter(|_| is_repeat)) } else { own.or(vacated) };
            self.fold.is_overtaken |= earlier.is_none() && *verb == Verb::Create;
            let earlier = earlier.ok_or_else(|| {
                format!(
                    "it leaves out the unchanged value of {:?}, and {cause}; redrive it once the row is there, or use REPLICA IDENTITY FULL",
                    missing[0]
                )
            })?;
            return toast::complete(row, missing, &earlier).map(Some);
        }

        let (event, options) = (change.document_event()?, &self.steps.table.options);
        if let Some(row) = own.map(|earlier| mongo::patched(event, &earlier, &options.drop)).transpose()?.flatten() {
            return Ok(Some(row));
        }
        // A document must be inserted before it is updated, so this is a repeat from before the delete.
        // With --where, the document may only have been left out.
        let is_deleted = state.rank.is_some() && matches!(state.row, Row::Absent) && options.rules.filter.is_none();
        if is_deleted && !is_held && !matches!(change.order, Order::Lost(_)) {
            return Ok(None);
        }
        self.look_up(change, key, &format!("it is a partial update, and {cause}"))
    }

    /// MongoDB's own document as a row. `None` if it is gone, or is still to be asked for.
    fn look_up(&mut self, change: &Change, key: usize, cause: &str) -> Result<Option<Bytes>, String> {
        let documents = self.known.documents.as_ref();
        match documents
            .ok_or_else(|| format!("{cause}; redrive it with --lookup, or snapshot the collection"))?
            .get(&key)
        {
            Some(found) => {
                Ok(found.as_ref().map(|document| mongo::looked_up(document, &self.steps.table.options.drop)))
            }
            None => {
                let is_name = |name: &String, banned: &str| !name.is_empty() && !name.contains(|c| banned.contains(c));
                let names = change.route.db.clone().filter(|db| db.len() < 64 && is_name(db, "/\\. \"$\0"));
                let names = names.zip(change.route.table.clone().filter(|name| is_name(name, "$\0")));
                let (db, collection) =
                    names.ok_or("it names no database and collection for --lookup; keep the event's \"source\"")?;
                self.fold.lookups.insert(key, Lookup { db, collection, id: change.document_event()?.id });
                Ok(None)
            }
        }
    }
}

impl Change {
    fn document_event(&self) -> Result<mongo::Event, String> {
        let payload = if let Body::Document(payload) = &self.body { &payload[..] } else { &[] };
        mongo::read(payload, self.key_fields.as_ref().map(|(fields, _)| &fields[..]))
    }
}
