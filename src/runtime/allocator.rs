//! Keeps what the allocator holds back within `--memory`.
//!
//! It keeps freed pages for a second, since using one again is far faster than getting a new one. Near the bound,
//! they are given back at once. A thread with little to do would keep those of its last great job for good, so each
//! also gives them back now and then.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// What may be allocated between two looks.
const HEADROOM: usize = 44 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(2);
const GIVE_BACK_EVERY: Duration = Duration::from_secs(10);

/// Linux's account of the process, and the resident size from which pages are given back.
static WATCHED: OnceLock<(File, usize)> = OnceLock::new();

thread_local! {
    static LOOKED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
    static GAVE_BACK_AT: Cell<Instant> = Cell::new(Instant::now());
}

/// Only the first call counts.
pub fn bound(bytes: usize) {
    if let Ok(status) = File::open("/proc/self/status") {
        WATCHED.get_or_init(|| (status, bytes.saturating_sub(HEADROOM.max(bytes / 8))));
    }
}

/// Call after work that frees much. Each thread can give back only the pages that it got.
pub(super) fn trim() {
    let Some((status, limit)) = WATCHED.get() else { return };
    if LOOKED_AT.get().is_none_or(|last| last.elapsed() >= LOOK_EVERY) {
        if resident(status) > Some(*limit) {
            give_back();
        }
        give_back_if_due();
        LOOKED_AT.set(Some(Instant::now()));
    }
}

/// For a thread that is about to sleep.
pub fn give_back_if_due() {
    if GAVE_BACK_AT.get().elapsed() >= GIVE_BACK_EVERY {
        give_back();
    }
}

#[allow(unsafe_code)]
fn give_back() {
    // SAFETY: it touches only memory that has been freed, and any thread may call it.
    unsafe { libmimalloc_sys::mi_collect(true) }
    GAVE_BACK_AT.set(Instant::now());
}

fn resident(status: &File) -> Option<usize> {
    let mut text = [0; 4096];
    let length = status.read_at(&mut text, 0).ok()?;
    let text = String::from_utf8_lossy(&text[..length]);
    let kibibytes: usize = text.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
