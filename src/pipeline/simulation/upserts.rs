//! Upserts: a model database makes random changes, and its mirror must end equal to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::process::{Job, Process, upkeep};
use super::store::Cloud;
use super::{downstream, queue, run_all, run_over_a_week};
use crate::format::{Cdc, Envelope, Options};
use crate::json;
use crate::model::{Column, Partition, Type};
use crate::runtime::World;
use crate::schema::SchemaChanges;
use crate::sink::DeletionVectors;

const TRANSACTIONS: usize = 50;
const KEYS: u64 = 8;
const EXCLUDED_TABLE: u64 = 9;
/// An `op` that makes a dead letter wherever it comes.
const BROKEN: &str = "broken";

/// The rows by table and id, and the events that made them.
struct Database<'a> {
    world: &'a World,
    tables: u64,
    /// Whether updates leave out the large value, and keys change.
    is_partial: bool,
    /// Whether columns are added. If not, a value of the wrong type makes a dead letter.
    is_growing: bool,
    is_selecting: bool,
    /// Whether integers come to have fractions: a column's, the partition's, and the key's.
    is_widening: bool,
    rows: BTreeMap<(u64, u64), Value>,
    events: Vec<String>,
    /// How many rows of each table have been changed.
    changes: [usize; 3],
    lsn: u64,
    millis: i64,
}

impl Database<'_> {
    fn emit(&mut self, (table, id): (u64, u64), op: &str, after: Value) {
        let source = json!({"db": "shop", "schema": "public", "table": format!("t{table}"), "lsn": self.lsn, "ts_ms": self.millis});
        if let Some(changes) = self.changes.get_mut(table as usize).filter(|_| matches!(op, "c" | "u" | "d")) {
            *changes += 1;
        }
        let id = self.spell(id);
        let message =
            |value| json!({"topic": format!("pg.public.t{table}"), "key": {"id": id}, "value": value}).to_string();
        self.events.push(message(json!({"before": null, "after": after, "source": source, "op": op})));
        self.events.extend((op == "d").then(|| message(Value::Null)));
    }

    fn spell(&self, id: u64) -> Value {
        if self.is_widening && id == KEYS - 1 { (id as f64 + 0.5).into() } else { id.into() }
    }

    fn change(&mut self) {
        let pick = |count| self.world.random() % count;
        (self.lsn, self.millis) = (self.lsn + 8, self.millis + 1);
        // The database is restored, and its log starts over.
        if self.is_partial && self.lsn.is_multiple_of(2) && pick(TRANSACTIONS as u64) == 0 {
            self.lsn = 1;
        }
        let (table, other) = (pick(self.tables), pick(KEYS));
        let key = (table, pick(KEYS));
        let mut row = json!({"id": self.spell(key.1), "shard": pick(3), "n": self.lsn, "large": self.lsn.to_string().repeat(600)});
        if self.is_widening {
            let is_late = self.events.len() > TRANSACTIONS / 3;
            row["price"] = if is_late && pick(4) == 0 { (self.lsn as f64 + 0.25).into() } else { self.lsn.into() };
            if is_late && pick(20) == 0 {
                row["shard"] = 0.5.into();
            }
        }
        if self.is_growing {
            row[format!("added{}", self.events.len() / 8)] = self.lsn.into();
        }
        let without_large = |row: &Value| {
            let mut sent = row.clone();
            sent["large"] = "__debezium_unavailable_value".into();
            sent
        };
        match (pick(24), self.rows.get(&key).cloned()) {
            (0, _) => {
                self.changes[table as usize] += self.rows.extract_if(.., |(of, _), _| *of == table).count();
                return self.emit(key, "t", Value::Null);
            }
            (20..23, _) => return self.emit(key, BROKEN, row),
            (23, _) if self.is_selecting => return self.emit((EXCLUDED_TABLE, key.1), "c", row),
            (1, _) if !self.is_partial && !self.is_growing => {
                row["n"] = "never a number".into();
                return self.emit(key, "u", row);
            }
            (2..7, Some(_)) => {
                self.rows.remove(&key);
                return self.emit(key, "d", Value::Null);
            }
            (7..11, Some(mut moved)) if self.is_partial && !self.rows.contains_key(&(table, other)) => {
                moved["id"] = self.spell(other);
                self.rows.remove(&key);
                self.emit(key, "d", Value::Null);
                self.emit((table, other), "c", without_large(&moved));
                return drop(self.rows.insert((table, other), moved));
            }
            (11..17, Some(old)) if self.is_partial => {
                row["large"] = old["large"].clone();
                self.emit(key, "u", without_large(&row));
            }
            (_, old) => self.emit(key, if old.is_some() { "u" } else { "c" }, row.clone()),
        }
        self.rows.insert(key, row);
    }
}

