//! The options for SQS, and opening a queue with them.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::SourceOptions;
use crate::cli::Session;
use crate::cli::values::duration;
use crate::pipeline::Config;
use crate::source::sqs::{Address, AwsQueue, Ending, Settings, Sqs};

const SAMPLED_MESSAGES: usize = 100;

#[derive(Args)]
#[command(next_help_heading = "SQS")]
pub struct SqsOptions {
    /// How long SQS hides a received message before that must be extended [default: the flush
    /// interval and a minute]
    #[arg(long, value_name = "DURATION", value_parser = visibility)]
    visibility_timeout: Option<Duration>,

    /// The most SQS receives at once [default: 64]
    #[arg(long, value_name = "N")]
    max_receivers: Option<NonZeroUsize>,
}

fn visibility(text: &str) -> Result<Duration, String> {
    let seconds = Some(duration(text)?.as_secs()).filter(|seconds| (1..=12 * 3600).contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| "SQS allows 1s to 12h".to_owned())
}

impl SourceOptions {
    /// For messages that are held for up to `holding` before their commit.
    pub fn sqs(&self, config: &Config, holding: Duration) -> Settings {
        let mut settings = Settings::new(holding, config.memory.received());
        settings.ending = if self.drain { Ending::Drained } else { Ending::Never };
        settings.visibility = self.sqs.visibility_timeout.unwrap_or(settings.visibility);
        settings.receivers = self.sqs.max_receivers.map(usize::from);
        // More than the next commit can take would only wait, hidden from other workers.
        settings.buffer_messages = settings.buffer_messages.min(config.flush.messages.unwrap_or(usize::MAX));
        settings
    }

    pub(super) async fn queue(&self, address: &Address, config: &Config, session: &Session) -> Result<Sqs> {
        let (role, world, meter) = (self.assume_role.as_deref(), session.world.clone(), session.meter.clone());
        let queue = AwsQueue::connect(address, &session.aws().await.sdk, role, meter.clone(), &world).await?;
        let mut settings = self.sqs(config, config.flush.interval);
        settings.is_fifo = address.is_fifo();
        // A run that drains is followed by another that must find them. A worker that restarts would only use up their
        // receives.
        settings.gives_back = self.drain;
        if self.is_sampling {
            // Each receive counts as a delivery, so no more are taken than are shown.
            let messages = config.flush.messages.unwrap_or(usize::MAX).min(SAMPLED_MESSAGES);
            settings.ending = Ending::Invocation { messages };
        }
        Ok(Sqs::new(Arc::new(queue), &address.to_string(), settings, world, meter))
    }
}
