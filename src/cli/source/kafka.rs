//! The options for Kafka, and opening topics with them.

use anyhow::Result;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::SourceOptions;
use crate::cli::Session;
use crate::pipeline::Config;
use crate::source::{KafkaAddress, Source};

#[derive(Args)]
#[command(next_help_heading = "Kafka")]
pub struct KafkaOptions {
    /// The consumer group. Its members must all write to one table [default: made from the table
    /// and --name]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub group: Option<String>,

    /// Keep offsets where kafka-delta-ingest keeps them for this app id. For one topic only
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub app_id: Option<String>,

    /// A librdkafka property. sasl.mechanism=AWS_MSK_IAM signs in with the AWS credentials
    // It is checked later, since clap would repeat a refused value, and this may be a password.
    #[arg(short = 'X', long, value_name = "KEY=VALUE", value_delimiter = '\0')]
    pub kafka_option: Vec<String>,
}

impl KafkaOptions {
    pub fn refusal(&self) -> Option<String> {
        let Some(_properties) = self.properties() else { return Some("write each -X as KEY=VALUE".to_owned()) };
        #[cfg(feature = "kafka")]
        return _properties.iter().find_map(|(key, value)| crate::source::kafka::refusal(key, value));
        #[cfg(not(feature = "kafka"))]
        None
    }

    /// `None` if one is not `KEY=VALUE`. A variable holds one on each line; a certificate's lines continue it.
    pub fn properties(&self) -> Option<Vec<(String, String)>> {
        let mut properties = Vec::<(String, String)>::new();
        for (index, line) in self.kafka_option.iter().flat_map(|option| option.lines().enumerate()) {
            let is_key = |key: &str| {
                key.contains('.')
                    && key
                        .bytes()
                        .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"._".contains(&byte))
            };
            match line.split_once('=').filter(|(key, _)| index == 0 || is_key(key)) {
                Some((key, value)) => properties.push((key.trim().to_owned(), value.to_owned())),
                None => properties.last_mut().filter(|_| index > 0)?.1 += &format!("\n{line}"),
            }
        }
        Some(properties)
    }
}

impl SourceOptions {
    #[cfg(feature = "kafka")]
    pub(super) async fn kafka(
        &self,
        address: &KafkaAddress,
        table: &crate::sink::Address,
        config: &Config,
        prefetch: usize,
        session: &Session,
    ) -> Result<Box<dyn Source>> {
        use anyhow::Context;

        use crate::source::aws;
        use crate::source::kafka::{Iam, Kafka, Keys, Settings};

        let options = self.kafka.properties().unwrap_or_default();
        let mut iam = None;
        if options.iter().any(|(key, value)| key.starts_with("sasl.mechanism") && value == "AWS_MSK_IAM") {
            let labels: Vec<_> = address.brokers.split(['.', ',', ':']).collect();
            let region = labels.windows(2).find(|pair| pair[1] == "amazonaws").map(|pair| pair[0]);
            let aws = aws::configure(&session.aws().await.sdk, region, self.assume_role.as_deref()).await?;
            iam = Some(Iam {
                credentials: aws.credentials_provider().context("no AWS credentials were found for MSK")?,
                region: aws.region().map(ToString::to_string).unwrap_or_default(),
                runtime: tokio::runtime::Handle::current(),
            });
        }
        // Two tables that shared a group would each get only some of the partitions.
        let place = session.stores(&table.location, None).await?.0;
        let tables =
            format!("{}{}", place.identity(), table.to_string().trim_start_matches(place.name()).trim_end_matches('/'));
        let group =
            format!("alluvium-{}-{:08x}", config.table.name, xxhash_rust::xxh3::xxh3_64(tables.as_bytes()) >> 32);
        let settings = Settings {
            address: address.clone(),
            keys: Keys { pipeline: config.table.name.as_str().into(), app_id: self.kafka.app_id.clone() },
            // A sample must take no partition from the pipeline's own members.
            group: self.kafka.group.clone().unwrap_or(group) + if self.is_sampling { "-dry-run" } else { "" },
            options,
            iam,
            beginning: self.beginning(1)?,
            until: self.until,
            drains: self.drain,
            on_data_loss: config.table.on_data_loss,
            prefetch,
        };
        Ok(Box::new(Kafka::new(settings, session.world.clone(), session.meter.clone())))
    }

    #[cfg(not(feature = "kafka"))]
    pub(super) async fn kafka(
        &self,
        address: &KafkaAddress,
        _: &crate::sink::Address,
        _: &Config,
        _: usize,
        _: &Session,
    ) -> Result<Box<dyn Source>> {
        anyhow::bail!(
            "this build has no Kafka client to read from {}; build it with the feature kafka",
            address.brokers
        )
    }
}
