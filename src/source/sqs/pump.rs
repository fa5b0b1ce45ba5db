//! The task that makes a queue's calls. It goes on receiving, extending and deleting while the
//! pipeline is busy with a commit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::held::Held;
use super::pacing::{Load, MOST_HELD, Pacing, Verdict};
use super::queue::{BATCH, Queue, Received, Reply};
use super::{Ending, Settings};
use crate::meter::{Backlog, Counts, Meter};
use crate::model::{MessageId, Timestamp};
use crate::runtime::{Backoff, World};
use crate::source::Rationed;
use crate::source::aws::Failure;

/// Twice the receivers, so that deleting takes less time than receiving did.
const PARALLEL_UPDATES: usize = 128;
const UPDATE_ATTEMPTS: usize = 6;
/// How long a stop waits for receives under way. What one cut off brings shows again later.
const LAST_REPLIES: Duration = Duration::from_millis(1500);

pub enum Command {
    /// The pipeline has taken this many messages and bytes.
    Taken(usize, usize),
    Committed(Vec<MessageId>),
    Stop,
    /// Finish the deletes, and end.
    Close,
}

pub enum Output {
    Messages(Vec<Received>),
    Flush,
    End,
    Failed(anyhow::Error),
}

#[derive(Clone, Copy, PartialEq)]
enum Update {
    Delete,
    Extend,
    GiveBack,
}

enum Answer {
    Received { asked: usize, since: Instant, reply: Result<Reply, Failure> },
    Backlog(Result<u64, Failure>),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Receiving,
    /// Waiting until this time, or for the queue's count.
    Resting(Option<Instant>),
    /// Waiting for what is held to be committed and deleted.
    Blocked,
    /// Waiting until this time for the last replies.
    Stopping(Instant),
    Ended,
}

pub struct Pump {
    queue: Arc<dyn Queue>,
    settings: Settings,
    world: World,
    meter: Arc<Meter>,
    output: UnboundedSender<Output>,
    state: State,
    pacing: Pacing,
    held: Held,
    buffered: (usize, usize),
    /// Committed, and not yet deleted.
    deleting: usize,
    receives: JoinSet<Answer>,
    waiting_updates: VecDeque<(Update, Vec<String>)>,
    /// Each gives its kind, how many messages it was for, and why some were left.
    updates: JoinSet<(Update, usize, Option<Failure>)>,
    /// What the last receive showed, and when. While none answers, the lag grows from there.
    last_answer: (Backlog, Timestamp),
    backoff: Option<Backoff>,
    warnings: Rationed,
}

impl Pump {
    pub fn new(
        queue: Arc<dyn Queue>,
        settings: Settings,
        world: World,
        meter: Arc<Meter>,
        output: UnboundedSender<Output>,
    ) -> Self {
        Self {
            last_answer: (Backlog::default(), world.now()),
            queue,
            settings,
            world,
            meter,
            output,
            state: State::Receiving,
            pacing: Pacing::new(settings),
            held: Held::default(),
            buffered: (0, 0),
            deleting: 0,
            receives: JoinSet::new(),
            waiting_updates: VecDeque::new(),
            updates: JoinSet::new(),
            backoff: None,
            warnings: Rationed::default(),
        }
    }

    pub async fn run(mut self, mut commands: UnboundedReceiver<Command>) {
        let margin = (self.settings.visibility * 2 / 3).min(Duration::from_secs(40));
        let mut leases = tokio::time::interval(margin / 8);
        leases.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_open = true;
        while is_open || self.deleting > 0 {
            self.start_calls();
            let wake = match self.state {
                State::Resting(until) => until,
                State::Stopping(until) => Some(until),
                _ => None,
            };
            tokio::select! {
                biased;
                command = commands.recv(), if is_open => match command {
                    Some(Command::Taken(count, bytes)) => self.buffered = (self.buffered.0 - count, self.buffered.1 - bytes),
                    Some(Command::Committed(ids)) => {
                        let receipts = self.held.release(&ids);
                        self.let_go(Update::Delete, receipts);
                    }
                    Some(Command::Stop) => self.stop(),
                    Some(Command::Close) | None => {
                        is_open = false;
                        if self.settings.gives_back {
                            let receipts = self.held.release_all();
                            self.let_go(Update::GiveBack, receipts);
                        }
                        self.end(Output::End);
                    }
                },
                _ = leases.tick(), if is_open => {
                    for ten in self.held.expiring(Instant::now(), margin, self.settings.extension()).chunks(BATCH) {
                        self.waiting_updates.push_front((Update::Extend, ten.to_vec()));
                    }
                }
                Some(done) = self.updates.join_next() => match done {
                    Ok((update, count, failure)) => self.updated(update, count, failure),
                    Err(error) => return self.end(Output::Failed(error.into())),
                },
                Some(answer) = self.receives.join_next() => match answer {
                    Ok(answer) => self.answered(answer),
                    Err(error) => self.end(Output::Failed(error.into())),
                },
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => match self.state {
                    State::Stopping(_) => self.end(Output::End),
                    _ => self.state = State::Receiving,
                }
            }
        }
    }

