//! Objects that were just written, kept so that reading them back costs no request.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use object_store::PutPayload;

/// Past this, a GET is little beside the upload.
const KEPT_BYTES: usize = 24 << 20;

#[derive(Default)]
pub struct Written(Mutex<(HashMap<String, Bytes>, usize)>);

impl Written {
    fn lock(&self) -> MutexGuard<'_, (HashMap<String, Bytes>, usize)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, path: &str, payload: &PutPayload) {
        let (objects, bytes) = &mut *self.lock();
        if *bytes + payload.content_length() <= KEPT_BYTES {
            *bytes += payload.content_length();
            objects.insert(path.to_owned(), payload.clone().into());
        }
    }

    pub fn get(&self, path: &str) -> Option<Bytes> {
        self.lock().0.get(path).cloned()
    }

    pub fn clear(&self) {
        *self.lock() = Default::default();
    }
}
