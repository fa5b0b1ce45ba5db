//! Ranges of data files that have been read, kept on local disk. A data file never changes, so they never go stale.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

/// Bounds the memory that knows where they are.
const MOST_RANGES: usize = 1 << 15;

/// When the newer of two files is full, the older goes.
pub struct Cache {
    limit: u64,
    files: Mutex<[Generation; 2]>,
}

#[derive(Default)]
struct Generation {
    file: Option<File>,
    length: u64,
    offsets: HashMap<u128, u64>,
}

fn key(object: &str, range: &Range<u64>) -> u128 {
    xxh3_128(&[object.as_bytes(), &range.start.to_le_bytes(), &range.end.to_le_bytes()].concat())
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit as u64, files: Mutex::default() }
    }

    fn files(&self) -> MutexGuard<'_, [Generation; 2]> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, object: &str, range: &Range<u64>) -> Option<Bytes> {
        let (key, mut files) = (key(object, range), self.files());
        let (offset, file) = files.iter_mut().find_map(|it| Some((*it.offsets.get(&key)?, it.file.as_mut()?)))?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).ok().map(|()| bytes.into())
    }

    /// A full disk only empties the cache.
    pub fn insert(&self, object: &str, range: &Range<u64>, bytes: &[u8]) {
        let [newer, older] = &mut *self.files();
        if newer.length + bytes.len() as u64 > self.limit / 2 || newer.offsets.len() >= MOST_RANGES {
            *older = std::mem::take(newer);
        }
        let mut write = || {
            let file = match &mut newer.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            file.seek(SeekFrom::Start(newer.length))?;
            file.write_all(bytes)
        };
        if write().is_err() {
            return (*newer, *older) = Default::default();
        }
        newer.offsets.insert(key(object, range), newer.length);
        newer.length += bytes.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_ranges_go_once_it_is_full() {
        let cache = Cache::new(40);
        (0..5).for_each(|n| cache.insert("a", &(n * 10..n * 10 + 10), &[n as u8; 10]));
        let kept = Vec::from_iter((0..5).map(|n| cache.get("a", &(n * 10..n * 10 + 10)).map(|bytes| bytes[9])));
        assert_eq!(kept, [None, None, Some(2), Some(3), Some(4)]);
        assert_eq!(cache.get("b", &(40..50)), None);
    }
}
