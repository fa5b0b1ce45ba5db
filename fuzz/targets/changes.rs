//! Change events: Debezium's envelopes and types, MongoDB's updates, keys, and folding them onto a table.

use std::sync::LazyLock;

use super::harness::{Job, choose, count_rows, files_under, for_jobs, split, stream, with_store, zstd};

static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| {
    [
        "{table}|--cdc=debezium|--envelope=keyed",
        "t|--cdc=debezium|--envelope=keyed|--flush-messages=1",
        "t|--cdc=debezium|--envelope=keyed|--key=id|--drop=name,a.b|--schema=price decimal(10,2), at timestamp|--deletion-vectors=off",
        "t|--cdc=debezium|--envelope=keyed|--where=name != 'x'|--transform=n: to_string(name)|--metadata",
        "t|--key=id|--envelope=keyed|--flush-messages=2",
    ]
    .map(Job::new)
    .into()
});

/// What no event can cure, and so rightly stops a job.
const REFUSALS: [&str; 3] = ["--key", "--transform sets", "MongoDB documents needs"];

pub fn run(input: &[u8]) {
    apply(&JOBS, input);
}

pub fn apply(jobs: &[Job], input: &[u8]) {
    let (job, intent, rest) = choose(jobs, input);
    let messages = if rest.starts_with(b"{") { split(rest, b"\n") } else { vec![rest] };
    with_store(async |store| match job.run(&store, stream(messages), intent).await {
        Ok(_) => _ = count_rows(&store).await.unwrap(),
        Err(error) => assert!(REFUSALS.iter().any(|words| format!("{error:#}").contains(words)), "{error:#}"),
    });
}

const MORE: &str = r#"{"topic":"m.d.t","key":{"id":1},"value":{"id":1,"price":"Jw8=","at":1,"__op":"c","__source_file":"b.1","__source_pos":4,"__deleted":"false"}}
{"topic":"m.d.t","key":{"id":1},"value":null}
{"topic":"m.d.c","key":{"id":"1"},"value":{"op":"c","source":{"db":"d","collection":"c"},"after":"{\"_id\":1,\"a\":{\"b\":[1,{\"$date\":5}]}}"}}
{"topic":"m.d.c","key":{"id":"1"},"value":{"op":"u","source":{"db":"d","collection":"c"},"patch":"{\"$set\":{\"a.b.3\":{\"$numberLong\":\"7\"}},\"$unset\":{\"c\":true}}"}}"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let captures = files_under("tests/data/debezium").into_iter().filter(|(name, _)| name.ends_with("events.jsonl"));
    let mut seeds = for_jobs(0..5, MORE);
    for (_, events) in captures {
        for (job, events) in (0..5).cycle().zip(split(&events, b"\n").chunks(3)) {
            seeds.extend(for_jobs([job], events.join(&b'\n')));
        }
    }
    seeds
}

pub fn bombs() -> Vec<Vec<u8>> {
    let event = |row: String| {
        zstd(format!(r#"{{"key":{{"id":1}},"value":{{"op":"c","after":{{"id":1,"a":{row}}}}}}}"#).as_bytes())
    };
    let patch = MORE.lines().skip(2).collect::<Vec<_>>().join("\n").replace("a.b.3", "a.b.4000000000");
    [
        for_jobs([1], event(format!("[{}1]", r#"{"scale":131072,"value":"AQ=="},"#.repeat(100_000)))),
        for_jobs([0, 4], zstd("x\n".repeat(8 << 20).as_bytes())),
        for_jobs([1], patch),
    ]
    .concat()
}
