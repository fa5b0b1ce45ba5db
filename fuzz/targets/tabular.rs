//! Files of CSV and of Parquet.

use std::sync::{Arc, LazyLock};

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, Decimal128Array, Int64Array, ListArray, RecordBatch, StringArray, TimestampNanosecondArray,
};
use parquet::arrow::ArrowWriter;

use super::harness::{Job, choose, count_rows, for_jobs, with_store};
use crate::pipeline::Intent;
use crate::source::file::{Files, Input};

const OPTIONS: [&str; 4] = [
    "",
    "|--key=id|--order-by=at",
    "|--schema=id string, n int|--drop=name",
    "|--partition-by=name|--flush-messages=2",
];

fn jobs(format: &str) -> Vec<Job> {
    OPTIONS.map(|options| Job::new(&format!("t|--format={format}{options}"))).into()
}

pub fn run_csv(input: &[u8]) {
    static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| jobs("csv"));
    run(&JOBS, input);
}

pub fn run_parquet(input: &[u8]) {
    static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| jobs("parquet"));
    run(&JOBS, input);
}

/// A file may be refused. Otherwise its table can be read, and a second run lands nothing.
fn run(jobs: &[Job], input: &[u8]) {
    let ((job, intent, bytes), file) = (choose(jobs, input), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, bytes).unwrap();
    with_store(async |store| {
        let ingest = async || {
            let input = Input {
                root: file.path().into(),
                glob: None,
                pipeline: "default".into(),
                reading: job.reading.clone(),
            };
            job.run(&store, Files::new(input, store.clone(), Arc::default()), intent).await
        };
        if ingest().await.is_ok() && intent == Intent::Land {
            count_rows(&store).await.unwrap();
            assert_eq!(ingest().await.unwrap().rows, 0);
        }
    });
}

pub fn csv_seeds() -> Vec<Vec<u8>> {
    let texts = [
        "id,name,n,at\n1,\"a,\"\"b\"\"\nc\",1.5,2024-02-01T10:00:00Z\n2,é,NA,\n3,\"open,(4),x\n",
        "\u{FEFF}sep=;\r\nTitle;;;\r\n;;;\r\nid;name;n;at\r\n1;007;1.234,5;13.02.2024\r\n2;TRUE;-;1.2.2024\r\n",
        "id\tname\t\tat\r1\t\\N\tinf\t2/13/2024\r",
        "id, name, at\n1, \"a\", 5",
    ];
    texts.into_iter().flat_map(|text| for_jobs(0..4, text)).collect()
}

pub fn parquet_seeds() -> Vec<Vec<u8>> {
    let columns: [(&str, ArrayRef); 5] = [
        ("id", Arc::new(Int64Array::from(vec![1, 2]))),
        ("name", Arc::new(StringArray::from(vec![Some("a"), None]))),
        ("n", Arc::new(Decimal128Array::from(vec![150, -1]).with_precision_and_scale(9, 2).unwrap())),
        ("at", Arc::new(TimestampNanosecondArray::from(vec![1, 1 << 60]))),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None]), None]))),
    ];
    let rows = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(&rows).unwrap();
    for_jobs(0..4, writer.into_inner().unwrap())
}
