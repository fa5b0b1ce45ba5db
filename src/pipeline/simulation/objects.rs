//! Objects: each record must land once, though they are listed, announced again and again, and read by several writers.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use serde_json::json;

use super::appends::{MESSAGES_A_SOURCE, landed, messages};
use super::process::{Job, Process, upkeep};
use super::store::{Cloud, Connection};
use super::{history, queue, run_all};
use crate::delta::{Cache, Store};
use crate::format::{Expression, Options};
use crate::model::{Column, Type};
use crate::source::Source;
use crate::source::file::objects::{Objects, Prefix, Settings};

const BUCKET: &str = "input";

pub fn source(name: &str, announcer: Option<Box<dyn Source>>, connection: &Connection, table: Store) -> Objects {
    let settings = Settings {
        pipeline: name.into(),
        reading: Default::default(),
        buckets: connection.store(),
        table,
        own: Vec::new(),
        prefix: announcer.is_none().then(|| Prefix { bucket: BUCKET.to_owned(), path: String::new(), glob: None }),
        is_announced: announcer.is_some(),
        is_redrive: false,
        period: None,
        cache: Arc::new(Cache::new(1 << 20)),
        meter: Arc::default(),
    };
    Objects::new(settings, announcer)
}

fn notification(key: u64, tag: Option<String>) -> String {
    let s3 = json!({"bucket": {"name": BUCKET}, "object": {"key": key.to_string(), "eTag": tag}});
    json!({"Records": [{"eventName": "ObjectCreated:Put", "s3": s3}]}).to_string()
}

/// Stores a source's messages in objects of a few each, and gives their notifications.
async fn upload(cloud: &Cloud, source: u64) -> Vec<String> {
    let (world, mut notifications) = (&cloud.world, Vec::new());
    let (messages, mut from) = (messages(source, world), 0);
    while from < messages.len() {
        let (key, end) =
            (source * MESSAGES_A_SOURCE + from as u64, messages.len().min(from + 1 + world.random() as usize % 15));
        let path = format!("s3/{BUCKET}/{key}").into();
        let put = cloud.objects.put(&path, messages[from..end].join("\n").into()).await.unwrap();
        notifications.push(notification(key, put.e_tag));
        from = end;
    }
    notifications
}

pub async fn simulate(cloud: &Cloud) {
    let world = &cloud.world;
    let pick = |count: u64| world.random() % count;
    let (is_routed, fault_rate) = (pick(3) == 0, [0, 10, 40][pick(3) as usize]);
    let process = |job: Job| Process {
        fault_rate,
        upkeep: upkeep(world),
        decode: Options {
            schema: vec![Column::new("id", Type::Long), Column::new("shard", Type::Long)],
            route: is_routed.then(|| Expression::parse("shard").unwrap()),
            ..Options::default()
        },
        address: if is_routed { "{route}" } else { "table" },
        ..Process::plain(job)
    };
    // This one is announced and never there.
    let gone = 2 * MESSAGES_A_SOURCE;
    let mut notifications = vec![notification(gone, Some("gone".to_owned()))];
    // The second round's vacuums find the first's ledger files expired.
    for source in 0..2 {
        notifications.extend(upload(cloud, source).await);
        let repeated = notifications.iter().flat_map(|it| vec![it.clone(); 1 + usize::from(pick(3) == 0)]);
        let queue = queue::Messages::new(repeated.collect(), pick(4) == 0, world);
        let workers = (0..1 + pick(2)).map(|_| Some(queue.clone())).chain((0..pick(3)).map(|_| None));
        run_all(cloud, workers.map(|queue| process(Job::Objects(queue))).collect()).await;
        history::check(cloud).await;
        tokio::time::sleep(history::RETENTION + std::time::Duration::from_secs(3600)).await;
    }
    let landed = landed(cloud, if is_routed { &["0", "1", "2"] } else { &[""] }).await;
    assert_eq!(landed, Vec::from_iter(0..=gone), "each record must land exactly once");
}
