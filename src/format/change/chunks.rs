//! A list in pieces that worker threads can share.

use std::sync::Arc;

/// Enough for a job to outweigh its start, and few enough to stay in the processor's cache.
const CHUNK_ITEMS: usize = 2048;

/// The pieces, and how many items come before each.
#[derive(Clone)]
pub struct Chunks<T>(pub(super) Vec<Arc<Vec<T>>>, Vec<usize>);

impl<T> Default for Chunks<T> {
    fn default() -> Self {
        Self(Vec::new(), Vec::new())
    }
}

impl<T: Clone> Chunks<T> {
    pub fn len(&self) -> usize {
        self.0.last().zip(self.1.last()).map_or(0, |(last, before)| before + last.len())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + Clone {
        self.0.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn push(&mut self, item: T) {
        if self.0.last().is_none_or(|last| last.len() >= CHUNK_ITEMS) {
            self.push_chunk(Vec::with_capacity(self.len().min(CHUNK_ITEMS)));
        }
        let last = self.0.len() - 1;
        Arc::make_mut(&mut self.0[last]).push(item);
    }

    pub(super) fn push_chunk(&mut self, items: Vec<T>) {
        self.1.push(self.len());
        self.0.push(Arc::new(items));
    }

    /// Many items stay where they are.
    pub fn append(&mut self, items: Vec<T>) {
        if items.len() >= (CHUNK_ITEMS / 8).max(items.capacity() / 4 * 3) {
            return self.push_chunk(items);
        }
        items.into_iter().for_each(|item| self.push(item));
    }

    pub fn retain(&mut self, is_kept: impl Fn(&T) -> bool) {
        if !self.iter().all(&is_kept) {
            *self = self.iter().filter(|item| is_kept(item)).cloned().collect();
        }
    }

    pub(super) fn set(&mut self, index: usize, item: T) {
        let (chunk, index) = self.find(index);
        Arc::make_mut(&mut self.0[chunk])[index] = item;
    }
}

impl<T> Chunks<T> {
    fn find(&self, index: usize) -> (usize, usize) {
        let chunk = self.1.partition_point(|before| *before <= index) - 1;
        (chunk, index - self.1[chunk])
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
        let (chunk, index) = self.find(index);
        &self.0[chunk][index]
    }
}
