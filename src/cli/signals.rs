//! SIGINT, SIGTERM and SIGHUP.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_none_or(|mask| mask & 1 == 1)
}

/// Cancelled by the first of them. A second SIGINT or SIGTERM ends the process at once.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = (!ignores_hangups()).then(|| signal(SignalKind::hangup())).transpose()?;
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                // A closing terminal may send it twice.
                Some(()) = async { hangup.as_mut()?.recv().await }, if !token.is_cancelled() => {}
            }
            if token.is_cancelled() {
                tracing::error!("stopped without the last commit");
                std::process::exit(1);
            }
            tracing::info!("committing what has been read; signal again to stop at once");
            token.cancel();
        }
    });
    Ok(stop)
}
