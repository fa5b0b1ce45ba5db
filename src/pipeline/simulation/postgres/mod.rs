//! A PostgreSQL mirror: a model database is written to and migrated while workers copy it and follow its log.

mod model;
mod server;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;

pub use self::model::Model;
use super::process::{Job, Process, upkeep};
use super::run_all;
use super::store::{Cloud, Connection};
use crate::delta::Store;
use crate::format::{Cdc, Options};
use crate::json;
use crate::pipeline::Config;
use crate::schema::SchemaChanges;
use crate::sink::DeletionVectors;
use crate::source::database::{Mirror, Settings};
use crate::source::postgres::{Names, Postgres};

const TRANSACTIONS: usize = 40;

pub fn source(model: &Arc<Mutex<Model>>, connection: &Connection, config: &Config, root: Store) -> Mirror {
    let settings = Settings {
        drains: true,
        range_bytes: 1,
        has_many_tables: root.name() != "table",
        flush_interval: config.flush.interval,
        ..Settings::new(&config.table.name, root, Arc::default())
    };
    let (server, names) =
        (server::Host::new(model, connection), Names { usual: "ours".to_owned(), ..Names::default() });
    Mirror::new(Arc::new(Postgres::new(Arc::new(server), "model".to_owned(), "shop".to_owned(), names, settings)))
}

pub async fn simulate(cloud: &Cloud) {
    let (world, pick) = (cloud.world.clone(), |count| cloud.world.random() % count);
    let (has_many, migrates) = (pick(3) > 0, pick(2) == 0);
    let model = Arc::new(Mutex::new(Model::new(world.clone(), has_many)));
    let worker = Process {
        changes: SchemaChanges::Follow,
        fault_rate: [0, 5, 20][pick(3) as usize],
        upkeep: upkeep(&world),
        decode: Options { cdc: Cdc::Debezium, ..Options::default() },
        address: if has_many { "table/{table}" } else { "table" },
        deletion_vectors: (pick(4) == 0).then_some(DeletionVectors::Off),
        ..Process::plain(Job::Postgres(model.clone()))
    };
    let written = model.clone();
    let writer = tokio::task::spawn_local(async move {
        for _ in 0..TRANSACTIONS {
            tokio::time::sleep(Duration::from_millis(world.random() % 1500)).await;
            written.lock().unwrap().transact(migrates);
        }
    });
    let workers = vec![worker; 1 + pick(2) as usize];
    let rounds = async {
        while !writer.is_finished() {
            futures::future::join_all(workers.iter().map(|worker| worker.clone().run(cloud.clone()))).await;
        }
    };
    rounds.await;
    run_all(cloud, workers).await;

    let tables = model.lock().unwrap().tables.clone();
    for table in tables.values() {
        let batches = cloud.rows(if has_many { &table.table.name } else { "" }).await;
        let lines = batches.iter().flat_map(|rows| json::split(&json::lines(rows).unwrap().into()));
        let own = |line: bytes::Bytes| {
            let mut row: serde_json::Map<String, Value> = serde_json::from_slice(&line).unwrap();
            row.retain(|name, _| !name.starts_with('_'));
            row.sort_keys();
            Value::from(row).to_string()
        };
        let (mut found, mut expected) = (Vec::from_iter(lines.map(own)), table.spelled());
        found.sort();
        expected.sort();
        assert!(found == expected, "{} must have each row exactly once: {found:?} and {expected:?}", table.table.name);
    }
    assert_eq!(cloud.letters().await, [""; 0]);
}
