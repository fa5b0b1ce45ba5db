//! What one flush's events fold to, in a table that is empty.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{ChangeDecoder, Destination, Outcome, Parser};
use crate::format::{Cdc, Options};
use crate::json;
use crate::merge::Known;
use crate::model::{Batch, KeyState, Keying, Message, Origin, Positions, Provenance};
use crate::runtime::World;
use crate::schema::SchemaChanges;

struct InOrder;

impl Origin for InOrder {
    fn provenance(&self, _: &Message) -> Provenance<'_> {
        Provenance::default()
    }

    fn place(&self, message: &Message, _: usize) -> String {
        message.tag.to_string()
    }
}

/// From `OP KEY VALUE POSITION [SECOND]`, in which the value `?` is one that the database left out.
fn event(words: &str) -> String {
    let words: Vec<_> = words.split_whitespace().collect();
    let number = |index: usize| words.get(index).map(|word| word.parse::<i64>().unwrap());
    let row = json!({"id": number(1), "v": words[2].replace('?', "__debezium_unavailable_value")});
    let (before, after) = match words[0] {
        "d" => (row, Value::Null),
        "t" => (Value::Null, Value::Null),
        _ => (Value::Null, row),
    };
    let time = number(4).map(|seconds| seconds * 1000);
    let source = json!({"connector": "postgresql", "db": "shop", "table": "t", "lsn": number(3), "ts_ms": time});
    json!({"op": words[0], "before": before, "after": after, "source": source}).to_string()
}

/// The rows as `KEY=VALUE`, then each dead letter as `!` and its event's number, then a `-` for each outdated change.
async fn folded(events: &str) -> String {
    let (mut data, mut messages) = (String::new(), Vec::new());
    for (tag, words) in (1..).zip(events.split(',')) {
        let start = data.len() as u32;
        data += &event(words);
        messages.push(Message { start, end: data.len() as u32, tag });
    }
    let options = Options { cdc: Cdc::Debezium, key: vec!["id".to_owned()], ..Options::default() };
    let batch = Batch { data: data.into(), messages, origin: Arc::new(InOrder), positions: Positions::new() };
    let options = Arc::new(options);
    let events = Parser::new(options.clone()).parse(batch, 0).ok().unwrap().events;
    let table = Destination {
        options,
        changes: SchemaChanges::Add,
        columns: Vec::new(),
        partitions: Vec::new(),
        keying: Keying::default(),
        is_ours: true,
        shares_options: false,
        latest_arrival: None,
    };
    let mut decoder = ChangeDecoder::new(
        events.into_iter().collect(),
        table,
        &crate::runtime::Allowance::unlimited(),
        &World::simulated(0, None),
    )
    .await
    .unwrap();
    let known =
        Arc::new(Known { key_states: vec![KeyState::default(); decoder.batch().keys.len()], ..Known::default() });
    let Outcome::Folded(folded) = decoder.fold(&known).await.unwrap() else { panic!("it asks for a document") };
    let rows = folded.rows.iter().flat_map(|rows| json::split(&json::lines(rows).unwrap().into()));
    let rows = rows.map(|row| serde_json::from_slice::<Value>(&row).unwrap());
    let mut words: Vec<_> = rows.map(|row| format!("{}={}", row["id"], row["v"].as_str().unwrap())).collect();
    words.sort();
    words.extend(folded.letters.iter().map(|letter| format!("!{}", letter.position)));
    words.extend(vec!["-".to_owned(); folded.outdated]);
    words.join(" ")
}

#[tokio::test]
async fn each_key_ends_as_its_newest_change() {
    for (why, events, expected) in [
        ("an update", "c 1 a 10, u 1 b 20, c 2 x 30", "1=b 2=x"),
        ("a late update", "u 1 b 20, c 1 a 10", "1=b -"),
        ("a delete", "c 1 a 10, d 1 a 20, c 2 x 30", "2=x"),
        ("a replay after a delete", "c 1 a 10, d 1 a 20, c 1 a 10", "-"),
        ("a key that is used again", "c 1 a 10, d 1 a 20, c 1 b 30", "1=b"),
        ("a transaction that was open during the snapshot", "r 1 a 20, u 1 b 10", "1=b"),
        ("a snapshot that comes again", "u 1 b 20, r 1 a 20", "1=b -"),
        ("a truncate", "c 1 a 10, t 0 - 20, c 2 x 30", "2=x"),
        ("a replay after a truncate", "t 0 - 20, c 2 x 30, c 1 a 10", "2=x -"),
        ("an unchanged value", "c 1 a 10, u 1 ? 20, u 1 ? 30", "1=a"),
        ("an unchanged value with no row", "c 2 x 5, u 1 ? 20", "2=x !2"),
        ("the same, made moot", "u 1 ? 20, u 1 b 30", "1=b"),
        ("a change of key", "c 1 a 10, d 1 a 20, c 2 ? 20", "2=a"),
        ("its create ahead of its delete", "c 1 a 10, c 2 ? 20, u 2 ? 30, d 1 a 20", "2=a"),
        ("a deferrable key", "c 1 a 1, c 2 b 2, d 1 a 10, c 2 a 10, d 2 b 20, c 3 b 20", "2=a 3=b"),
        ("a log that starts over", "c 1 a 100 1, u 1 b 5 60, c 1 a 100 1", "1=b -"),
        ("a replay at its own time", "c 1 a 10 1, u 1 b 20 2, c 1 a 10 1", "1=b -"),
    ] {
        assert_eq!(folded(events).await, expected, "{why}");
    }
}
