//! What the user has asked for a table.

use std::sync::Arc;
use std::time::Duration;

use super::index::KeySettings;
use super::route::Address;
use crate::delta::{Chore, Table};
use crate::format;
use crate::model::{OnDataLoss, Partition, Recipe};
use crate::schema::SchemaChanges;

#[derive(Clone, Debug)]
pub struct TableOptions {
    /// The pipeline's.
    pub name: String,
    pub decode: Arc<format::Options>,
    /// `None` leaves it to the table: ours follow their source, and other engines' do not.
    pub schema_changes: Option<SchemaChanges>,
    pub partition_by: Vec<Partition>,
    pub keys: KeySettings,
    /// `None` leaves it to the table.
    pub change_feed: Option<bool>,
    /// With many tables and no placeholders here, each has its own folder under it.
    pub history: Option<Address>,
    pub upkeep: Schedule,
    /// The share of a flush that may be dead letters or rescued, from 0 to 1.
    pub max_bad_share: Option<f64>,
    pub on_data_loss: OnDataLoss,
    /// The options as they were written.
    pub recipe: Recipe,
    /// They hold for this run alone, so the table neither checks nor remembers them.
    pub is_passing: bool,
    /// The user stands by the options, whatever the table remembers and the records have.
    pub reconfigures: bool,
    /// It runs long enough to rewrite a table between its flushes, or beside them.
    pub rewrites: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Period {
    /// On for a table that Alluvium made, and off for any other.
    #[default]
    Usual,
    Off,
    Every(Duration),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    pub optimize: Period,
    pub vacuum: Period,
    pub dead_letter_retention: Option<Duration>,
}

impl Schedule {
    pub const OFF: Self = Self { optimize: Period::Off, vacuum: Period::Off, dead_letter_retention: None };

    pub fn period(&self, chore: Chore, table: &Table) -> Option<Duration> {
        match if chore == Chore::Optimize { self.optimize } else { self.vacuum } {
            Period::Usual => {
                table.definition().is_none_or(|definition| definition.is_ours()).then(|| chore.default_period())
            }
            Period::Off => None,
            Period::Every(period) => Some(period),
        }
    }
}
