//! Messages that have no position or id, such as a pipe's, and that one of many tables has committed.
//!
//! Their flush is done again if another table loses a conflict, and this one must not take them twice.

use bytes::Bytes;

use crate::format::{ChangeEvent, Events};

/// A batch's messages, up to the one that starts at `last`.
struct Taken {
    /// A batch is known by this buffer, which is held so that no other can have its address.
    data: Bytes,
    last: u32,
    /// The present flush has all of them.
    is_whole: bool,
}

impl Taken {
    fn start_of(&self, event: &ChangeEvent) -> Option<u32> {
        std::ptr::eq::<[u8]>(&*self.data, &*event.batch.data).then(|| event.message().start)
    }
}

#[derive(Default)]
pub struct Unfenced(Vec<Taken>);

impl Unfenced {
    pub fn add(&mut self, events: &Events) {
        for event in events.iter().filter(|event| !event.batch.data.is_empty()) {
            let last = event.message().start;
            match self.0.iter_mut().rfind(|taken| taken.start_of(event).is_some()) {
                Some(taken) => (taken.last, taken.is_whole) = (taken.last.max(last), true),
                None => self.0.push(Taken { data: event.batch.data.clone(), last, is_whole: true }),
            }
        }
    }

    pub fn remove_from(&mut self, events: &mut Events) {
        for taken in &mut self.0 {
            taken.is_whole |= events.iter().any(|event| taken.start_of(event) == Some(taken.last));
        }
        if !self.0.is_empty() {
            events.retain(|event| !self.0.iter().any(|it| it.start_of(event).is_some_and(|start| start <= it.last)));
        }
    }

    /// The present flush has landed in every table, or else is to be done again.
    pub fn end_flush(&mut self, has_landed: bool) {
        self.0.retain_mut(|taken| !(std::mem::take(&mut taken.is_whole) && has_landed));
    }
}
