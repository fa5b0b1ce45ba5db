//! Stored tables: log entries, schemas, notes, ids, markers and deletion vectors.
//!
//! An input takes the place of one file in a table of the first release. The table is then read,
//! written to and kept up. Any of that may fail, but only with an error.

use std::sync::LazyLock;

use super::harness::{Job, count_rows, files_under, for_jobs, stream, with_store};
use crate::delta::{Effort, Packing, Retention, Table};
use crate::model::Timestamp;
use crate::pipeline::Intent;

struct Stored {
    files: Vec<(String, Vec<u8>)>,
    job: Job,
}

static TABLES: LazyLock<Vec<Stored>> = LazyLock::new(|| {
    let jobs = [
        ("append", "t"),
        ("sqs", "t"),
        ("letters", "t"),
        ("keyed", "t|--cdc=debezium|--key=id|--delete-retention=100years"),
    ];
    jobs.map(|(name, words)| Stored {
        files: files_under(&format!("tests/data/format-1/{name}")),
        job: Job::new(words),
    })
    .into()
});

/// Parquet is read by a library, and so is left alone.
fn replaceable() -> impl Iterator<Item = (&'static Stored, &'static (String, Vec<u8>))> {
    let files = TABLES.iter().flat_map(|table| table.files.iter().map(move |file| (table, file)));
    files.filter(|(_, (path, _))| !path.ends_with(".parquet"))
}

pub fn run(input: &[u8]) {
    let Some((choice, bytes)) = input.split_first() else { return };
    let Some((Stored { files, job }, (replaced, _))) = replaceable().nth(usize::from(*choice)) else { return };
    with_store(async |store| {
        for (path, own) in files {
            store.put(path, if path == replaced { bytes } else { own }.to_vec().into()).await.unwrap();
        }
        let Ok(mut table) = Table::open_to_write(store.clone()).await else { return };
        drop(count_rows(&store).await);
        drop(table.statistics(&["default"], Timestamp(0)).await);
        let messages = [r#"{"id":1,"new":1}"#, r#"{"op":"d","before":{"id":2}}"#, "junk"];
        drop(job.run(&store, stream(messages), Intent::Land).await);
        drop(table.optimize(Packing { file_bytes: 1 << 20, effort: Effort::Purge, memory: 16 << 20 }).await);
        drop(table.expired(Retention::default()).await);
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    (0..=u8::MAX).zip(replaceable()).flat_map(|(choice, (_, (_, bytes)))| for_jobs([choice], bytes)).collect()
}
