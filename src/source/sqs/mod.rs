//! An SQS queue.
//!
//! SQS has no positions, so each message carries an identity that the table checks. This source
//! only sees to it that a message is deleted after its commit and stays hidden until then, and that
//! calls are few and full: they are most of the bill.

mod address;
mod batch;
mod held;
mod pacing;
mod pump;
mod queue;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use self::address::{Address, is_fifo};
use self::pump::{Command, Output, Pump};

#[cfg(test)]
pub use self::queue::Reply;
pub use self::queue::{AwsQueue, NoQueue, Queue, Received};
use super::aws::{self, Failure};
use super::{Event, Source};
use crate::meter::Meter;
use crate::model::{MessageId, Positions};
use crate::runtime::World;

/// Replies are gathered for this long, since decoding ten messages at a time is slow.
const GATHERING: Duration = Duration::from_millis(20);
const BATCH_BYTES: usize = 1 << 20;
/// The time allowed for a commit and its deletes before visibility must be extended.
const COMMIT_ALLOWANCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Never,
    /// When the queue is empty.
    Drained,
    /// When the queue looks empty, or this many messages have been taken from it.
    Invocation {
        messages: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub ending: Ending,
    pub is_fifo: bool,
    /// What it still holds at its end is shown to other readers at once.
    pub gives_back: bool,
    pub visibility: Duration,
    /// The most receives at once, if the user has set that.
    pub receivers: Option<usize>,
    /// The bounds on what is received ahead of the pipeline.
    pub buffer_bytes: usize,
    pub buffer_messages: usize,
    rest: Duration,
}

impl Settings {
    /// For messages that wait up to `flush_interval` for their commit.
    pub fn new(flush_interval: Duration, buffer_bytes: usize) -> Self {
        Self {
            ending: Ending::Never,
            is_fifo: false,
            gives_back: false,
            visibility: flush_interval.saturating_add(COMMIT_ALLOWANCE).min(held::LONGEST_HIDING),
            receivers: None,
            buffer_bytes,
            buffer_messages: 20_000,
            rest: (flush_interval / 20).min(Duration::from_secs(5)),
        }
    }

    fn extension(&self) -> Duration {
        self.visibility.min(Duration::from_secs(900))
    }
}

pub struct Sqs {
    queue: Arc<dyn Queue>,
    name: Arc<str>,
    world: World,
    /// The pump, until it is started.
    idle: Option<(Pump, UnboundedReceiver<Command>)>,
    /// Dropping it ends the pump.
    running: JoinSet<()>,
    commands: UnboundedSender<Command>,
    output: UnboundedReceiver<Output>,
    gathered: Vec<Received>,
    gathered_bytes: usize,
    buffer_bytes: usize,
    /// What came after the gathered messages.
    following: Option<Result<Event>>,
}

impl Sqs {
    pub fn new(queue: Arc<dyn Queue>, name: &str, settings: Settings, world: World, meter: Arc<Meter>) -> Self {
        let ((commands, inbox), (outbox, output)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let idle = Some((Pump::new(queue.clone(), settings, world.clone(), meter, outbox), inbox));
        let (name, running, gathered) = (name.into(), JoinSet::new(), Vec::new());
        let buffer_bytes = settings.buffer_bytes;
        Self {
            queue,
            name,
            world,
            buffer_bytes,
            idle,
            running,
            commands,
            output,
            gathered,
            gathered_bytes: 0,
            following: None,
        }
    }

    /// Puts a Lambda trigger's messages before the queue's.
    pub fn starting_with(mut self, messages: Vec<Received>) -> Self {
        if let Some((pump, _)) = &mut self.idle {
            pump.hold(messages, Instant::now());
        }
        self
    }

    fn command(&self, command: Command) {
        // A pump that has gone is reported by `next`.
        let _ = self.commands.send(command);
    }

    fn take(&mut self, output: Output) {
        match output {
            Output::Messages(messages) => {
                self.gathered_bytes += pump::size(&messages);
                self.gathered.extend(messages);
            }
            Output::Flush => self.following = Some(Ok(Event::Flush)),
            Output::End => self.following = Some(Ok(Event::End)),
            Output::Failed(error) => self.following = Some(Err(error)),
        }
    }
}

#[async_trait]
impl Source for Sqs {
    fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    async fn seek(&mut self, _: &Positions) -> Result<()> {
        if let Some((pump, commands)) = self.idle.take() {
            self.running.spawn(pump.run(commands));
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        if self.gathered.is_empty() && self.following.is_none() {
            let output =
                self.output.recv().await.with_context(|| format!("receiving from {} has stopped", self.name))?;
            self.take(output);
        }
        let until = Instant::now() + GATHERING;
        while self.following.is_none()
            && self.gathered_bytes < BATCH_BYTES
            && let Ok(Some(output)) = tokio::time::timeout_at(until, self.output.recv()).await
        {
            self.take(output);
        }
        match self.following.take_if(|_| self.gathered.is_empty()) {
            Some(event) => event,
            None => {
                let taken = Command::Taken(self.gathered.len(), std::mem::take(&mut self.gathered_bytes));
                self.command(taken);
                Ok(Event::Batch(batch::of(std::mem::take(&mut self.gathered), self.name.clone(), self.world.now())))
            }
        }
    }

    fn committed(&mut self, ids: Vec<MessageId>, _: &Positions) {
        self.command(Command::Committed(ids));
    }

    fn stop(&mut self) {
        self.command(Command::Stop);
    }

    async fn close(&mut self) -> Result<()> {
        self.command(Command::Close);
        self.running.join_next().await.transpose()?;
        while let Ok(output) = self.output.try_recv() {
            if let Output::Failed(error) = output {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn check(&mut self, _: &Positions) -> Result<String> {
        let backlog = aws::persist(&self.world, || self.queue.backlog()).await?;
        // A made-up receipt changes nothing, and is looked at only after the permission.
        let receipts = ["alluvium-check".to_owned()];
        for outcome in [self.queue.delete(&receipts).await, self.queue.extend(&receipts, Duration::ZERO).await] {
            outcome.map_err(Failure::into_error)?;
        }
        Ok(format!(
            "{} has about {backlog} messages, and this role has the right to delete messages; receiving is not tested, since it would count as a delivery",
            self.name
        ))
    }
}
