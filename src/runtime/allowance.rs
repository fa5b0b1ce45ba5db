//! Memory for what a flush's rows turn out to need, which its messages' sizes do not show.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Budget, Permit};

/// All of a flush's tables share it.
pub struct Allowance {
    limit: usize,
    spent: Mutex<Spent>,
}

struct Spent {
    permit: Permit,
    rows_wanted: usize,
    rows_taken: usize,
}

/// The rows do not fit, so the flush must be cut.
#[derive(Debug)]
pub struct Overdrawn;

impl std::fmt::Display for Overdrawn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the flush's rows do not fit in memory")
    }
}

impl std::error::Error for Overdrawn {}

impl Allowance {
    pub fn new(budget: &Budget, limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, spent: Mutex::new(Spent { permit: budget.permit(0), rows_wanted: 0, rows_taken: 0 }) })
    }

    pub fn unlimited() -> Arc<Self> {
        Self::new(&Budget::new(usize::MAX), usize::MAX)
    }

    fn spent(&self) -> MutexGuard<'_, Spent> {
        self.spent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn expect_rows(&self, rows: usize) {
        self.spent().rows_wanted += rows;
    }

    pub fn take(&self, rows: usize, bytes: usize) -> Result<(), Overdrawn> {
        let mut spent = self.spent();
        let bytes = spent.permit.bytes() + bytes;
        spent.permit.resize(bytes);
        spent.rows_taken += rows;
        if bytes > self.limit { Err(Overdrawn) } else { Ok(()) }
    }

    /// How much of it all the expected rows would take, going by those that have come.
    pub fn share_needed(&self) -> f64 {
        let spent = self.spent();
        let times = (spent.rows_wanted as f64 / spent.rows_taken.max(1) as f64).max(1.0);
        spent.permit.bytes() as f64 * times / self.limit.max(1) as f64
    }
}