/// Whether a key change has its delete in the first part, and its create only in the second.
pub fn parts_a_key_change((first, second): (&[String], &[String])) -> bool {
    let positions = |events: &[String], op: &str| -> Vec<Value> {
        let marked = events.iter().filter(|event| event.contains(&format!(r#""op":"{op}""#)));
        marked.map(|event| serde_json::from_str::<Value>(event).unwrap()["value"]["source"]["lsn"].take()).collect()
    };
    let (done, later) = (positions(first, "c"), positions(second, "c"));
    positions(first, "d").iter().any(|position| later.contains(position) && !done.contains(position))
}

/// Without its large value.
fn brief(text: &str) -> String {
    Vec::from_iter(text.split('"').filter(|part| part.len() < 100)).concat()
}

fn with_doubles(mut row: Value) -> Value {
    let values = row.as_object_mut().unwrap().values_mut();
    values.filter(|value| value.is_number()).for_each(|value| *value = value.as_f64().into());
    row
}

pub async fn simulate(cloud: &Cloud) {
    let world = &cloud.world;
    let pick = |count: u64| world.random() % count;
    let (tables, is_partial) = (1 + pick(2) * 2, pick(2) == 0);
    let (is_growing, is_selecting, (rows, events)) = (pick(2) == 0, pick(3) == 0, Default::default());
    let (millis, is_widening) = (world.now().millis(), is_growing && pick(3) > 0);
    let mut database = Database {
        world,
        tables,
        is_partial,
        is_growing,
        is_selecting,
        is_widening,
        rows,
        events,
        changes: [0; 3],
        lsn: 1000,
        millis,
    };
    (0..TRANSACTIONS).for_each(|_| database.change());

    // A connector that restarts sends its last events again. Whole rows may come in any order too.
    let mut events = database.events;
    let restart = pick(events.len() as u64) as usize;
    let again = events[restart.saturating_sub(8)..restart].to_vec();
    events.splice(restart..restart, again);
    let value = |event: &String| serde_json::from_str::<Value>(event).unwrap()["value"].to_string();
    let (broken, others): (Vec<_>, Vec<_>) = events.iter().map(value).partition(|event| event.contains(BROKEN));
    events.iter().for_each(|event| tracing::info!("sent {}", brief(event)));
    let mut jobs = vec![events];
    if !is_partial {
        fastrand::Rng::with_seed(world.random()).shuffle(&mut jobs[0]);
        let half = jobs[0].split_off(TRANSACTIONS / 2);
        jobs.push(half);
    }

    let partition_by: Vec<_> =
        (pick(2) == 0).then(|| Partition { column: "shard".to_owned(), derivation: None }).into_iter().collect();
    let (fault_rate, deletion_vectors) =
        ([0, 10, 40][pick(3) as usize], (pick(3) == 0).then_some(DeletionVectors::Off));
    let (keeps_history, marks_deletes) = (pick(3) == 0, pick(4) == 0);
    let process = |name: String, job: Job| Process {
        name,
        job,
        changes: if is_growing { SchemaChanges::Follow } else { SchemaChanges::Reject },
        partition_by: partition_by.clone(),
        fault_rate,
        upkeep: upkeep(world),
        decode: Options {
            schema: vec![Column::new("n", Type::Long), Column::new("large", Type::String)],
            envelope: Some(Envelope::Keyed),
            cdc: Cdc::Debezium,
            keeps_history,
            marks_deletes,
            ..Options::default()
        },
        address: if tables > 1 { "{table}" } else { "table" },
        deletion_vectors,
        exclude: is_selecting.then_some("*.t9"),
    };
    let mut processes = Vec::new();
    for (source, events) in jobs.into_iter().enumerate() {
        let job = match pick(5) {
            0 | 1 if !is_partial => Job::Queue(queue::Messages::new(events, false, world)),
            2 => Job::Pipe(Arc::new(events)),
            _ => Job::Stream(Arc::new(events)),
        };
        let writers = if matches!(job, Job::Pipe(_)) { 1 } else { 1 + pick(2) };
        processes.extend((0..writers).map(|_| process(format!("source{source}"), job.clone())));
    }
    processes.extend((0..pick(3)).map(|_| process("redrive".to_owned(), Job::Redrive)));
    // A week's vacuum would take the feed's files.
    if keeps_history {
        run_all(cloud, processes).await
    } else {
        run_over_a_week(cloud, processes).await
    }

    let mut mirrored = Vec::new();
    for table in 0..tables {
        let folder = if tables > 1 { format!("t{table}") } else { String::new() };
        cloud.finish_rewrite(&folder).await;
        if keeps_history {
            downstream::check(cloud, &folder, is_partial.then_some(database.changes[table as usize])).await;
        }
        for batch in cloud.rows(&folder).await {
            for row in serde_json::Deserializer::from_slice(&json::lines(&batch).unwrap()).into_iter::<Value>() {
                let mut row = row.unwrap();
                tracing::info!("{folder} has {}", brief(&row.to_string()));
                assert_eq!(row["_deleted"].is_boolean(), marks_deletes);
                if row["_deleted"] == true {
                    continue;
                }
                row.as_object_mut().unwrap().retain(|name, value| !name.starts_with('_') && !value.is_null());
                mirrored.push(((table, row["id"].as_f64().unwrap() as u64), with_doubles(row)));
            }
        }
    }
    tracing::info!(is_partial, is_growing, is_widening, keeps_history, marks_deletes, fault_rate);
    cloud.letters().await.iter().for_each(|letter| tracing::info!("kept {}", brief(letter)));
    mirrored.sort_by_key(|(key, _)| *key);
    let expected = Vec::from_iter(database.rows.into_iter().map(|(key, row)| (key, with_doubles(row))));
    assert_eq!(mirrored, expected, "the mirror must equal the database");
    let letters = cloud.letters().await;
    let count = |texts: &[String], text: &String| texts.iter().filter(|other| *other == text).count();
    for event in &broken {
        assert_eq!(count(&letters, event), count(&broken, event), "{event} must be a dead letter exactly once");
    }
    // One whose key has had a later change is outdated, and not kept.
    for letter in letters.iter().filter(|letter| !letter.contains(BROKEN)) {
        assert!(letter.contains("never a number"), "only bad rows may be dead letters: {letter}");
        assert!(count(&letters, letter) <= count(&others, letter), "{letter} must be kept exactly once, or not at all");
    }
}
