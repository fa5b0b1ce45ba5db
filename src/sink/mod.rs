//! Lands a flush in its tables, exactly once.
//!
//! Each table has a [`TableWriter`](writer::TableWriter). It *stages* its share of a flush, which reads the table and
//! writes nothing, and then commits it. [`Tables`] does that for all of a pipeline's tables, in the order that is safe.

mod budgets;
mod catalog;
mod commit;
mod compare;
mod destination;
mod erase;
mod flush;
mod hashes;
mod hints;
mod history;
mod index;
mod land;
mod ledger;
mod letters;
mod mirror;
mod notices;
mod options;
mod positions;
mod recipes;
mod repair;
mod retype;
mod route;
mod stage;
mod tables;
mod unfenced;
mod upkeep;
mod warnings;
mod writer;

pub use self::budgets::Budgets;
pub use self::catalog::{Catalog, Glue, table_name};
pub use self::compare::{Comparison, Findings, Reading};
pub use self::erase::{Eraser, Erasure, Senders, Sought};
pub use self::flush::{Appended, Flush, Routed, Sample, Share, Tally};
pub use self::history::History;
pub use self::index::{DeletionVectors, KeySettings};
pub use self::land::{Landing, Outcome, Redo};
pub use self::letters::{DeadLetters, Letters, StoredLetter};
pub use self::notices::{Notice, notices};
pub use self::options::{Period, Schedule, TableOptions};
pub use self::positions::{PositionCheck, REDRIVE_FENCE};
pub use self::recipes::dropped_by_others;
pub use self::repair::Repairer;
pub use self::route::{Address, ROOT, Template};
pub use self::tables::Tables;
pub use self::upkeep::{FILE_BYTES, Upkeep};
