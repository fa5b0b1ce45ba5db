//! A seeded simulation of several writers on one table, with the real pipeline and table code.
//!
//! The clock is paused and all chance comes from the seed, so a failure can be replayed:
//! `SIMULATION_FIRST_SEED=17 SIMULATION_SEEDS=1 cargo test simulation`. `SIMULATION_LOG=1` shows the writers' logs.

mod appends;
mod downstream;
mod history;
mod kinesis;
mod objects;
mod postgres;
mod process;
mod queue;
mod shards;
mod store;
mod stream;
mod upserts;

use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;

use self::process::{Job, Process};
use self::store::{Cloud, Connection};
use crate::delta::{Effort, Packing, Revision, Rewrite, Store, Table};
use crate::runtime::{Safeguard, World};
use crate::sink::DeadLetters;

impl Cloud {
    fn connection(&self) -> Connection {
        Connection { cloud: self.clone(), fault_rate: 0, crash: None }
    }

    /// A folder of the table's, or with no name the table itself, with no faults on the way.
    fn store(&self, folder: &str) -> Store {
        let store = self.connection().store();
        if folder.is_empty() { store } else { store.child(folder).unwrap() }
    }

    async fn rows(&self, folder: &str) -> Vec<RecordBatch> {
        let (table, mut batches) = (Table::open(self.store(folder)).await.unwrap(), Vec::new());
        if table.version().is_some() {
            let mut scan = table.scan().await.unwrap();
            while let Some(batch) = scan.next().await.unwrap() {
                batches.push(batch);
            }
        }
        batches
    }

    /// One that a crash or a fault has left undone, as `alluvium rewrite` would.
    async fn finish_rewrite(&self, folder: &str) {
        let mut table = Table::open_to_write(self.store(folder)).await.unwrap();
        if table.version().is_some() {
            let (revision, packing) =
                (&Revision::default(), Packing { file_bytes: 1 << 20, effort: Effort::Full, memory: 1 << 26 });
            let rewrite = Rewrite { revision, packing, is_automatic: true, is_rehearsal: false, progress: None };
            table.rewrite(&rewrite).await.unwrap();
        }
    }

    async fn letters(&self) -> Vec<String> {
        let (mut letters, mut texts) = (DeadLetters::read(self.store("_dead_letters")).await.unwrap(), Vec::new());
        while let Some(reader) = &mut letters
            && let Some(batch) = reader.next().await.unwrap()
        {
            texts.extend(batch.into_iter().map(|stored| String::from_utf8(stored.letter.bytes).unwrap()));
        }
        texts
    }
}

async fn run_all(cloud: &Cloud, processes: Vec<Process>) {
    let start = |process: Process| {
        let delay = if matches!(process.job, Job::Redrive) { cloud.world.random() % 8000 } else { 0 };
        let cloud = cloud.clone();
        tokio::task::spawn_local(async move {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            process.run(cloud).await;
        })
    };
    let all = futures::future::try_join_all(processes.into_iter().map(start));
    tokio::time::timeout(Duration::from_secs(7 * 86_400), all).await.expect("the writers never finished").unwrap();
    // Requests that timed out may still be on their way.
    tokio::time::sleep(Duration::from_secs(60)).await;
}

/// Streams get halfway, and the rest comes once all that was replaced by then has expired. So the
/// vacuums that run beside it have something to delete.
async fn run_over_a_week(cloud: &Cloud, processes: Vec<Process>) {
    let halfway = |process: &Process| {
        let Job::Stream(messages) = &process.job else { return None };
        // A key change whose halves were further apart than the retention could not be completed.
        let end = (0..=messages.len() / 2).rfind(|end| !upserts::parts_a_key_change(messages.split_at(*end)))?;
        Some(Process { job: Job::Stream(Arc::new(messages[..end].to_vec())), ..process.clone() })
    };
    run_all(cloud, processes.iter().filter_map(halfway).collect()).await;
    tokio::time::sleep(history::RETENTION + Duration::from_secs(3600)).await;
    run_all(cloud, processes).await;
    history::check(cloud).await;
}

/// Gives every request that was made.
fn run(seed: u64, scenario: impl AsyncFn(&Cloud)) -> Vec<String> {
    let replay = |_| panic!("the simulation failed; replay it with SIMULATION_FIRST_SEED={seed} SIMULATION_SEEDS=1");
    run_without(None, seed, scenario).unwrap_or_else(replay)
}

fn run_without(
    safeguard: Option<Safeguard>,
    seed: u64,
    scenario: impl AsyncFn(&Cloud),
) -> std::thread::Result<Vec<String>> {
    if std::env::var_os("SIMULATION_LOG").is_some() {
        let _ = tracing_subscriber::fmt().with_test_writer().try_init();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let simulate = async {
        let cloud = Cloud {
            objects: Arc::default(),
            world: World::simulated(seed, safeguard).with_delays(),
            written: Arc::default(),
            trace: Arc::default(),
        };
        scenario(&cloud).await;
        std::mem::take(&mut *cloud.trace.lock().unwrap())
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tokio::task::LocalSet::new().block_on(&runtime, simulate)))
}

