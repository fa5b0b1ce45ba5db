//! The monthly bill for a workload, by each way of carrying it. Plain arithmetic on a price list.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Prices;
use super::prices::GIB;

const HOURS: f64 = 730.0;
const SECONDS: f64 = HOURS * 3600.0;
const MIB: f64 = 1_048_576.0;
const COMPRESSION: f64 = 5.0;
/// With a checkpoint and its hint every hundred commits.
const PUTS_A_COMMIT: f64 = 2.02;
const INLINE_IDS: f64 = 1000.0;
const IN_FLIGHT: f64 = 120_000.0;
const SQS_CHUNK: f64 = 65_536.0;
/// What a message holds besides its body: in a trigger's event, and in memory.
const EVENT_OVERHEAD: f64 = 600.0;
const HELD_OVERHEAD: f64 = 700.0;
/// For each vCPU.
const SQS_MESSAGES_A_SECOND: f64 = 7000.0;
const BYTES_A_SECOND: f64 = 40.0 * MIB;

pub const ASSUMPTIONS: [&str; 10] = [
    "A month is 730 hours, the rate is steady, and no free tier applies.",
    "Messages are appended to one partition. A commit is 2 PUTs and a HEAD, and one more PUT above 1,000 SQS messages.",
    "Parquet is a fifth of the messages' size. Storage is the first month's rows, and the files that compaction replaced for 7 days.",
    "Producers send one message a request.",
    "A vCPU lands 7,000 SQS messages or 40 MiB a second.",
    "A worker is always on, on Fargate for Arm, in steps of 0.25 vCPU with 0.5 GB.",
    "The function is on Arm with 1 GB, and takes 0.3 s besides its messages' time.",
    "Lambda's trigger polls with 2 connections, gives 2 batches a window, and fills a receive with what a tenth of a second brings.",
    "Kinesis is provisioned with a quarter to spare, and is polled.",
    "Kafka is Amazon MSK with at least 3 brokers at 10 MiB a second each, and keeps 3 copies for a day. Traffic between zones is left out.",
];

mod database;

pub use self::database::DATABASE_ASSUMPTIONS;
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Messages a second.
    pub rate: f64,
    pub bytes: f64,
    /// Seconds.
    pub freshness: f64,
}

#[derive(Serialize)]
pub struct Way {
    pub name: &'static str,
    pub usd: f64,
    /// What of that is not the producers': their sends, and the stream that holds their messages.
    pub alluvium_usd: f64,
    /// Dollars a month.
    pub lines: Vec<Line>,
    /// Alluvium's own, a month, by service and kind.
    pub requests: BTreeMap<&'static str, f64>,
    pub settings: BTreeMap<&'static str, String>,
    pub warnings: Vec<String>,
    /// False if a service's limit rules it out.
    pub is_possible: bool,
}

#[derive(Serialize)]
pub struct Line {
    pub item: &'static str,
    pub usd: f64,
}

impl Way {
    fn new(name: &'static str) -> Self {
        Self {
            name,
            usd: 0.0,
            alluvium_usd: 0.0,
            lines: Vec::new(),
            requests: BTreeMap::new(),
            settings: BTreeMap::new(),
            warnings: Vec::new(),
            is_possible: true,
        }
    }

    fn charge(&mut self, item: &'static str, usd: f64) {
        self.usd += usd;
        let is_producers = ["SQS sends", "Kinesis", "Kafka"].iter().any(|start| item.starts_with(start));
        self.alluvium_usd += if is_producers { 0.0 } else { usd };
        self.lines.push(Line { item, usd });
    }

    fn set(&mut self, setting: &'static str, value: impl ToString) {
        self.settings.insert(setting, value.to_string());
    }

    fn warn(&mut self, holds: bool, words: &str) {
        self.warnings.extend(holds.then(|| words.to_owned()));
    }

    fn rule_out(&mut self, holds: bool, words: &str) {
        self.is_possible &= !holds;
        self.warn(holds, words);
    }
}

impl Workload {
    pub fn ways(&self, prices: &Prices) -> [Way; 4] {
        [self.lambda(prices), self.sqs_worker(prices), self.kinesis(prices), self.kafka(prices)]
    }

    /// What producers save each month by sending ten messages a request, or as many as fit in 1 MiB.
    pub fn batching_saves(&self, prices: &Prices) -> f64 {
        self.sqs(prices, self.rate, 1.0) - self.sqs(prices, self.rate / self.most_a_call(), self.most_a_call())
    }

