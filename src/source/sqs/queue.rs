//! The calls that a queue answers, and their real implementation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::error::ProvideErrorMetadata;
use aws_sdk_sqs::types::{
    BatchResultErrorEntry, ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry,
    MessageSystemAttributeName as Attribute, QueueAttributeName,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::Address;
use crate::meter::Meter;
use crate::model::Timestamp;
use crate::runtime::World;
use crate::source::aws::{self, Failure};

/// The most messages or entries in one call.
pub const BATCH: usize = 10;

/// One delivery of a message.
#[derive(Clone, Debug)]
pub struct Received {
    pub id: String,
    /// `None` for a Lambda trigger's message, which Lambda deletes.
    pub receipt: Option<String>,
    pub body: String,
    pub sent: Option<Timestamp>,
    pub first_received: Option<Timestamp>,
    pub attributes: BTreeMap<String, String>,
}

impl Received {
    /// SQS gives its times as milliseconds in text.
    pub fn time(text: Option<&String>) -> Option<Timestamp> {
        text?.parse::<i64>().ok().filter(|millis| (0..1 << 46).contains(millis)).map(|millis| Timestamp(millis * 1000))
    }
}

pub enum Reply {
    Messages(Vec<Received>),
    /// Too many of the queue's messages are in flight.
    OverLimit,
}

#[async_trait]
pub trait Queue: Send + Sync {
    async fn receive(&self, most: usize, wait: Duration, visibility: Duration) -> Result<Reply, Failure>;

    /// Gives the indices of the entries that failed and may succeed if tried again.
    async fn delete(&self, receipts: &[String]) -> Result<Vec<usize>, Failure>;

    /// Hides messages for `visibility` from now. It answers as `delete` does.
    async fn extend(&self, receipts: &[String], visibility: Duration) -> Result<Vec<usize>, Failure>;

    /// About how many messages are waiting.
    async fn backlog(&self) -> Result<u64, Failure>;
}

/// The queue of a function that lands only its trigger's batch.
pub struct NoQueue;

#[async_trait]
impl Queue for NoQueue {
    async fn receive(&self, _: usize, _: Duration, _: Duration) -> Result<Reply, Failure> {
        Ok(Reply::Messages(Vec::new()))
    }

    async fn delete(&self, _: &[String]) -> Result<Vec<usize>, Failure> {
        Ok(Vec::new())
    }

    async fn extend(&self, _: &[String], _: Duration) -> Result<Vec<usize>, Failure> {
        Ok(Vec::new())
    }

    async fn backlog(&self) -> Result<u64, Failure> {
        Ok(0)
    }
}

pub struct AwsQueue {
    client: Client,
    url: String,
    name: String,
    meter: Arc<Meter>,
}

impl AwsQueue {
    pub async fn connect(
        address: &Address,
        base: &SdkConfig,
        role: Option<&str>,
        meter: Arc<Meter>,
        world: &World,
    ) -> Result<Self> {
        let client = Client::new(&aws::configure(base, address.region.as_deref(), role).await?);
        let name = address.to_string();
        let look_up = || async {
            meter.request("sqs", "get_queue_url");
            let request = client
                .get_queue_url()
                .queue_name(&address.name)
                .set_queue_owner_aws_account_id(address.account.clone());
            request.send().await.map_err(|error| Failure::of(&error, "sqs:GetQueueUrl", &name))
        };
        let url = match &address.url {
            Some(url) => url.clone(),
            None => {
                aws::persist(world, look_up).await?.queue_url.with_context(|| format!("SQS gave no URL for {name}"))?
            }
        };
        let queue = Self { client, url, name, meter };
        if address.url.is_some() {
            // Later calls are tried without end, so wrong credentials or a wrong URL must show now.
            aws::persist(world, || queue.backlog()).await?;
        }
        Ok(queue)
    }
}

fn retryable(failed: &[BatchResultErrorEntry]) -> Vec<usize> {
    failed.iter().filter(|entry| !entry.sender_fault).filter_map(|entry| entry.id.parse().ok()).collect()
}

#[async_trait]
impl Queue for AwsQueue {
    async fn receive(&self, most: usize, wait: Duration, visibility: Duration) -> Result<Reply, Failure> {
        self.meter.request("sqs", "receive");
        let request = (self.client.receive_message().queue_url(&self.url))
            .max_number_of_messages(most as i32)
            .wait_time_seconds(wait.as_secs() as i32)
            .visibility_timeout(visibility.as_secs() as i32)
            .message_system_attribute_names(Attribute::SentTimestamp)
            .message_system_attribute_names(Attribute::ApproximateFirstReceiveTimestamp)
            .message_attribute_names("All");
        let messages = match request.send().await {
            Ok(reply) => reply.messages.unwrap_or_default(),
            Err(error) if error.code().is_some_and(|code| code.contains("OverLimit")) => return Ok(Reply::OverLimit),
            Err(error) => return Err(Failure::of(&error, "sqs:ReceiveMessage", &self.name)),
        };
        let received = messages.into_iter().filter_map(|message| {
            let time = |name| Received::time(message.attributes.as_ref()?.get(&name));
            let attributes = message.message_attributes.into_iter().flatten();
            let text = |value: aws_sdk_sqs::types::MessageAttributeValue| {
                value.string_value.or(value.binary_value.map(|bytes| STANDARD.encode(bytes)))
            };
            Some(Received {
                sent: time(Attribute::SentTimestamp),
                first_received: time(Attribute::ApproximateFirstReceiveTimestamp),
                attributes: attributes.filter_map(|(name, value)| Some((name, text(value)?))).collect(),
                id: message.message_id?,
                receipt: message.receipt_handle,
                body: message.body.unwrap_or_default(),
            })
        });
        Ok(Reply::Messages(received.collect()))
    }

    async fn delete(&self, receipts: &[String]) -> Result<Vec<usize>, Failure> {
        self.meter.request("sqs", "delete");
        let entry = |(index, receipt): (usize, _)| {
            DeleteMessageBatchRequestEntry::builder().id(index.to_string()).receipt_handle(receipt).build()
        };
        let entries = receipts.iter().enumerate().flat_map(entry).collect();
        let reply = self.client.delete_message_batch().queue_url(&self.url).set_entries(Some(entries)).send().await;
        Ok(retryable(&reply.map_err(|error| Failure::of(&error, "sqs:DeleteMessage", &self.name))?.failed))
    }

    async fn extend(&self, receipts: &[String], visibility: Duration) -> Result<Vec<usize>, Failure> {
        self.meter.request("sqs", "change_visibility");
        let entry = ChangeMessageVisibilityBatchRequestEntry::builder().visibility_timeout(visibility.as_secs() as i32);
        let entries = receipts
            .iter()
            .enumerate()
            .flat_map(|(index, receipt)| entry.clone().id(index.to_string()).receipt_handle(receipt).build());
        let reply = self
            .client
            .change_message_visibility_batch()
            .queue_url(&self.url)
            .set_entries(Some(entries.collect()))
            .send()
            .await;
        Ok(retryable(&reply.map_err(|error| Failure::of(&error, "sqs:ChangeMessageVisibility", &self.name))?.failed))
    }

    async fn backlog(&self) -> Result<u64, Failure> {
        self.meter.request("sqs", "get_queue_attributes");
        let name = QueueAttributeName::ApproximateNumberOfMessages;
        let reply = self.client.get_queue_attributes().queue_url(&self.url).attribute_names(name.clone()).send().await;
        let reply = reply.map_err(|error| Failure::of(&error, "sqs:GetQueueAttributes", &self.name))?;
        Ok(reply.attributes.and_then(|attributes| attributes.get(&name)?.parse().ok()).unwrap_or(0))
    }
}
