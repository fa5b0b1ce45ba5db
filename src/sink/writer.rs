//! One table as a pipeline writes it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use tokio::sync::Mutex;

use super::budgets::Budgets;
use super::history::History;
use super::index::KeyIndex;
use super::letters::DeadLetters;
use super::options::TableOptions;
use super::unfenced::Unfenced;
use crate::delta::{Definition, Table, WriterLimits};
use crate::lookup::Documents;
use crate::meter::Meter;
use crate::model::{MessageId, Positions, Relation, Timestamp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The pipeline's one table.
    Only,
    /// One of many. Its positions only filter replays.
    Routed,
    /// It holds the positions of many, and decides the dead letters that belong to none.
    Root,
}

/// A database table, and its mirror's `Keying::seen` just after that took its columns.
pub type Followed = (Arc<Relation>, Option<(i64, i64)>);

pub struct TableWriter {
    pub table: Table,
    pub role: Role,
    pub options: Arc<TableOptions>,
    /// They are the table's own, and not the pipeline's.
    has_own_options: bool,
    pub keys: KeyIndex,
    /// The table's positions as the source knows them. A commit is made only if they still hold.
    pub seen: Positions,
    /// The positions by which a routed table's messages are left out.
    pub covered: Positions,
    pub unfenced: Unfenced,
    /// A routed table's folder, under which the root records how far it has come.
    pub folder: Option<Arc<str>>,
    /// The warnings that the user has had.
    pub warned: BTreeSet<String>,
    /// The table has had the pipeline's options, or is not to.
    pub is_remembered: bool,
    /// It rewrites the table when a column wants that.
    pub rewrites: bool,
    /// The definition whose notices were last told, and whether it had any.
    pub told: Option<(Arc<Definition>, bool)>,
    /// When to see whether somebody else has cured a notice, and whether our own changes have.
    pub next_look: Option<Timestamp>,
    pub next_scan: Timestamp,
    /// The form of its database table that it has last been given the columns of.
    pub followed: Option<Followed>,
    /// Known once there has been a change, whose names may be in its path.
    pub history: Option<History>,
    /// Until then, the one that the table has last had.
    pub last_history: Option<History>,
}

/// What the tables of one flush have in common.
pub struct Shared<'a> {
    pub documents: Option<&'a dyn Documents>,
    pub meter: &'a Meter,
    pub budgets: &'a Budgets,
    pub letters: &'a Mutex<DeadLetters>,
    /// Each table's.
    pub limits: WriterLimits,
    /// Dead letters with records for several tables. Only the root, which comes last, consumes them.
    pub split_letters: HashSet<MessageId>,
    pub has_messages: bool,
}

impl TableWriter {
    pub fn new(table: Table, role: Role, options: Arc<TableOptions>, budgets: &Budgets) -> Self {
        let keys = KeyIndex::new(table.store(), options.keys, budgets.clone());
        Self {
            table,
            role,
            is_remembered: options.is_passing,
            rewrites: options.rewrites,
            told: None,
            followed: None,
            history: None,
            last_history: None,
            next_look: None,
            next_scan: Timestamp(i64::MIN),
            options,
            has_own_options: false,
            keys,
            seen: Positions::new(),
            covered: Positions::new(),
            unfenced: Unfenced::default(),
            folder: None,
            warned: BTreeSet::new(),
        }
    }

    /// Takes on a database table's own options. If several share the folder, the first one's hold, and all that they
    /// drop or hash.
    pub fn adopt(&mut self, own: &Arc<TableOptions>) {
        if !std::mem::replace(&mut self.has_own_options, true) {
            (self.options, self.keys.settings) = (own.clone(), own.keys);
        }
        let drop = self.options.decode.drop.union(&own.decode.drop);
        let hashed = self.options.decode.hash.fields.union(&own.decode.hash.fields);
        if drop != self.options.decode.drop || hashed != self.options.decode.hash.fields {
            let options = Arc::make_mut(&mut Arc::make_mut(&mut self.options).decode);
            (options.drop, options.hash.fields) = (drop, hashed);
        }
    }
}
