//! A queue that does all that SQS is allowed to: it delivers twice, out of order and in short
//! replies, fails entries, ignores stale receipts, and brings deleted messages back.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use async_trait::async_trait;
use tokio::time::Instant;

use super::store::Connection;
use crate::model::Timestamp;
use crate::runtime::World;
use crate::source::aws::Failure;
use crate::source::sqs::{Queue, Received, Reply};

const IN_FLIGHT_LIMIT: usize = 30;
const FIFO_GROUPS: usize = 3;

pub struct Messages {
    stored: Vec<Stored>,
    pub is_fifo: bool,
}

struct Stored {
    message: Received,
    deliveries: u64,
    visible_at: Instant,
    is_deleted: bool,
}

impl Messages {
    pub fn new(bodies: Vec<String>, is_fifo: bool, world: &World) -> Arc<Mutex<Self>> {
        let stored = |body| {
            let sent = Some(Timestamp(world.now().0 - (world.random() % 3_600_000_000) as i64));
            let message = Received {
                id: world.uuid().to_string(),
                receipt: None,
                body,
                sent,
                first_received: None,
                attributes: [].into(),
            };
            Stored { message, deliveries: 0, visible_at: Instant::now(), is_deleted: false }
        };
        Arc::new(Mutex::new(Self { stored: bodies.into_iter().map(stored).collect(), is_fifo }))
    }

    pub fn is_empty(&self) -> bool {
        self.stored.iter().all(|stored| stored.is_deleted)
    }
}

impl Stored {
    fn is_in_flight(&self) -> bool {
        !self.is_deleted && self.visible_at > Instant::now()
    }
}

pub struct FakeQueue {
    pub messages: Arc<Mutex<Messages>>,
    pub connection: Connection,
}

impl FakeQueue {
    async fn call<T>(&self, work: impl FnOnce(&mut Messages) -> T) -> Result<T, Failure> {
        let work = async { Ok(work(&mut self.messages.lock().unwrap())) };
        self.connection.request("SQS".to_owned(), work).await.map_err(|error| Failure::Transient(anyhow!(error)))
    }

    async fn update(&self, receipts: &[String], update: impl Fn(&mut Stored)) -> Result<Vec<usize>, Failure> {
        self.call(|messages| {
            let mut failed = Vec::new();
            for (entry, receipt) in receipts.iter().enumerate() {
                let (index, delivery) = receipt.split_once('/').unwrap();
                let stored = &mut messages.stored[index.parse::<usize>().unwrap()];
                if self.connection.fault() {
                    failed.push(entry);
                } else if delivery.parse() == Ok(stored.deliveries) {
                    update(stored);
                }
            }
            failed
        })
        .await
    }
}

#[async_trait]
impl Queue for FakeQueue {
    async fn receive(&self, most: usize, wait: Duration, visibility: Duration) -> Result<Reply, Failure> {
        let (connection, world) = (&self.connection, &self.connection.cloud.world);
        let receive = |messages: &mut Messages| {
            let in_flight: Vec<_> =
                (0..messages.stored.len()).filter(|index| messages.stored[*index].is_in_flight()).collect();
            if in_flight.len() >= IN_FLIGHT_LIMIT {
                return Reply::OverLimit;
            }
            let mut reply = Vec::new();
            for (index, stored) in messages.stored.iter_mut().enumerate() {
                let is_held_back = match messages.is_fifo {
                    true => in_flight.iter().any(|other| other % FIFO_GROUPS == index % FIFO_GROUPS),
                    false => connection.chance(200),
                };
                let is_ready = !stored.is_deleted && !stored.is_in_flight() && !is_held_back;
                if reply.len() < most && (is_ready || (stored.deliveries > 0 && connection.chance(5))) {
                    stored.deliveries += 1;
                    stored.visible_at = Instant::now() + visibility;
                    stored.message.first_received.get_or_insert(world.now());
                    reply.push(Received {
                        receipt: Some(format!("{index}/{}", stored.deliveries)),
                        ..stored.message.clone()
                    });
                }
            }
            Reply::Messages(reply)
        };
        let reply = self.call(receive).await?;
        if matches!(&reply, Reply::Messages(messages) if messages.is_empty()) {
            // Longer than asked, so that waiting for hidden messages takes few steps.
            tokio::time::sleep(wait * 20).await;
        }
        Ok(reply)
    }

    async fn delete(&self, receipts: &[String]) -> Result<Vec<usize>, Failure> {
        self.update(receipts, |stored| stored.is_deleted = true).await
    }

    async fn extend(&self, receipts: &[String], visibility: Duration) -> Result<Vec<usize>, Failure> {
        self.update(receipts, |stored| stored.visible_at = Instant::now() + visibility).await
    }

    async fn backlog(&self) -> Result<u64, Failure> {
        self.call(|messages| {
            messages.stored.iter().filter(|stored| !stored.is_deleted && !stored.is_in_flight()).count() as u64
        })
        .await
    }
}