    fn most_a_call(&self) -> f64 {
        (MIB / self.bytes).floor().clamp(1.0, 10.0)
    }

    /// For so many calls a second, each with so many messages' bodies.
    fn sqs(&self, prices: &Prices, calls: f64, messages: f64) -> f64 {
        calls * (messages * self.bytes / SQS_CHUNK).ceil().max(1.0) * SECONDS * prices.sqs_million_requests / 1e6
    }

    /// A little under the freshness, to leave time for the commit.
    fn interval(&self) -> f64 {
        (self.freshness * 0.9).max(self.freshness - 5.0)
    }

    /// Commits a second, if each waits `interval` from its first message or holds `most`.
    fn commits(&self, interval: f64, most: f64) -> f64 {
        (1.0 / (interval + 1.0 / self.rate)).max(self.rate / most)
    }

    fn table(&self, way: &mut Way, prices: &Prices, commits: f64, puts_each: f64) {
        let (puts, reads) = (commits * puts_each * SECONDS, commits * SECONDS);
        way.requests.extend([("s3.put", puts), ("s3.head", reads)]);
        way.charge("S3 requests", (puts * prices.s3_million_writes + reads * prices.s3_million_reads) / 1e6);
        // Compaction reads each file once, and every hour and day has a few commits and a listing.
        let upkeep =
            (reads * 2.0 * prices.s3_million_reads + (4.0 * HOURS).min(reads * 4.0) * prices.s3_million_writes) / 1e6;
        way.charge("S3 requests for upkeep", upkeep);
        let stored = self.rate * self.bytes * SECONDS / COMPRESSION / GIB;
        way.charge("S3 storage", stored * (0.5 + 7.0 / 30.0) * prices.s3_gb_month);
    }

    fn worker(&self, way: &mut Way, prices: &Prices, vcpus: f64) -> f64 {
        let quarters = (vcpus.max(self.rate * self.bytes / BYTES_A_SECOND) * 4.0).ceil().max(1.0);
        way.charge("worker", quarters * (0.25 * prices.worker_vcpu_hour + 0.5 * prices.worker_gb_hour) * HOURS);
        way.set("vCPUs", quarters / 4.0);
        way.set("--memory", format!("{}MiB", (quarters * 512.0).min(4096.0)));
        way.set("--flush-interval", format!("{}s", (self.interval() * 1000.0).round() / 1000.0));
        (quarters * 512.0).min(4096.0) * MIB
    }

    fn queue(&self, way: &mut Way, prices: &Prices, receives: f64, deletes: f64) {
        way.requests.extend([("sqs.receive", receives * SECONDS), ("sqs.delete", deletes * SECONDS)]);
        way.charge("SQS sends", self.sqs(prices, self.rate, 1.0));
        way.charge("SQS receives", self.sqs(prices, receives, self.rate / receives));
        way.charge("SQS deletes", self.sqs(prices, deletes, 0.0));
        way.rule_out(self.bytes > MIB, "an SQS message is at most 1 MiB");
        way.warn(
            self.rate * self.interval() > IN_FLIGHT,
            "a queue has about 120,000 messages in flight at most, so commits come sooner than the freshness needs",
        );
    }

    /// Tens, and a last call for each commit that is half full.
    fn deletes(&self, commits: f64) -> f64 {
        (self.rate / 10.0 + commits * 0.45).max(commits)
    }

    fn sqs_worker(&self, prices: &Prices) -> Way {
        let mut way = Way::new("SQS + worker");
        let memory = self.worker(&mut way, prices, self.rate / SQS_MESSAGES_A_SECOND);
        let commits = self.commits(self.interval(), (memory / 7.0 / (self.bytes + HELD_OVERHEAD)).min(100_000.0));
        // After a short reply the worker rests, and then empties what has gathered.
        let rest = (self.interval() / 20.0).min(5.0);
        let gathered = self.rate * rest;
        let receives = match gathered < 8.0 {
            true => self.rate / gathered.max(1.0) + (1.0 / 20.0 - self.rate).max(0.0),
            false => self.rate / 10.0 + (gathered / 10.0 + 1.0).log2().max(1.0) * 2.0 / rest,
        };
        self.queue(&mut way, prices, receives.min(self.rate + 0.05), self.deletes(commits));
        self.table(&mut way, prices, commits, PUTS_A_COMMIT + f64::from(self.rate / commits > INLINE_IDS));
        way
    }

