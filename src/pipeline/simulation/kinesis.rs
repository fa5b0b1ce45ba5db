//! Kinesis against its strict fake: a seeded scenario, and the cases that have broken other readers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use md5::{Digest, Md5};
use tokio::time::{Instant, sleep};

use super::process::{Job, Process};
use super::shards::{FakeStream, RETENTION, Shards};
use super::store::{Cloud, Connection};
use super::{run, run_all};
use crate::model::OnDataLoss;
use crate::source::kinesis::{Kinesis, Quota, Service, Settings, Share};
use crate::source::{Beginning, Event, Source};

const MINUTE: Duration = Duration::from_secs(60);

fn settings() -> Settings {
    Settings {
        pipeline: "default".to_owned(),
        beginning: Beginning::Earliest,
        until: None,
        drains: true,
        on_data_loss: OnDataLoss::Fail,
        prefetch: 64 << 20,
        least_buffer: 1 << 20,
        quota: Quota {
            bytes_a_second: 2 << 20,
            period: Duration::from_millis(200),
            idle_period: Duration::from_secs(10),
        },
        records_a_fetch: 10_000,
        records_a_shard: usize::MAX,
        share: Share::ALL,
        consumer: None,
    }
}

pub async fn source(shards: &Arc<Mutex<Shards>>, settings: Settings, connection: &Connection) -> Result<Kinesis> {
    let service: Arc<dyn Service> = Arc::new(FakeStream { shards: shards.clone(), connection: connection.clone() });
    Kinesis::open(vec![("s".to_owned(), service)], settings, connection.cloud.world.clone(), Arc::default()).await
}

/// A stream, and the ids that have been written to it. An id's key is its remainder by eight.
struct Producer<'a> {
    cloud: &'a Cloud,
    shards: Arc<Mutex<Shards>>,
    written: u64,
}

impl<'a> Producer<'a> {
    fn new(cloud: &'a Cloud, shards: usize) -> Self {
        Self { cloud, shards: Shards::new(shards, &cloud.world), written: 0 }
    }

