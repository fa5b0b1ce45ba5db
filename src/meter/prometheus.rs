//! Meters in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Meter;
use crate::model::Timestamp;
use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A name that ends in `_total` is a counter's, and any other a gauge's.
const METRICS: [(&str, &str); 26] = [
    ("messages_total", "Messages that were taken from the source and settled."),
    ("rows_total", "Rows that were committed."),
    ("commits_total", "Commits of messages or positions."),
    ("duplicates_total", "Messages that came again and were skipped."),
    ("outdated_total", "Changes that were older than their rows."),
    ("filtered_total", "Records that --where, --include or --exclude left out."),
    ("dead_letters_total", "Records that went to the dead letters."),
    ("rescued_total", "Rows with a value in _rescued_data."),
    ("requests_total", "Requests on the wire, retries included."),
    ("cost_usd_total", "What those requests cost."),
    ("throttles_total", "Reads that the source throttled."),
    ("failures_total", "Times that the pipeline failed and was started again."),
    ("upkeep_failures_total", "Runs of optimize, vacuum or rewrite that failed."),
    ("healthy", "1 unless the pipeline has failed or cannot commit."),
    ("fetch_lag_seconds", "How far the reader is behind the source."),
    ("commit_lag_seconds", "The age of the oldest message that is not yet in the table."),
    ("buffer_bytes", "What has been fetched and waits for the pipeline."),
    ("buffer_limit_bytes", "The bound on that."),
    ("last_row_timestamp_seconds", "When a row was last committed to the table."),
    ("database_delay_seconds", "From the database making the table's last change to its commit."),
    ("notices", "What is amiss in the table until it is cured. `alluvium status` says how."),
    ("heartbeat_age_seconds", "The age of the connector's last heartbeat."),
    ("retained_wal_bytes", "The WAL that PostgreSQL keeps for the slot."),
    ("safe_wal_bytes", "How much more WAL may be written before the slot is lost, if that is limited."),
    ("oplog_left_seconds", "How long MongoDB's oplog would still reach the position if reading stopped."),
    ("tables_left_out", "The database's tables that are wanted and not mirrored."),
];

fn sample(labels: &[(&str, &str)], value: f64) -> Metric {
    let label = |(name, value): &(&str, &str)| {
        let mut label = LabelPair::default();
        label.set_name((*name).to_owned());
        label.set_value((*value).to_owned());
        label
    };
    // Its family's type says which of the two is written.
    let (mut sample, mut counter, mut gauge) =
        (Metric::from_label(labels.iter().map(label).collect()), Counter::default(), Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    sample.set_counter(counter);
    sample.set_gauge(gauge);
    sample
}

/// Each meter comes with its pipeline's name.
pub fn render(meters: &[(String, Arc<Meter>)], now: Timestamp) -> prometheus::Result<String> {
    let mut samples = BTreeMap::<&str, Vec<Metric>>::new();
    for (pipeline, meter) in meters {
        let mut add = |name, labels: &[(&str, &str)], value: f64| {
            samples
                .entry(name)
                .or_default()
                .push(sample(&[&[("pipeline", pipeline.as_str())], labels].concat(), value));
        };
        let (summary, health, backlog) = (meter.summary(0.0), meter.health(), meter.backlog(now));
        for (name, value) in [
            ("messages_total", summary.counts.messages),
            ("rows_total", summary.counts.rows),
            ("commits_total", summary.counts.commits),
            ("duplicates_total", summary.counts.duplicates),
            ("outdated_total", summary.counts.outdated),
            ("filtered_total", summary.counts.filtered),
            ("dead_letters_total", summary.counts.dead_letters),
            ("rescued_total", summary.counts.rescued),
            ("throttles_total", health.throttles),
            ("failures_total", health.failures),
            ("upkeep_failures_total", health.upkeep_failures),
            ("healthy", health.complaint(now).is_none().into()),
            ("buffer_bytes", backlog.bytes as u64),
            ("buffer_limit_bytes", backlog.limit as u64),
        ] {
            add(name, &[], value as f64);
        }
        add("cost_usd_total", &[], summary.cost_usd);
        add("fetch_lag_seconds", &[], backlog.fetch_lag.as_secs_f64());
        add("commit_lag_seconds", &[], health.commit_lag(backlog, now).as_secs_f64());
        health.heartbeat.into_iter().for_each(|time| add("heartbeat_age_seconds", &[], now.since(time).as_secs_f64()));
        for (name, value) in [
            ("retained_wal_bytes", health.retained_wal.map(|bytes| bytes as f64)),
            ("safe_wal_bytes", health.safe_wal.map(|bytes| bytes as f64)),
            ("oplog_left_seconds", health.oplog_left.map(|left| left.as_secs_f64())),
            ("tables_left_out", health.tables_left_out.map(|tables| tables as f64)),
        ] {
            value.into_iter().for_each(|value| add(name, &[], value));
        }
        for (service, kinds) in &summary.requests {
            kinds.iter().for_each(|(kind, count)| {
                add("requests_total", &[("service", service), ("kind", kind)], *count as f64)
            });
        }
        for (table, freshness) in &health.tables {
            for (kind, count) in &freshness.notices {
                add("notices", &[("table", table), ("kind", kind)], *count as f64);
            }
            freshness
                .last_row
                .into_iter()
                .for_each(|time| add("last_row_timestamp_seconds", &[("table", table)], time.millis() as f64 / 1e3));
            freshness
                .delay
                .into_iter()
                .for_each(|delay| add("database_delay_seconds", &[("table", table)], delay.as_secs_f64()));
        }
    }
    let family = |(name, help): (&str, &str)| {
        let mut family = MetricFamily::default();
        family.set_name(format!("alluvium_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(samples.remove(name)?);
        Some(family)
    };
    TextEncoder::new().encode_to_string(&METRICS.into_iter().filter_map(family).collect::<Vec<_>>())
}
