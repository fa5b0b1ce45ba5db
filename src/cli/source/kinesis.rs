//! The options for Kinesis, and opening streams with them.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::SourceOptions;
use crate::cli::Session;
use crate::cli::values::{duration, size};
use crate::pipeline::Config;
use crate::source::kinesis::{Address, AwsStream, Kinesis, Quota, Service, Settings, Share};

#[derive(Args)]
#[command(next_help_heading = "Kinesis")]
pub struct KinesisOptions {
    /// The most to read from each shard in a second
    #[arg(long, default_value = "2MiB", value_name = "SIZE", value_parser = size)]
    max_fetch_rate: usize,

    /// The least time between two reads of a shard
    #[arg(long, default_value = "200ms", value_name = "DURATION", value_parser = period)]
    min_fetch_period: Duration,

    /// The most records in one read
    #[arg(long, default_value = "10000", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    max_records_per_fetch: u16,

    /// The most records from one shard in one commit
    #[arg(long, value_name = "N")]
    max_records_per_shard: Option<NonZeroUsize>,

    /// The longest that one commit's records are gathered for
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_fetch_time: Option<Duration>,

    /// Read with enhanced fan-out as this consumer, which is registered if need be
    #[arg(long, value_name = "CONSUMER")]
    fan_out: Option<String>,

    /// Read only this share of the shards, as process I of N. I counts from 0
    #[arg(long, value_name = "I/N", value_parser = share)]
    shards: Option<Share>,
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| period.as_secs() < 240)
        .ok_or_else(|| "an iterator lasts five minutes, so it must be under 4m".to_owned())
}

fn share(text: &str) -> Result<Share, String> {
    let share = text.split_once('/').and_then(|(index, count)| {
        Some(Share { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
    });
    share
        .filter(|share| share.index < share.count)
        .ok_or_else(|| "write I/N with I from 0 to N-1, such as 0/2 and 1/2".to_owned())
}

impl SourceOptions {
    pub(super) async fn kinesis(
        &self,
        streams: &[Address],
        config: &Config,
        prefetch: usize,
        session: &Session,
    ) -> Result<Kinesis> {
        let (options, mut services) = (&self.kinesis, Vec::new());
        for address in streams {
            let stream = AwsStream::connect(
                address,
                &session.aws().await.sdk,
                self.assume_role.as_deref(),
                session.meter.clone(),
            )
            .await?;
            services.push((address.name.clone(), Arc::new(stream) as Arc<dyn Service>));
        }
        let idle_period = (config.flush.interval / 8).clamp(Duration::from_secs(1), Duration::from_secs(10));
        let settings = Settings {
            pipeline: config.table.name.clone(),
            beginning: self.beginning(streams.len())?,
            until: self.until,
            drains: self.drain,
            on_data_loss: config.table.on_data_loss,
            prefetch,
            least_buffer: config.memory.kept_input(),
            quota: Quota { bytes_a_second: options.max_fetch_rate, period: options.min_fetch_period, idle_period },
            records_a_fetch: options.max_records_per_fetch.into(),
            records_a_shard: options.max_records_per_shard.map_or(usize::MAX, usize::from),
            share: options.shards.unwrap_or(Share::ALL),
            consumer: options.fan_out.clone().filter(|_| !self.is_sampling),
        };
        Kinesis::open(services, settings, session.world.clone(), session.meter.clone()).await
    }
}
