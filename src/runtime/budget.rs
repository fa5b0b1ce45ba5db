//! One account of a pipeline's memory. Every buffer, index, flush and chore holds a permit for its bytes.
//!
//! A permit is never refused, since the bytes that it stands for may be in hand already. Whoever can
//! hold back, as by ending a flush or moving an index to disk, looks at what is free.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Notify;

#[derive(Clone, Debug)]
pub struct Budget(Arc<Account>);

#[derive(Debug, Default)]
struct Account {
    limit: usize,
    used: AtomicUsize,
    permits: AtomicUsize,
    released: Notify,
    parent: Option<Budget>,
}

/// Gives its bytes back when it is dropped.
#[derive(Debug)]
pub struct Permit {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Account { limit, ..Account::default() }))
    }

    /// A budget for one purpose, whose permits count in this one too. What it leaves unused is free for others.
    pub fn part(&self, limit: usize) -> Self {
        Self(Arc::new(Account { limit, parent: Some(self.clone()), ..Account::default() }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    pub fn fair_share(&self) -> usize {
        self.limit() / self.0.permits.load(Relaxed).max(1)
    }

    pub fn permit(&self, bytes: usize) -> Permit {
        self.0.permits.fetch_add(1, Relaxed);
        let mut permit = Permit { budget: self.clone(), bytes: 0 };
        permit.resize(bytes);
        permit
    }

    /// Waits until the bytes are free, or else all of the budget is.
    pub async fn acquire(&self, bytes: usize) -> Permit {
        let bytes = bytes.min(self.limit());
        self.until(|| self.free() >= bytes).await;
        self.permit(bytes)
    }

    /// Waits until the permits that have been given fit.
    pub async fn settle(&self) {
        self.until(|| self.used() <= self.limit()).await;
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let released = self.0.released.notified();
            if condition() {
                return;
            }
            released.await;
        }
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        for Budget(account) in std::iter::successors(Some(&self.budget), |budget| budget.0.parent.as_ref()) {
            account.used.fetch_add(bytes.wrapping_sub(before), Relaxed);
            if bytes < before {
                account.released.notify_waiters();
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
        self.budget.0.permits.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_part_counts_in_the_whole_and_its_permits_wait_for_each_other() {
        let whole = Budget::new(100);
        let part = whole.part(40);
        let first = part.permit(30);
        let mut second = Box::pin(part.acquire(1000));
        assert!((&mut second).now_or_never().is_none());
        assert_eq!((whole.free(), part.free()), (70, 10));
        drop(first);
        assert_eq!(second.now_or_never().map(|permit| permit.bytes()), Some(40));
        assert_eq!(whole.free(), 100);
    }
}