    fn write(&mut self, count: u64) {
        for id in self.written..self.written + count {
            self.shards.lock().unwrap().put(id % 8, format!(r#"{{"id":{id}}}"#));
        }
        self.written += count;
    }

    /// One aggregate for each key, with `count` records.
    fn aggregate(&mut self, count: u64) {
        for key in 0..8 {
            let ids = (self.written..self.written + 8 * count).filter(|id| id % 8 == key);
            let part = |id| {
                let data = format!(r#"{{"id":{id}}}"#);
                [&[0x1A, data.len() as u8 + 4, 0x08, 0, 0x1A, data.len() as u8], data.as_bytes()].concat()
            };
            let body = [b"\x0A\x01k".to_vec(), ids.flat_map(part).collect()].concat();
            self.shards.lock().unwrap().put(key, [&[0xF3, 0x89, 0x9A, 0xC2], &body[..], &Md5::digest(&body)].concat());
        }
        self.written += 8 * count;
    }

    fn reshard(&self, slice: usize) {
        self.shards.lock().unwrap().reshard(slice);
    }

    fn process(&self, settings: Settings) -> Process {
        Process::plain(Job::Kinesis(self.shards.clone(), settings))
    }

    async fn land(&self, settings: Settings) -> Result<()> {
        self.process(settings).run_once(&self.cloud.connection()).await
    }

    /// Each key's ids must be in the table once, and in order.
    async fn check(&self, expected: impl Iterator<Item = u64>) {
        let rows = self.cloud.rows("").await;
        let mut ids: Vec<_> =
            rows.iter().flat_map(|rows| rows["id"].as_primitive::<Int64Type>().values()).map(|id| *id as u64).collect();
        let mut expected: Vec<_> = expected.collect();
        [&mut ids, &mut expected].into_iter().for_each(|ids| ids.sort_by_key(|id| id % 8));
        assert_eq!(ids, expected, "each record must land exactly once, in its key's order");
    }
}

pub async fn simulate(cloud: &Cloud) {
    let pick = |count: u64| cloud.world.random() % count;
    let mut producer = Producer::new(cloud, 1 + pick(3) as usize);
    let (count, fault_rate, consumer) =
        (1 + pick(2), [0, 10, 40][pick(3) as usize], (pick(4) == 0).then(|| "c".to_owned()));
    let processes = |producer: &Producer, copies: u64| {
        let process = |index| {
            let settings = Settings {
                share: Share { index: index % count, count },
                prefetch: [0, 2000, 1 << 20][pick(3) as usize],
                records_a_fetch: 1 + pick(30) as usize,
                records_a_shard: [5, usize::MAX][pick(2) as usize],
                consumer: consumer.clone(),
                // Every process must be there for as long as shards may come.
                until: Some(cloud.world.now().after(MINUTE / 4)),
                drains: false,
                ..settings()
            };
            Process { fault_rate, ..producer.process(settings) }
        };
        (0..count * copies).map(process).collect()
    };
    let is_triggered = pick(5) == 0;
    for _ in 0..2 {
        let running = run_all(cloud, if is_triggered { Vec::new() } else { processes(&producer, 1 + pick(2)) });
        let writing = async {
            for _ in 0..5 {
                match pick(4) {
                    0 => producer.reshard(pick(7) as usize),
                    1 => producer.aggregate(1 + pick(3)),
                    _ => producer.write(pick(12)),
                }
                sleep(Duration::from_millis(pick(2000))).await;
            }
        };
        tokio::join!(running, writing);
        if is_triggered {
            let function = Process { fault_rate, ..Process::plain(Job::Trigger(producer.shards.clone())) };
            run_all(cloud, vec![function; 1 + pick(2) as usize]).await;
        }
    }
    producer.check(0..producer.written).await;
}

#[test]
fn a_closed_parents_backlog_is_read_once() {
    run(1, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        producer.write(10);
        producer.land(settings()).await.unwrap();
        producer.write(10);
        producer.reshard(3);
        producer.write(10);
        for _ in 0..2 {
            producer.land(settings()).await.unwrap();
            producer.check(0..30).await;
        }
    });
}

#[test]
fn the_descendants_of_an_expired_generation_are_found_and_its_loss_is_reported() {
    run(2, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        producer.write(8);
        producer.land(settings()).await.unwrap();
        for _ in 0..2 {
            producer.reshard(3);
            producer.write(8);
        }
        sleep(RETENTION + MINUTE).await;
        producer.write(8);
        assert!(producer.land(settings()).await.unwrap_err().to_string().contains("--on-data-loss"));
        producer.land(Settings { on_data_loss: OnDataLoss::Continue, ..settings() }).await.unwrap();
        producer.land(settings()).await.unwrap();
        producer.check((0..8).chain(24..32)).await;
    });
}

#[test]
fn finished_and_idle_shards_may_expire_without_alarm() {
    run(3, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        producer.write(8);
        producer.reshard(3);
        producer.write(8);
        for _ in 0..4 {
            producer.land(settings()).await.unwrap();
            sleep(RETENTION / 2).await;
        }
        producer.write(8);
        producer.land(settings()).await.unwrap();
        producer.check(0..24).await;
    });
}

#[test]
fn trimmed_records_are_reported_unless_the_last_one_read_is_still_there() {
    for (idle, is_lost) in [(RETENTION - MINUTE / 2, false), (RETENTION + MINUTE, true)] {
        run(4, async |cloud| {
            let mut producer = Producer::new(cloud, 1);
            producer.write(8);
            producer.land(settings()).await.unwrap();
            producer.write(8);
            sleep(idle).await;
            assert_eq!(producer.land(settings()).await.is_err(), is_lost);
            producer.check(0..if is_lost { 8 } else { 16 }).await;
        });
    }
}

#[test]
fn hundreds_of_empty_replies_are_not_the_end() {
    run(5, async |cloud| {
        let mut producer = Producer::new(cloud, 2);
        producer.shards.lock().unwrap().empty_replies = 400;
        producer.write(16);
        producer.land(settings()).await.unwrap();
        producer.check(0..16).await;
    });
}

#[test]
fn latest_is_stored_so_that_a_restart_and_a_child_skip_nothing() {
    run(6, async |cloud| {
        let (mut producer, latest) =
            (Producer::new(cloud, 1), || Settings { beginning: Beginning::Latest, ..settings() });
        producer.write(8);
        sleep(MINUTE).await;
        producer.land(latest()).await.unwrap();
        producer.write(8);
        producer.reshard(3);
        producer.write(8);
        sleep(MINUTE).await;
        producer.land(latest()).await.unwrap();
        producer.check(8..24).await;
    });
}

