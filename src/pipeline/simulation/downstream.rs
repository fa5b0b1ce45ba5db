//! Replays a mirror's change feed and its history, to see that each has every change once.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

use super::store::Cloud;
use crate::delta::log::actions::object_path;
use crate::delta::{Store, Table};
use crate::json;

/// What tells one state of a row from another.
type State = (u64, Option<i64>, bool);

fn values(text: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(text).into_iter().map(Result::unwrap).collect()
}

fn state(row: &Value) -> State {
    (row["id"].as_f64().unwrap() as u64, row["n"].as_i64(), row["_deleted"] == true)
}

async fn rows_in(store: &Store, path: &Value) -> Vec<Value> {
    let bytes = store.read(&object_path(path.as_str().unwrap())).await.unwrap();
    let batches = ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap();
    let compared = |batch: RecordBatch| {
        let indices = ["id", "n", "_deleted", "_change_type"].map(|name| batch.schema().index_of(name).ok());
        batch.project(&Vec::from_iter(indices.into_iter().flatten())).unwrap()
    };
    batches.flat_map(|batch| values(&json::lines(&compared(batch.unwrap())).unwrap())).collect()
}

async fn rows_of(store: Store) -> Vec<Value> {
    let (table, mut rows) = (Table::open(store).await.unwrap(), Vec::new());
    if table.version().is_some() {
        let mut scan = table.scan().await.unwrap();
        while let Some(batch) = scan.next().await.unwrap() {
            rows.extend(values(&json::lines(&batch).unwrap()));
        }
    }
    rows
}

/// `changes` is how many the history must have, if they have come in order.
pub async fn check(cloud: &Cloud, folder: &str, changes: Option<usize>) {
    let (store, mut counts) = (cloud.store(folder), BTreeMap::<State, i64>::new());
    let expected = BTreeSet::from_iter(rows_of(store.clone()).await.iter().map(state));
    for version in 0.. {
        let Some((entry, _)) = store.get(&format!("_delta_log/{version:020}.json")).await.unwrap() else { break };
        let actions = values(&entry);
        let has_feed = actions.iter().any(|action| action["cdc"].is_object());
        assert!(
            has_feed || actions.iter().all(|it| it["remove"]["dataChange"] != true),
            "version {version} must have a feed"
        );
        let files = actions.iter().map(|action| &action[if has_feed { "cdc" } else { "add" }]);
        for file in files.filter(|file| file.is_object() && (has_feed || file["dataChange"] == true)) {
            for row in rows_in(&store, &file["path"]).await {
                let is_gone = row["_change_type"] == "delete" || row["_change_type"] == "update_preimage";
                *counts.entry(state(&row)).or_default() += if is_gone { -1 } else { 1 };
            }
        }
        counts.retain(|_, count| *count != 0);
        assert!(counts.values().all(|count| *count == 1), "the feed must have each change of version {version} once");
    }
    assert_eq!(BTreeSet::from_iter(counts.into_keys()), expected, "the feed must rebuild the table");

    let place =
        cloud.store("").open(&format!("history/{folder}").trim_end_matches('/').parse().unwrap()).await.unwrap();
    let (mut history, mut rebuilt, mut met) = (rows_of(place).await, BTreeMap::new(), BTreeSet::new());
    history.sort_by_key(|row| row["_sequence"].as_i64());
    for row in &history {
        let (id, is_delete) = (state(row).0, row["_op"] == "delete");
        assert!(met.insert((id, is_delete, row["_changed_at"].to_string())), "the history must have {row} once");
        let before = if is_delete { rebuilt.remove(&id) } else { rebuilt.insert(id, state(row)) };
        assert_eq!(before.is_none(), row["_op"] == "insert", "the history must lack no change before {row}");
    }
    let live = BTreeSet::from_iter(expected.into_iter().filter(|(.., is_deleted)| !is_deleted));
    assert_eq!(BTreeSet::from_iter(rebuilt.into_values()), live, "the history must rebuild the table");
    assert!(
        changes.is_none_or(|changes| changes == history.len()),
        "the history has {} of {changes:?} changes",
        history.len()
    );
}