    fn lambda(&self, prices: &Prices) -> Way {
        let mut way = Way::new("SQS + Lambda");
        let timeout = (self.freshness / 3.0).clamp(20.0, 900.0).floor();
        let window = (self.freshness - timeout).clamp(1.0, 300.0).floor();
        let batch = (6e6 / (self.bytes + EVENT_OVERHEAD)).floor().clamp(1.0, 10_000.0);
        let commits = self.commits(window / 2.0, batch);
        // A function gets one vCPU for each 1,769 MB.
        let busy = commits * 0.3
            + (self.rate / SQS_MESSAGES_A_SECOND).max(self.rate * self.bytes / BYTES_A_SECOND) * 1769.0 / 1024.0;
        way.charge(
            "Lambda",
            (busy * prices.lambda_gb_second + commits * prices.lambda_million_requests / 1e6) * SECONDS,
        );
        let receives = self.rate / (self.rate / 10.0).clamp(1.0, 10.0) + 2.0 / 20.0;
        self.queue(&mut way, prices, receives, self.deletes(commits));
        self.table(&mut way, prices, commits, PUTS_A_COMMIT + f64::from(self.rate / commits > INLINE_IDS));
        let more = 1024.0 * MIB / 7.0 / (self.bytes + HELD_OVERHEAD);
        way.set("batch size", 10_000);
        way.set("batch window", format!("{window}s"));
        way.set("BUFFER_MORE_MESSAGES", (more.min(100_000.0) / 10.0).ceil());
        way.set("time-out", format!("{timeout}s"));
        way.set("visibility", format!("{}s", 6.0 * timeout + window));
        way.set("memory", "1024 MB");
        way.set("maximum concurrency", (busy * 1.5).ceil().max(2.0));
        way.warn(
            self.freshness - timeout > 300.0,
            "a batch window is at most 300 s, so commits come sooner than the freshness needs",
        );
        way.warn(self.rate * window / 2.0 > batch, "a trigger gives at most 6 MB or 10,000 messages; set BUFFER_MORE_QUEUE_URL for larger commits on a backlog");
        way.warn(
            self.freshness < 21.0,
            "Lambda's trigger can wait 20 s for a message when traffic is light, so this freshness is not sure",
        );
        way.rule_out(busy * 1.5 > 1000.0, "a trigger's maximum concurrency is at most 1,000");
        way
    }

    fn stream(&self, way: &mut Way, prices: &Prices) {
        let memory = self.worker(way, prices, 0.0);
        self.table(way, prices, self.commits(self.interval(), memory / 14.0 / (self.bytes + 200.0)), PUTS_A_COMMIT);
    }

    fn kinesis(&self, prices: &Prices) -> Way {
        let mut way = Way::new("Kinesis + worker");
        let shards = ((self.rate / 1000.0).max(self.rate * self.bytes / MIB) * 1.25).ceil().max(1.0);
        way.charge("Kinesis shards", shards * prices.kinesis_shard_hour * HOURS);
        way.charge(
            "Kinesis PUT units",
            self.rate * (self.bytes / 25_600.0).ceil() * SECONDS * prices.kinesis_million_put_units / 1e6,
        );
        self.stream(&mut way, prices);
        way.set("shards", shards);
        way.warn(self.bytes > MIB, "a Kinesis record is at most 1 MiB, unless the stream allows 10 MiB");
        way.warn(
            self.rate / 1000.0 > (self.rate * self.bytes / MIB).max(1.0) * 2.0,
            "a shard takes 1,000 records a second; aggregating them with the KPL needs fewer shards",
        );
        way.rule_out(self.bytes > 10.0 * MIB, "no Kinesis record is larger than 10 MiB");
        way
    }

    fn kafka(&self, prices: &Prices) -> Way {
        let mut way = Way::new("Kafka + worker");
        let brokers = (self.rate * self.bytes / (30.0 * MIB)).ceil().max(1.0) * 3.0;
        way.charge("Kafka brokers", brokers * prices.kafka_broker_hour * HOURS);
        way.charge("Kafka storage", self.rate * self.bytes * 86_400.0 * 3.0 / GIB * prices.kafka_gb_month);
        self.stream(&mut way, prices);
        way.set("brokers", brokers);
        way.warn(self.bytes > MIB, "a broker takes messages of about 1 MiB, unless message.max.bytes is raised");
        way.warn(self.bytes > 16.0 * MIB, "Alluvium takes records of at most 16 MiB");
        way
    }
}