/// Takes batches until the source ends, with a pause after each. Gives the shard of each message.
async fn drain(producer: &Producer<'_>, settings: Settings, pause: Duration) -> Vec<String> {
    let (mut source, mut places) =
        (source(&producer.shards, settings, &producer.cloud.connection()).await.unwrap(), Vec::new());
    source.seek(&Default::default()).await.unwrap();
    while let Event::Batch(batch) = source.next().await.unwrap() {
        places.extend(batch.messages.iter().map(|message| batch.origin.place(message, 0)));
        sleep(pause).await;
    }
    assert_eq!(places.iter().collect::<std::collections::HashSet<_>>().len(), places.len(), "no record may come twice");
    places
}

#[test]
fn a_writer_that_stalls_past_the_iterators_life_goes_on_from_the_last_record() {
    run(7, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        producer.aggregate(3);
        producer.write(40);
        assert_eq!(drain(&producer, Settings { prefetch: 3000, ..settings() }, 6 * MINUTE).await.len(), 64);
    });
}

#[test]
fn a_backlog_is_read_at_the_quota_without_being_throttled_and_a_hot_shard_starves_no_other() {
    run(8, async |cloud| {
        let (producer, kibibyte) = (Producer::new(cloud, 2), bytes::Bytes::from(vec![b' '; 1024]));
        (0..120 << 10).for_each(|_| producer.shards.lock().unwrap().put(0, kibibyte.clone()));
        (0..2000).for_each(|_| producer.shards.lock().unwrap().put(7, kibibyte.clone()));
        let started = Instant::now();
        let places = drain(&producer, settings(), Duration::ZERO).await;
        assert!(started.elapsed() < MINUTE.mul_f64(1.0 / 0.95));
        let Shards { reads, throttled, .. } = *producer.shards.lock().unwrap();
        assert!(throttled * 4 < reads, "{throttled} of {reads}");
        let slowly = drain(&producer, Settings { prefetch: 4 << 20, ..settings() }, MINUTE / 20).await;
        for places in [places, slowly] {
            assert!(places.iter().rposition(|place| place.starts_with("shardId-000000000001")).unwrap() < 20_000);
        }
    });
}

#[test]
fn an_idle_shard_is_polled_less_often_and_a_shared_one_gives_way() {
    run(9, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        let (shards, until) = (producer.shards.clone(), |time| Settings {
            drains: false,
            until: Some(cloud.world.now().after(time)),
            ..settings()
        });
        drain(&producer, until(10 * MINUTE), Duration::ZERO).await;
        assert!(std::mem::take(&mut shards.lock().unwrap().reads) < 80);

        producer.write(600);
        let other_reader = async {
            loop {
                let _ = shards.lock().unwrap().charge(0, 0);
                sleep(Duration::from_millis(300)).await;
            }
        };
        tokio::select! {
            places = drain(&producer, Settings { records_a_fetch: 1, ..settings() }, Duration::ZERO) => assert_eq!(places.len(), 600),
            () = other_reader => {}
        }
        let Shards { reads, throttled, .. } = *shards.lock().unwrap();
        assert!(throttled > 0 && throttled * 8 < reads, "{throttled} of {reads}");
    });
}

#[test]
fn fan_out_renews_its_subscriptions_and_follows_a_shards_end() {
    run(10, async |cloud| {
        let mut producer = Producer::new(cloud, 1);
        let fan_out = Settings {
            consumer: Some("c".to_owned()),
            drains: false,
            until: Some(cloud.world.now().after(17 * MINUTE)),
            ..settings()
        };
        let process = producer.process(fan_out);
        let writing = async {
            for minute in 0..16 {
                producer.write(8);
                (minute == 11).then(|| producer.reshard(3));
                sleep(MINUTE).await;
            }
        };
        let connection = cloud.connection();
        tokio::join!(process.run_once(&connection), writing).0.unwrap();
        producer.check(0..128).await;
        let Shards { subscriptions, throttled, .. } = *producer.shards.lock().unwrap();
        assert_eq!((subscriptions, throttled), (3 + 2 * 2, 0));
    });
}

#[test]
fn a_refused_subscription_stops_the_run() {
    run(11, async |cloud| {
        let producer = Producer::new(cloud, 1);
        producer.shards.lock().unwrap().refuses_subscriptions = true;
        let refusal =
            producer.land(Settings { consumer: Some("c".to_owned()), drains: false, ..settings() }).await.unwrap_err();
        assert!(refusal.to_string().contains("SubscribeToShard"));
    });
}
