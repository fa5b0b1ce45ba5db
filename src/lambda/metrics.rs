//! An invocation's summary in CloudWatch's embedded metric format, which turns a log line into metrics.

use serde_json::{Value, json};

use crate::meter::{Health, Summary};
use crate::model::Timestamp;

pub fn line(summary: &Summary, health: &Health, function: &str, now: Timestamp) -> Value {
    let counts = summary.counts;
    let requests = |service| summary.requests.get(service).map_or(0, |kinds| kinds.values().sum::<u64>());
    // Each is billed by the month as a custom metric, so the details stay plain fields of the line.
    let mut metrics = vec![
        ("Messages", "Count", json!(counts.messages)),
        ("Rows", "Count", json!(counts.rows)),
        ("DeadLetters", "Count", json!(counts.dead_letters)),
        ("Requests", "Count", json!(requests("s3") + requests("sqs"))),
        ("CostUsd", "None", json!(summary.cost_usd)),
    ];
    metrics.extend(health.retained_wal.map(|bytes| ("RetainedWalBytes", "Bytes", json!(bytes))));
    metrics.extend(health.oplog_left.map(|left| ("OplogLeftSeconds", "Seconds", json!(left.as_secs()))));
    let definitions: Vec<_> = metrics.iter().map(|(name, unit, _)| json!({"Name": name, "Unit": unit})).collect();
    let directive = json!({"Namespace": "Alluvium", "Dimensions": [["FunctionName"]], "Metrics": definitions});
    let mut line = json!({"_aws": {"Timestamp": now.millis(), "CloudWatchMetrics": [directive]}, "FunctionName": function, "summary": summary});
    metrics.into_iter().for_each(|(name, _, value)| line[name] = value);
    line
}
