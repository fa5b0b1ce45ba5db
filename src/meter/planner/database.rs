//! The monthly bill for mirroring a database, by Alluvium and by the usual stack.

use super::{BYTES_A_SECOND, COMPRESSION, GIB, HOURS, MIB, Prices, SECONDS, Way, Workload};

/// A commit to a keyed table has its rows, their masks and the log entry.
const PUTS_AN_UPSERT: f64 = 3.02;
const CHANGES_A_SECOND: f64 = 50_000.0;
/// What Debezium's envelope adds to a row.
const EVENT_BYTES: f64 = 500.0;
/// A MERGE has a data file, a file of masks, a log entry, and its query's offsets and commit.
const PUTS_A_MERGE: f64 = 5.0;
const SPARK_MACHINES: f64 = 2.0;

pub const DATABASE_ASSUMPTIONS: [&str; 7] = [
    "A month is 730 hours, the rate is steady and even over the tables, and no free tier applies.",
    "A table that has changed is 3 PUTs and a HEAD a commit, and the positions of many are one PUT more.",
    "Parquet is a fifth of the rows' size. Storage is the first month's changes, without the first copy.",
    "A vCPU lands 50,000 changes or 40 MiB a second. A worker is always on, on Fargate for Arm.",
    "The function is on Arm with 1 GB, and takes 1 s besides its changes' time. It reaches S3 by a gateway endpoint.",
    "The usual stack is at its smallest: 3 MSK brokers, one unit of MSK Connect, and Spark on two m7g.xlarge machines of EMR.",
    "The database itself, and traffic between zones, are left out of all.",
];

impl Workload {
    /// `rate` counts the changes to all of the tables.
    pub fn ways_to_mirror(&self, tables: f64, prices: &Prices) -> Vec<Way> {
        let (mut function, mut worker) = (Way::new("Lambda on a schedule"), Way::new("Worker"));
        let vcpus = (self.rate / CHANGES_A_SECOND).max(self.rate * self.bytes / BYTES_A_SECOND);
        let period = (self.freshness / 60.0).floor().max(1.0) * 60.0;
        let busy = 1.0 / period + vcpus * 1769.0 / 1024.0;
        function.charge(
            "Lambda",
            (busy * prices.lambda_gb_second + prices.lambda_million_requests / 1e6 / period) * SECONDS,
        );
        self.mirror(&mut function, prices, tables, period);
        function.set("schedule", format!("every {} min", period / 60.0));
        function.set("memory", "1024 MB");
        function.rule_out(self.freshness < 60.0, "a schedule fires at most once a minute");
        function.rule_out(busy > 0.6, "one invocation at a time would not keep up");

        self.worker(&mut worker, prices, vcpus);
        self.mirror(&mut worker, prices, tables, self.interval());
        vec![function, worker, self.usual_stack(tables, prices)]
    }

    /// How many tables have a change in each period.
    fn changed(&self, tables: f64, period: f64) -> f64 {
        tables * (1.0 - (-self.rate * period / tables).exp())
    }

    fn mirror(&self, way: &mut Way, prices: &Prices, tables: f64, period: f64) {
        let commits = self.changed(tables, period) / period;
        let roots = if tables > 1.0 { self.changed(1.0, period) / period } else { 0.0 };
        self.table(way, prices, commits, PUTS_AN_UPSERT + roots / commits);
    }

    fn usual_stack(&self, tables: f64, prices: &Prices) -> Way {
        let (mut way, bytes) = (Way::new("Kafka Connect + Spark"), self.rate * (self.bytes + EVENT_BYTES));
        way.charge("Kafka brokers", (bytes / (30.0 * MIB)).ceil().max(1.0) * 3.0 * prices.kafka_broker_hour * HOURS);
        way.charge("Kafka storage", bytes * 86_400.0 * 3.0 / GIB * prices.kafka_gb_month);
        way.charge("Kafka Connect", prices.kafka_connect_unit_hour * HOURS);
        way.charge("Spark", SPARK_MACHINES * prices.spark_machine_hour * HOURS);
        let merges = self.changed(tables, self.interval()) / self.interval();
        way.charge("S3 requests", merges * PUTS_A_MERGE * SECONDS * prices.s3_million_writes / 1e6);
        let stored = self.rate * self.bytes * SECONDS / COMPRESSION / GIB;
        way.charge("S3 storage", stored * (0.5 + 7.0 / 30.0) * prices.s3_gb_month);
        way.alluvium_usd = 0.0;
        way
    }
}
