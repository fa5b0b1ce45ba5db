//! A dated price list, in US dollars. A user's file overrides any part of it.

use serde::{Deserialize, Serialize};

use super::Requests;

pub const GIB: f64 = (1u64 << 30) as f64;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Prices {
    /// When and where these were the list prices.
    pub list: String,
    /// PUT and LIST.
    pub s3_million_writes: f64,
    /// GET and HEAD. DELETE is free.
    pub s3_million_reads: f64,
    pub s3_gb_month: f64,
    /// Each 64 KiB of a payload counts as a request.
    pub sqs_million_requests: f64,
    pub sqs_fifo_million_requests: f64,
    /// Provisioned streams, whose reads are free.
    pub kinesis_shard_hour: f64,
    /// A unit is 25 KiB of a record.
    pub kinesis_million_put_units: f64,
    pub kinesis_fan_out_gb: f64,
    /// On Arm.
    pub lambda_gb_second: f64,
    pub lambda_million_requests: f64,
    /// Fargate on Arm.
    pub worker_vcpu_hour: f64,
    pub worker_gb_hour: f64,
    /// Amazon MSK's kafka.m7g.large.
    pub kafka_broker_hour: f64,
    pub kafka_gb_month: f64,
    /// A unit of MSK Connect, which has one vCPU.
    pub kafka_connect_unit_hour: f64,
    /// An m7g.xlarge with EMR's charge.
    pub spark_machine_hour: f64,
}

impl Default for Prices {
    fn default() -> Self {
        Self {
            list: "AWS us-east-1, 2026-10".to_owned(),
            s3_million_writes: 5.0,
            s3_million_reads: 0.4,
            s3_gb_month: 0.023,
            sqs_million_requests: 0.4,
            sqs_fifo_million_requests: 0.5,
            kinesis_shard_hour: 0.015,
            kinesis_million_put_units: 0.014,
            kinesis_fan_out_gb: 0.013,
            lambda_gb_second: 0.000_013_333_4,
            lambda_million_requests: 0.2,
            worker_vcpu_hour: 0.032_38,
            worker_gb_hour: 0.003_56,
            kafka_broker_hour: 0.204,
            kafka_gb_month: 0.1,
            kafka_connect_unit_hour: 0.11,
            spark_machine_hour: 0.204,
        }
    }
}

/// What is billed besides the plain count of requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// For the part of an SQS payload past its first 64 KiB.
    pub sqs_chunks: u64,
    pub is_fifo: bool,
    pub fan_out_bytes: u64,
}

impl Prices {
    pub fn cost(&self, requests: &Requests, extras: Extras) -> f64 {
        let sqs = if extras.is_fifo { self.sqs_fifo_million_requests } else { self.sqs_million_requests };
        let price = |service, kind| match (service, kind) {
            ("s3", "put" | "list") => self.s3_million_writes,
            ("s3", "get" | "head") => self.s3_million_reads,
            ("sqs", _) => sqs,
            _ => 0.0,
        };
        let each = requests
            .iter()
            .flat_map(|(service, kinds)| kinds.iter().map(move |(kind, count)| price(*service, *kind) * *count as f64));
        (each.sum::<f64>() + extras.sqs_chunks as f64 * sqs) / 1e6
            + extras.fan_out_bytes as f64 / GIB * self.kinesis_fan_out_gb
    }
}
