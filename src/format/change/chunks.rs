//! A list in pieces that worker threads can share.

use std::sync::Arc;

/// Enough for a job to outweigh its start, and few enough to stay in the processor's cache.
const CHUNK_ITEMS: usize = 2048;

#[derive(Clone)]
pub struct Chunks<T>(pub(super) Vec<Arc<Vec<T>>>);

impl<T> Default for Chunks<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> Chunks<T> {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK_ITEMS + last.len())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + Clone {
        self.0.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn push(&mut self, item: T) {
        if self.0.last().is_none_or(|last| last.len() == CHUNK_ITEMS) {
            self.0.push(Arc::new(Vec::with_capacity(self.len().min(CHUNK_ITEMS))));
        }
        let last = self.0.len() - 1;
        Arc::make_mut(&mut self.0[last]).push(item);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&T) -> bool) {
        if !self.iter().all(&is_kept) {
            *self = self.iter().filter(|item| is_kept(item)).cloned().collect();
        }
    }

    pub(super) fn set(&mut self, index: usize, item: T) {
        Arc::make_mut(&mut self.0[index / CHUNK_ITEMS])[index % CHUNK_ITEMS] = item;
    }
}

impl<T: Clone> FromIterator<T> for Chunks<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut all = Self::default();
        items.into_iter().for_each(|item| all.push(item));
        all
    }
}

impl<T> std::ops::Index<usize> for Chunks<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.0[index / CHUNK_ITEMS][index % CHUNK_ITEMS]
    }
}
