//! Files: compression, encodings, cutting text into records, and continuing a file that has grown.

use std::sync::{Arc, LazyLock};

use super::avro;
use super::harness::{Job, choose, count_rows, files_under, for_jobs, gzip, with_store, zstd};
use crate::pipeline::Intent;
use crate::source::file::{Files, Input, Reading};

static JOBS: LazyLock<Vec<Job>> =
    LazyLock::new(|| ["t", "t|--format=raw", "t|--format=avro", "t|--on-bad-record=fail"].map(Job::new).into());

/// A file may be refused, but reading it twice may land nothing twice.
pub fn run(input: &[u8]) {
    let ((job, intent, bytes), file) = (choose(&JOBS, input), tempfile::NamedTempFile::new().unwrap());
    with_store(async |store| {
        let ingest = async |bytes| {
            std::fs::write(&file, bytes).unwrap();
            let reading = Reading { format: Some(job.config.table.decode.format), ..Reading::default() };
            let input = Input { root: file.path().into(), glob: None, pipeline: "default".into(), reading };
            let source = Files::new(input, store.clone(), Arc::default());
            job.run(&store, source, intent).await
        };
        if intent == Intent::Rehearse {
            return drop(ingest(bytes).await);
        }
        drop(ingest(&bytes[..bytes.len() / 2]).await);
        if ingest(bytes).await.is_ok() {
            count_rows(&store).await.unwrap();
            assert_eq!(ingest(bytes).await.unwrap().rows, 0);
        }
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (_, orders) = files_under("examples").into_iter().find(|(name, _)| name == "orders.jsonl").unwrap();
    let pretty =
        "\u{FEFF}[\n  {\n    \"a\": [\n      {\"b\": \"é\"}\n    ]\n  },\r\n  {\"a\": 1},\n  oops\n]\n{\"a\":\"x\n{}{}";
    let wide: Vec<_> = [0xFEFF].into_iter().chain(pretty.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let texts = [&orders[..400], pretty.as_bytes(), &wide];
    let packed = texts.iter().flat_map(|text| [text.to_vec(), gzip(text).repeat(2), zstd(text)]);
    let containers = avro::seeds().into_iter().flat_map(|seed| for_jobs([2], &seed[1..]));
    packed.flat_map(|bytes| for_jobs([0, 1, 3], bytes)).chain(containers).collect()
}

pub fn bombs() -> Vec<Vec<u8>> {
    let endless = |start: &[u8], filler| [zstd(start), zstd(&vec![filler; 16 << 20]).repeat(80)].concat();
    // These rehearse, so that each is read once.
    [
        for_jobs([32, 33], endless(b"{\"a\":\"", b'x')),
        for_jobs([32], endless(b"{}", b' ')),
        for_jobs([34], endless(b"Obj\x01", 1)),
    ]
    .concat()
}