fn seeds() -> std::ops::Range<u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = setting("SIMULATION_FIRST_SEED", 0);
    first..first + setting("SIMULATION_SEEDS", 100)
}

#[test]
fn every_message_lands_exactly_once_whatever_fails() {
    seeds().for_each(|seed| drop(run(seed, appends::simulate)));
}

#[test]
fn letters_that_another_writer_published_during_a_lost_reply_are_not_published_again() {
    run(6388, appends::simulate);
}

#[test]
fn a_slow_writer_does_not_give_a_history_the_type_that_its_table_has_left() {
    run(8928, upserts::simulate);
}

#[test]
fn a_mirror_ends_equal_to_its_database_whatever_fails() {
    seeds().for_each(|seed| drop(run(seed, upserts::simulate)));
}

#[test]
fn a_key_that_widens_keeps_its_markers_and_waits_after_a_conflict() {
    [27, 255].into_iter().for_each(|seed| drop(run(seed, upserts::simulate)));
}

#[test]
fn a_history_has_no_replayed_key_change_and_all_of_a_new_logs_truncate() {
    [734, 328].into_iter().for_each(|seed| drop(run(seed, upserts::simulate)));
}

#[test]
fn each_keys_order_survives_reshards_whatever_fails() {
    seeds().for_each(|seed| drop(run(seed, kinesis::simulate)));
}

#[test]
fn a_postgres_mirror_ends_equal_to_its_database_whatever_fails() {
    seeds().for_each(|seed| drop(run(seed, postgres::simulate)));
}

#[test]
fn a_worker_that_has_lost_its_turn_begins_no_epoch_and_no_table_goes_back() {
    [2752, 7558, 2242, 7132].into_iter().for_each(|seed| drop(run(seed, postgres::simulate)));
}

#[test]
fn a_slow_workers_migration_is_not_left_under_a_later_one() {
    run(8565, postgres::simulate);
}

#[test]
fn a_rewrite_takes_a_batch_whose_rows_are_all_masked() {
    run(1453, upserts::simulate);
}

#[test]
fn a_history_has_the_changes_before_a_truncate_and_the_type_that_its_table_settles_on() {
    [4743, 3207].into_iter().for_each(|seed| drop(run(seed, upserts::simulate)));
}

#[test]
fn a_pipes_flush_that_is_done_again_lands_in_no_table_twice() {
    run(2267, upserts::simulate);
}

#[test]
fn a_rewrite_that_loses_to_the_same_rewrite_is_done() {
    run(3137, upserts::simulate);
}

#[test]
fn a_key_change_is_completed_when_a_flush_ends_in_a_replay_between_its_halves() {
    run(3694, upserts::simulate);
}

#[test]
fn rewrites_do_not_spoil_each_others_turns() {
    run(9297, upserts::simulate);
}

#[test]
fn a_history_waits_out_an_outage_of_the_bucket_that_has_answered_its_table() {
    run(7252, upserts::simulate);
}

#[test]
fn every_object_lands_exactly_once_whatever_fails() {
    seeds().for_each(|seed| drop(run(seed, objects::simulate)));
}

#[test]
fn a_vacuum_keeps_a_ledger_that_is_replaced_during_its_listing() {
    run(595, objects::simulate);
}

/// Each safeguard in turn is switched off, and some seed must then land something twice.
fn needs(safeguards: &[Safeguard], scenario: impl AsyncFn(&Cloud) + Copy) {
    for safeguard in safeguards {
        let mut failures = (0..200).filter_map(|seed| run_without(Some(*safeguard), seed, scenario).err());
        let is_doubled = |words: &String| words.contains("exactly once");
        assert!(failures.any(|failure| failure.downcast_ref().is_some_and(is_doubled)), "{safeguard:?}");
    }
}

#[test]
fn appends_are_seen_to_double_without_any_one_safeguard() {
    needs(&[Safeguard::OwnCommit, Safeguard::MessageIds, Safeguard::PositionFence], appends::simulate);
}

#[test]
fn a_mirrors_letters_are_seen_to_double_without_any_one_safeguard() {
    needs(&[Safeguard::OwnCommit, Safeguard::MessageIds, Safeguard::PositionFence], upserts::simulate);
}

#[test]
fn objects_are_seen_to_double_without_the_fence() {
    needs(&[Safeguard::PositionFence], objects::simulate);
}

/// A stream's commit also shows itself by its positions or its ids, so the own-commit check is a second guard there.
#[test]
fn a_streams_records_are_seen_to_double_without_their_ids_or_the_fence() {
    needs(&[Safeguard::MessageIds, Safeguard::PositionFence], kinesis::simulate);
    (0..20).for_each(|seed| assert!(run_without(Some(Safeguard::OwnCommit), seed, kinesis::simulate).is_ok()));
}

#[test]
fn a_seed_decides_every_request() {
    for seed in 0..6 {
        assert_eq!(run(seed, appends::simulate), run(seed, appends::simulate), "seed {seed}");
        assert_eq!(run(seed, upserts::simulate), run(seed, upserts::simulate), "seed {seed}");
        assert_eq!(run(seed, objects::simulate), run(seed, objects::simulate), "seed {seed}");
        assert_eq!(run(seed, postgres::simulate), run(seed, postgres::simulate), "seed {seed}");
    }
}
