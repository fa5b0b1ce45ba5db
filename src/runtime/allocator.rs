//! Keeps what the allocator holds back within `--memory`.
//!
//! It keeps freed pages for a second, since using one again is far faster than getting a new one. Near the bound,
//! they are given back at once.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// What may be allocated between two looks.
const HEADROOM: usize = 44 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(2);

/// Linux's account of the process, and the resident size from which pages are given back.
static WATCHED: OnceLock<(File, usize)> = OnceLock::new();

thread_local!(static LOOKED_AT: Cell<Option<Instant>> = const { Cell::new(None) });

/// Only the first call counts.
pub fn bound(bytes: usize) {
    if let Ok(status) = File::open("/proc/self/status") {
        WATCHED.get_or_init(|| (status, bytes.saturating_sub(HEADROOM.max(bytes / 8))));
    }
}

/// Call after work that frees much. Each thread can give back only the pages that it got.
#[allow(unsafe_code)]
pub(super) fn trim() {
    let Some((status, limit)) = WATCHED.get() else { return };
    if LOOKED_AT.get().is_none_or(|last| last.elapsed() >= LOOK_EVERY) {
        if resident(status) > Some(*limit) {
            // SAFETY: it touches only memory that has been freed, and any thread may call it.
            unsafe { libmimalloc_sys::mi_collect(true) }
        }
        LOOKED_AT.set(Some(Instant::now()));
    }
}

fn resident(status: &File) -> Option<usize> {
    let mut text = [0; 4096];
    let length = status.read_at(&mut text, 0).ok()?;
    let text = String::from_utf8_lossy(&text[..length]);
    let kibibytes: usize = text.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
