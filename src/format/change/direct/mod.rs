//! Changes that come straight from a database. They go into columns as they are, and are spelled as Debezium's events
//! only where text is what is worked on: for rules, dropped fields, rows with no key and dead letters.

mod copied;
mod mongo;
mod parse;
mod postgres;

use std::sync::Arc;

use anyhow::{Result, ensure};

pub use self::copied::Copied;
pub use self::mongo::id_of_document;
pub(super) use self::mongo::{push_document, special_columns, spell_document};
pub use self::parse::Relations;
use super::{Action, Body, ChangeEvent, Destination, Events, Route};
use crate::model::{Engine, Entry, KeyValues, Keying, Operation, ROW_HASH, Relation, Style, column_name, fold_name};

/// Keys whose rows are to be read from their database again.
pub struct Reread {
    /// The first change that needs one.
    pub event: ChangeEvent,
    /// The indices of the key's fields.
    pub key: Vec<usize>,
    pub keys: Vec<KeyValues>,
}

impl Route {
    pub fn of_relation(relation: &Relation) -> Self {
        let (db, table) = (Some(relation.db.clone()), Some(relation.table.clone()));
        Self { db, schema: relation.schema.clone(), table, ..Self::default() }
    }
}

impl ChangeEvent {
    /// `None` unless it comes straight from a database.
    #[inline]
    pub fn entry(&self) -> Option<&Entry> {
        Some(self.batch.origin.database()?.entry(self.message()))
    }

    #[inline]
    pub fn relation(&self) -> Option<&Arc<Relation>> {
        self.shape.as_ref()?.relation.as_ref()
    }
}

impl Events {
    /// The database table that they come straight from. One flush has only one form of it.
    pub fn relation(&self) -> Option<&Arc<Relation>> {
        self.iter().next()?.relation()
    }
}

impl Destination {
    /// Whether the user's key is used in place of the database's.
    fn has_users_key(&self, relation: &Relation) -> bool {
        let options = &self.options;
        !options.key.is_empty() && (!self.shares_options || options.has_own_key || relation.key.is_empty())
    }

    /// The table's key is its database's, whatever it has been.
    pub fn keying_of(&self, relation: &Relation) -> Result<Keying> {
        if relation.engine == Engine::Mongo {
            return Ok(Keying {
                key: relation.key.clone(),
                style: Some(Style::Documents),
                source: Some(relation.full_name()),
                streamed: true,
                whole_ids: true,
                marks_deletes: self.keying.marks_deletes,
                hints: self.keying.hints.clone(),
                relation: Some(relation.id),
                ..Keying::default()
            });
        }
        let field = |name: &String| relation.fields.iter().find(|field| fold_name(&field.name) == fold_name(name));
        let given = self.options.key.iter().map(|name| field(name).map(|field| field.name.clone()));
        let key = match given.collect::<Option<Vec<_>>>().filter(|_| self.has_users_key(relation)) {
            Some(key) => key,
            None => {
                ensure!(
                    !self.has_users_key(relation) || (self.shares_options && !self.options.has_own_key),
                    "--key names a column that {} does not have; correct it, or leave it out",
                    relation.full_name()
                );
                relation.key.clone()
            }
        };
        ensure!(
            relation.has_old_rows || key.iter().all(|name| relation.key.contains(name)),
            "the deletes of {} carry only {:?}, so --key could not find their rows; leave it out, or give the table \
             REPLICA IDENTITY FULL",
            relation.full_name(),
            relation.key
        );
        let key = if key.is_empty() { vec![ROW_HASH.to_owned()] } else { key };
        let mut numbers = self.keying.numbers.clone();
        numbers.retain(|_, number| {
            self.keying.relation == Some(relation.id) && relation.fields.iter().all(|field| field.number != *number)
        });
        numbers.extend(relation.fields.iter().map(|field| (field.name.clone(), field.number)));
        let keying = Keying {
            key,
            seen: self.keying.seen,
            style: Some(Style::Enveloped),
            source: Some(relation.full_name()),
            streamed: true,
            hints: self.keying.hints.clone(),
            relation: Some(relation.id),
            numbers,
            marks_deletes: self.keying.marks_deletes,
            ..Keying::default()
        };
        Ok(if keying == self.keying { keying } else { Keying { seen: Some(relation.seen), ..keying } })
    }

    /// The indices of the key's fields.
    pub(super) fn key_fields(&self, relation: &Relation) -> Vec<usize> {
        let index = |name: &String| {
            let mut fields = relation.fields.iter();
            fields
                .clone()
                .position(|it| it.name == *name)
                .or_else(|| fields.position(|it| column_name(&it.name) == *name))
        };
        self.keying.key.iter().filter_map(index).collect()
    }

    /// Whether the relation's rows can go into columns with no text in between.
    fn takes_as_they_are(&self, relation: &Relation) -> bool {
        let options = &self.options;
        options.rules.is_empty()
            && !self.keying.is_keyless()
            && (!options.hides_fields()
                || (relation.engine == Engine::Postgres && relation.fields.iter().all(|it| !options.hides(&it.name))))
    }

    /// Makes a delete and a create of each change of key, and spells the events that must be text.
    pub(super) fn prepare(&self, mut events: Events, relation: &Relation) -> Result<Events> {
        let key = self.key_fields(relation);
        if relation.engine == Engine::Postgres && events.iter().any(|event| event.moves(&key)) {
            let halves = |event: &ChangeEvent| match event.moves(&key) {
                true => [Operation::Delete, Operation::Insert].map(|operation| {
                    let is_implied = operation == Operation::Delete;
                    Some(ChangeEvent { body: Body::Direct(operation), is_implied, ..event.clone() })
                }),
                false => [Some(event.clone()), None],
            };
            events = events.iter().flat_map(halves).flatten().collect();
        }
        if self.takes_as_they_are(relation) {
            return Ok(events);
        }
        let spell = |event: &ChangeEvent| {
            let mut spelled = event.spelled(self.keying.is_keyless());
            spelled.screen(&self.options).map(|()| spelled)
        };
        events.iter().map(spell).collect()
    }
}

impl Action {
    /// What stands for a change that changes no row by itself.
    pub(super) fn of_marker(operation: Operation) -> Option<Self> {
        match operation {
            Operation::Describe | Operation::BeginCopy => Some(Self::Skip),
            Operation::Truncate => Some(Self::Truncate),
            _ => None,
        }
    }
}
