//! Appends: each message must end in a table or in the dead letters, once.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use object_store::ObjectStoreExt;
use serde_json::json;

use super::process::{Job, Process, upkeep};
use super::store::Cloud;
use super::{queue, run_over_a_week};
use crate::format::{Envelope, Options};
use crate::model::{Column, Partition, Type};
use crate::runtime::World;
use crate::schema::SchemaChanges;

pub const MESSAGES_A_SOURCE: u64 = 50;

/// Messages that start `{"id":N,`: mostly good, some broken, some that change the schema.
pub fn messages(source: u64, world: &World) -> Vec<String> {
    let message = |index| {
        let rest = match world.random() % 16 {
            0 => r#""n":oops}"#.to_owned(),
            1 => r#""n":"text"}"#.to_owned(),
            2 => r#""n":0.5}"#.to_owned(),
            3 => format!(r#""extra{}":[{{"deep":true}}]}}"#, world.random() % 4),
            _ => format!(r#""n":{index}}}"#),
        };
        format!(r#"{{"id":{},"shard":{},{rest}"#, source * MESSAGES_A_SOURCE + index, world.random() % 3)
    };
    (0..MESSAGES_A_SOURCE).map(message).collect()
}

/// A table as another engine might make it, with checkpoints so frequent that writers race for them.
async fn create_foreign_table(cloud: &Cloud, partition_by: &[Partition]) {
    let field = |name| json!({"name": name, "type": "long", "nullable": true, "metadata": {}});
    let metadata = json!({"metaData": {
        "id": "foreign",
        "format": {"provider": "parquet"},
        "schemaString": json!({"type": "struct", "fields": [field("id"), field("shard")]}).to_string(),
        "partitionColumns": partition_by.iter().map(|partition| &partition.column).collect::<Vec<_>>(),
        "configuration": {"delta.checkpointInterval": "5"},
    }});
    let entry = format!("{}\n{metadata}\n", json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}));
    cloud.objects.put(&"table/_delta_log/00000000000000000000.json".into(), entry.into()).await.unwrap();
}

/// The ids in the tables and in their dead letters, sorted.
pub async fn landed(cloud: &Cloud, folders: &[&str]) -> Vec<u64> {
    let mut ids = Vec::new();
    for folder in folders {
        for batch in cloud.rows(folder).await {
            ids.extend(batch["id"].as_primitive::<Int64Type>().iter().map(|id| id.unwrap() as u64));
        }
    }
    // An object's letter names its key, which is an id.
    let id = |text: &String| {
        text.rsplit(r#""key":"#)
            .next()
            .unwrap()
            .split(|it: char| !it.is_ascii_digit())
            .find_map(|it| it.parse::<u64>().ok())
            .unwrap()
    };
    ids.extend(cloud.letters().await.iter().map(id));
    ids.sort_unstable();
    ids
}

pub async fn simulate(cloud: &Cloud) {
    let world = &cloud.world;
    let pick = |count: u64| world.random() % count;
    let partition_by: Vec<_> =
        (pick(3) == 0).then(|| Partition { column: "shard".to_owned(), derivation: None }).into_iter().collect();
    let (is_routed, is_selecting) = (pick(4) == 0, pick(3) == 0);
    let has_topics = is_routed || is_selecting;
    if !is_routed && pick(2) == 0 {
        create_foreign_table(cloud, &partition_by).await;
    }
    let fault_rate = [0, 10, 40][pick(3) as usize];
    let process = |name: String, job: Job| Process {
        name,
        job,
        changes: [SchemaChanges::Add, SchemaChanges::Add, SchemaChanges::Ignore, SchemaChanges::Reject]
            [pick(4) as usize],
        partition_by: partition_by.clone(),
        fault_rate,
        upkeep: upkeep(world),
        decode: Options {
            schema: vec![Column::new("id", Type::Long), Column::new("shard", Type::Long)],
            envelope: has_topics.then_some(Envelope::Keyed),
            ..Options::default()
        },
        address: if is_routed { "{topic}" } else { "table" },
        deletion_vectors: None,
        exclude: is_selecting.then_some("t2"),
    };

    let (sources, mut processes, mut wanted) = (1 + pick(3), Vec::new(), Vec::new());
    for source in 0..sources {
        let mut messages = messages(source, world);
        for (id, message) in (source * MESSAGES_A_SOURCE..).zip(&mut messages) {
            let topic = format!("t{}", pick(3));
            wanted.extend((!is_selecting || topic != "t2").then_some(id));
            if has_topics {
                *message = json!({"topic": topic, "value": message}).to_string();
            }
        }
        let job = match pick(4) {
            3 => Job::Pipe(Arc::new(messages)),
            0 => Job::Queue(queue::Messages::new(messages, pick(3) == 0, world)),
            _ => Job::Stream(Arc::new(messages)),
        };
        // Writers with one name compete for the same messages.
        let writers = if matches!(job, Job::Pipe(_)) { 1 } else { 1 + pick(2) };
        processes.extend((0..writers).map(|_| process(format!("source{source}"), job.clone())));
    }
    processes.extend((0..pick(4)).map(|_| process("redrive".to_owned(), Job::Redrive)));
    run_over_a_week(cloud, processes).await;

    let landed = landed(cloud, if is_routed { &["t0", "t1", "t2"] } else { &[""] }).await;
    assert_eq!(landed, wanted, "each message must land exactly once");
}
