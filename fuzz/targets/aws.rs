//! The change records of DMS and DynamoDB.

use std::sync::LazyLock;

use super::changes::apply;
use super::harness::{Job, for_jobs};

static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| {
    [
        "t|--cdc=dms|--key=id",
        "{table}|--cdc=dms|--key=id|--flush-messages=1",
        "t|--cdc=dynamodb",
        "t|--cdc=dynamodb|--key=id|--flush-messages=1",
    ]
    .map(Job::new)
    .into()
});

pub fn run(input: &[u8]) {
    apply(&JOBS, input);
}

const DMS: &str = r#"{"control":{},"metadata":{"record-type":"control","operation":"truncate-table","table-name":"t","timestamp":"2025-03-01T08:00:00Z"}}
{"data":{"id":1,"v":"a"},"metadata":{"record-type":"data","operation":"load","table-name":"t","timestamp":"2025-03-01T08:00:01.000001Z"}}
{"data":{"id":2},"before-image":{"id":1},"metadata":{"record-type":"data","operation":"update","schema-name":"s","table-name":"t"}}
{"Op":"D","id":2}
{"id":3,"v":1.5}"#;

const DYNAMODB: &str = r#"{"eventName":"INSERT","tableName":"t","dynamodb":{"ApproximateCreationDateTime":1740816000000,"Keys":{"id":{"N":"1"}},"NewImage":{"id":{"N":"1"},"m":{"M":{"l":{"L":[{"NULL":true},{"NS":["1e3"]},{"B":"AQ=="}]}}}}}}
{"eventName":"REMOVE","eventSourceARN":"a/t/b","dynamodb":{"ApproximateCreationDateTime":1.7e9,"Keys":{"id":{"N":"1"}}}}
{"Item":{"id":{"N":"2"},"s":{"SS":["a"]},"b":{"BOOL":true}}}
{"Metadata":{"WriteTimestampMicros":{"N":"1740816000007000"}},"Keys":{"id":{"N":"2"}}}"#;

pub fn seeds() -> Vec<Vec<u8>> {
    [for_jobs(0..2, DMS), for_jobs(2..4, DYNAMODB)].concat()
}
