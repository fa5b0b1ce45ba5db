//! Kafka topics.
//!
//! The group only shares out the partitions. Offsets are read from the table and never from the
//! group, and a member that has lost a partition is fenced by the log like any other writer.

mod batch;
mod beginning;
mod client;
mod iam;
mod outbox;
mod partitions;
mod pattern;
mod poller;
mod position;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rdkafka::consumer::Consumer;
use tokio::sync::oneshot;

pub use self::client::refusal;
pub use self::iam::Iam;
use self::outbox::Outbox;
use self::poller::Poller;
pub use self::position::Keys;
use super::{Beginning, Event, KafkaAddress, Rereading, Source};
use crate::meter::Meter;
use crate::model::{MessageId, OnDataLoss, Positions, Timestamp};
use crate::runtime::World;

/// For telling the group our offsets and leaving it. A broker that is down is not waited for.
const CLOSING: Duration = Duration::from_secs(5);

pub struct Settings {
    pub address: KafkaAddress,
    pub keys: Keys,
    pub group: String,
    pub options: Vec<(String, String)>,
    pub iam: Option<Iam>,
    pub beginning: Beginning,
    pub until: Option<Timestamp>,
    pub drains: bool,
    pub on_data_loss: OnDataLoss,
    pub prefetch: usize,
}

enum Command {
    /// There may be room in the outbox again.
    Taken,
    Committed(Positions),
    Seek(Positions),
}

struct Running {
    commands: Sender<Command>,
    outbox: Arc<Outbox>,
    /// Closed when the thread has ended.
    ended: oneshot::Receiver<()>,
    /// The table's positions, as the thread was last told them.
    stored: Positions,
}

pub struct Kafka {
    settings: Arc<Settings>,
    world: World,
    meter: Arc<Meter>,
    running: Option<Running>,
    is_stopped: bool,
}

impl Kafka {
    pub fn new(settings: Settings, world: World, meter: Arc<Meter>) -> Self {
        Self { settings: Arc::new(settings), world, meter, running: None, is_stopped: false }
    }

    fn tell(&mut self, positions: &Positions, command: fn(Positions) -> Command) {
        if let Some(running) = &mut self.running {
            running.stored.clone_from(positions);
            // A thread that has gone has left its reason in the outbox.
            let _ = running.commands.send(command(positions.clone()));
        }
    }
}

#[async_trait]
impl Source for Kafka {
    fn rereading(&self) -> Rereading {
        Rereading::Costly
    }

    /// Positions never go back, unless the table is made anew or restored. And if another member has
    /// stored the beginning first, its word stands.
    fn starts_over(&self, positions: &Positions) -> bool {
        let Some(Running { stored, .. }) = &self.running else { return true };
        let start = self.settings.keys.start();
        let is_preceded = !stored.contains_key(&start)
            && positions.contains_key(&start)
            && !matches!(self.settings.beginning, Beginning::Earliest);
        is_preceded || stored.keys().any(|key| !positions.contains_key(key)) || self.is_behind(positions, stored)
    }

    fn is_behind(&self, these: &Positions, stored: &Positions) -> bool {
        let Settings { keys, address, .. } = &*self.settings;
        let mut partitions = these.keys().filter_map(|key| keys.partition_of(key, address.single_topic()));
        partitions.any(|partition| partition.stored(these) < partition.stored(stored))
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        if !self.starts_over(positions) {
            self.tell(positions, Command::Seek);
            return Ok(());
        }
        self.close().await?;
        let ((commands, inbox), (ending, ended)) = (mpsc::channel(), oneshot::channel());
        let outbox = Arc::new(Outbox::new(self.settings.prefetch / 2, self.world.now()));
        let (settings, world, stored, watched) =
            (self.settings.clone(), self.world.clone(), positions.clone(), outbox.clone());
        self.running = Some(Running { commands, outbox: outbox.clone(), ended, stored: stored.clone() });
        self.meter.watch(move |now| watched.backlog(now));
        std::thread::Builder::new().name("kafka".into()).spawn(move || {
            let read = || {
                let client = client::create(&settings)?;
                let outcome = Poller::start(&client, &settings, stored, world, outbox.clone())
                    .and_then(|mut poller| poller.run(&inbox));
                outcome.unwrap_or_else(|error| outbox.send(Err(error), 0));
                client.unsubscribe();
                Ok(())
            };
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read));
            outcome
                .unwrap_or_else(|_| Err(anyhow!("Kafka's client has failed")))
                .unwrap_or_else(|error| outbox.send(Err(error), 0));
            drop::<oneshot::Sender<()>>(ending);
        })?;
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        let Some(running) = self.running.as_ref().filter(|_| !self.is_stopped) else { return Ok(Event::End) };
        let event = running.outbox.take().await;
        let _ = running.commands.send(Command::Taken);
        event
    }

    fn committed(&mut self, _: Vec<MessageId>, positions: &Positions) {
        self.tell(positions, Command::Committed);
    }

    async fn close(&mut self) -> Result<()> {
        if let Some(Running { commands, ended, .. }) = self.running.take() {
            drop(commands);
            let _ = tokio::time::timeout(CLOSING, ended).await;
        }
        Ok(())
    }

    /// What is in the outbox can be read again, so it is not waited for.
    fn stop(&mut self) {
        self.is_stopped = true;
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        let (settings, positions) = (self.settings.clone(), positions.clone());
        let check = move || {
            let client = client::create(&settings)?;
            let partitions = client::partitions(&client, &settings)?;
            beginning::first_positions(&client, &partitions, &positions, &settings)?;
            Ok(format!(
                "{} at {} has {} partitions; the right to read them is not tested",
                settings.address.topics.join(","),
                settings.address.brokers,
                partitions.len()
            ))
        };
        tokio::task::spawn_blocking(check).await.context("Kafka's client has failed")?
    }
}
