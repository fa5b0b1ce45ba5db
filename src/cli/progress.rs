//! The progress bar. It draws only on a terminal.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use crate::meter::{Counts, Meter};

static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

/// Writes to the terminal without tearing the bar.
pub fn above_bar<T>(write: impl FnOnce() -> T) -> T {
    BAR.suspend(write)
}

pub fn landed(counts: Counts) -> String {
    format!("{} rows committed, {} dead letters", HumanCount(counts.rows), HumanCount(counts.dead_letters))
}

/// Shows how far the meter has come while `work` runs, with `words` beside it.
pub async fn during<T>(meter: Arc<Meter>, words: fn(Counts) -> String, work: impl Future<Output = T>) -> T {
    BAR.reset();
    BAR.set_draw_target(indicatif::ProgressDrawTarget::stderr());
    let drawing = (!BAR.is_hidden()).then(|| tokio::spawn(async move { draw(&meter, words).await }));
    let outcome = work.await;
    if let Some(drawing) = drawing {
        drawing.abort();
        // Once it has ended it cannot draw over the summary.
        let _ = drawing.await;
    }
    BAR.finish_and_clear();
    outcome
}

async fn draw(meter: &Meter, words: fn(Counts) -> String) {
    loop {
        let (read, size) = meter.input_progress();
        let template = if size > 0 {
            "{bar:30} {bytes}/{total_bytes}, {eta} left  {wide_msg}"
        } else {
            "{spinner} {elapsed}  {wide_msg}"
        };
        BAR.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner()));
        BAR.set_length(size);
        BAR.set_position(read.min(size));
        BAR.set_message(words(meter.counts()));
        BAR.tick();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