    fn let_go(&mut self, update: Update, receipts: Vec<String>) {
        self.deleting += receipts.len();
        self.waiting_updates.extend(receipts.chunks(BATCH).map(|ten| (update, ten.to_vec())));
    }

    fn send(&self, output: Output) {
        // Nobody listens once the source has been dropped.
        let _ = self.output.send(output);
    }

    fn stop(&mut self) {
        if !matches!(self.state, State::Stopping(_) | State::Ended) {
            self.state = State::Stopping(Instant::now() + LAST_REPLIES);
        }
    }

    fn end(&mut self, last: Output) {
        (self.state, self.receives) = (State::Ended, JoinSet::new());
        self.send(last);
    }

    fn load(&self) -> Load {
        Load { in_flight: self.held.len() + self.deleting, buffered: self.buffered.0, buffered_bytes: self.buffered.1 }
    }

    /// Asks for a commit, and receives nothing until its deletes have made room.
    fn block(&mut self) {
        self.state = State::Blocked;
        self.send(Output::Flush);
    }

    fn start_calls(&mut self) {
        while self.updates.len() < PARALLEL_UPDATES
            && let Some((update, receipts)) = self.waiting_updates.pop_front()
        {
            self.updates.spawn(apply(
                self.queue.clone(),
                update,
                receipts,
                self.settings.extension(),
                self.world.clone(),
            ));
        }
        let is_invocation = matches!(self.settings.ending, Ending::Invocation { .. });
        let is_at_limit = self.held.len() >= MOST_HELD;
        match self.state {
            State::Blocked if self.load().in_flight == 0 => self.state = State::Receiving,
            State::Receiving if self.pacing.allowance() == 0 || (is_at_limit && is_invocation) => self.stop(),
            State::Receiving if is_at_limit && self.pacing.calls() == 0 => self.block(),
            _ => {}
        }
        if matches!(self.state, State::Stopping(_)) && self.receives.is_empty() {
            self.end(Output::End);
        }
        while self.state == State::Receiving
            && let Some((asked, wait)) = self.pacing.start(self.load())
        {
            let (queue, visibility, since) = (self.queue.clone(), self.settings.visibility, Instant::now());
            self.receives.spawn(async move {
                Answer::Received { asked, since, reply: queue.receive(asked, wait, visibility).await }
            });
        }
    }

    /// Passes on the messages that are not held already.
    pub fn hold(&mut self, mut messages: Vec<Received>, since: Instant) {
        let (count, visibility) = (messages.len(), self.settings.visibility);
        messages.retain_mut(|message| {
            self.held.insert(MessageId::of(&message.id), message.receipt.take(), since, visibility)
        });
        let repeats = (count - messages.len()) as u64;
        self.meter.landed(Counts { messages: repeats, duplicates: repeats, ..Counts::default() });
        self.buffered = (self.buffered.0 + messages.len(), self.buffered.1 + size(&messages));
        if !messages.is_empty() {
            self.send(Output::Messages(messages));
        }
    }

    fn answered(&mut self, answer: Answer) {
        let verdict = match answer {
            Answer::Received { asked, since, reply: Ok(Reply::Messages(messages)) } => {
                let (count, bytes) = (messages.len(), size(&messages));
                let oldest = messages.iter().filter_map(|message| message.sent).min();
                let fetch_lag = oldest.map_or(Duration::ZERO, |sent| self.world.now().since(sent));
                let backlog = Backlog {
                    fetch_lag,
                    oldest: None,
                    bytes: self.buffered.1 + bytes,
                    limit: self.settings.buffer_bytes,
                };
                self.last_answer = (backlog, self.world.now());
                self.meter.watch(move |_| backlog);
                self.meter.billed(|extras| {
                    extras.sqs_chunks += (bytes.saturating_sub(1) >> 16) as u64;
                    extras.is_fifo = self.settings.is_fifo;
                });
                self.hold(messages, since);
                self.backoff = None;
                self.pacing.answered(asked, count, bytes, self.load())
            }
            Answer::Received { asked, reply, .. } => {
                self.pacing.refused(asked);
                self.refused(reply.err())
            }
            Answer::Backlog(Ok(0)) => Verdict::Drained,
            // The messages that we hold may be what keeps the others back.
            Answer::Backlog(Ok(_)) if self.held.len() > 0 => Verdict::Blocked,
            Answer::Backlog(Ok(_)) => Verdict::Rest(Duration::ZERO),
            Answer::Backlog(Err(failure)) => self.refused(Some(failure)),
        };
        if matches!(self.state, State::Stopping(_) | State::Ended) {
            return;
        }
        match verdict {
            Verdict::Continue => {}
            Verdict::Rest(time) => self.state = State::Resting(Some(Instant::now() + time)),
            Verdict::Blocked => self.block(),
            Verdict::Drained => self.stop(),
            Verdict::MaybeDrained => {
                let queue = self.queue.clone();
                self.state = State::Resting(None);
                self.receives.spawn(async move { Answer::Backlog(queue.backlog().await) });
            }
        }
    }

    /// What to do after a failed call, or with no failure, at the queue's in-flight limit.
    fn refused(&mut self, failure: Option<Failure>) -> Verdict {
        match failure {
            Some(Failure::Permanent(error)) => self.end(Output::Failed(error)),
            Some(Failure::Transient(error)) => {
                self.warnings.warn(&format!("{error}; trying again"));
                let (last, answered_at) = self.last_answer;
                self.meter.watch(move |now| Backlog { fetch_lag: last.fetch_lag + now.since(answered_at), ..last });
            }
            None if matches!(self.settings.ending, Ending::Invocation { .. }) => return Verdict::Drained,
            None if self.held.len() > 0 && self.pacing.calls() == 0 => return Verdict::Blocked,
            None => {}
        }
        let backoff =
            self.backoff.get_or_insert_with(|| Backoff::new(Duration::from_millis(100), Duration::from_secs(10)));
        Verdict::Rest(backoff.next_wait(&self.world))
    }

    fn updated(&mut self, update: Update, count: usize, failure: Option<Failure>) {
        if update != Update::Extend {
            self.deleting -= count;
        }
        match failure {
            // Without the right to delete, the same messages would be received for ever.
            Some(Failure::Permanent(error)) if update == Update::Delete => self.end(Output::Failed(error)),
            Some(failure) => self
                .warnings
                .warn(&format!("{}; such messages will come again, and will not be doubled", failure.into_error())),
            None => {}
        }
    }
}

pub fn size(messages: &[Received]) -> usize {
    let attributes =
        |message: &Received| message.attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
    messages.iter().map(|message| message.body.len() + attributes(message)).sum()
}

/// Deletes or extends ten messages, and tries again those that fail inside a 200 reply.
async fn apply(
    queue: Arc<dyn Queue>,
    update: Update,
    mut receipts: Vec<String>,
    extension: Duration,
    world: World,
) -> (Update, usize, Option<Failure>) {
    let (count, mut failure) = (receipts.len(), None);
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    for _ in 0..UPDATE_ATTEMPTS {
        let outcome = match update {
            Update::Delete => queue.delete(&receipts).await,
            Update::Extend => queue.extend(&receipts, extension).await,
            Update::GiveBack => queue.extend(&receipts, Duration::ZERO).await,
        };
        failure = match outcome {
            Ok(failed) => {
                receipts = failed.into_iter().filter_map(|index| receipts.get(index).cloned()).collect();
                (!receipts.is_empty()).then(|| Failure::Transient(anyhow!("SQS keeps failing some entries of a batch")))
            }
            Err(failure) => Some(failure),
        };
        if !matches!(failure, Some(Failure::Transient(_))) {
            break;
        }
        backoff.wait(&world).await;
    }
    (update, count, failure)
}
