//! Copies the tables that are due, in ranges of their blocks, and reads single rows again.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::catalog::Table;
use super::failure::Changed;
use super::mirrored::{Mirrored, Progress};
use super::server::{Choice, Connection, Server, Snapshot};
use super::{Postgres, Session, State};
use crate::format::postgres::{Datum, Images};
use crate::model::{Batch, Entry, KeyValues, Operation, Relation};
use crate::runtime::World;
use crate::source::database::{Entries, Mark, Outage, Outbox, Range, Rereader, WholeRead, load_catalog};

const BLOCK_BYTES: usize = 8192;
const SAMPLED_ROWS: usize = 100;
const KEYS_A_QUERY: usize = 200;
/// Past this, the other keys wait until they are asked for again.
const REREAD_BYTES: usize = 16 << 20;

impl Session<'_> {
    /// Moves what the cursor's mark says into the state.
    pub(super) fn take_in_mark(&mut self) {
        let Mark { table: id, part, range } = self.outbox.cursor.mark;
        for mirrored in self.state.tables.iter_mut().filter(|it| it.copy != Progress::Done && it.table.id <= id) {
            mirrored.copy = match mirrored.table.id < id || part == Mark::ALL {
                true => Progress::Done,
                // Rows move between ranges, and only a key tells one that comes twice.
                false if mirrored.table.key.is_empty() => {
                    tracing::warn!("{} has no key, so its copy starts over", mirrored.table.short_name());
                    Progress::Due
                }
                false => Progress::Begun(part, range),
            };
        }
    }

    /// Under one snapshot. The stream waits meanwhile, so no position passes a change of these tables.
    pub(super) async fn copy(&mut self) -> Result<()> {
        self.outbox.barrier().await;
        self.outbox.release().await;
        let due = |session: &Self| {
            Vec::from_iter(session.state.tables.iter().filter(|it| it.copy != Progress::Done).cloned())
        };
        let (before, snapshot) = (due(self), self.connection.snapshot(true).await?);
        // What the catalog shows both before and after the snapshot is what that holds.
        self.look().await?;
        if due(self) != before {
            return Ok(());
        }
        self.outbox.barrier().await;
        let point = snapshot.point();
        self.state.tables.iter_mut().filter(|it| it.copy == Progress::Due).for_each(|it| it.since = point);
        if self.outbox.cursor.place.position == 0 {
            (self.outbox.cursor.place.position, self.outbox.cursor.time) = (point, self.source.settings.world.now());
        }

        self.save().await?;
        let tables = Vec::from_iter(due(self).into_iter().map(|it| (self.relations[&it.table.id].clone(), it)));
        let outcome = copy(&*snapshot, &tables, self.outbox).await;
        drop(snapshot);
        match outcome {
            Err(error) if !error.is::<Changed>() => return Err(error),
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            Ok(()) => {}
        }
        self.take_in_mark();
        self.look().await?;
        self.outbox.barrier().await;
        Ok(())
    }
}

async fn copy(snapshot: &dyn Snapshot, tables: &[(Arc<Relation>, Mirrored)], outbox: &mut Outbox) -> Result<()> {
    let leaves = Vec::from_iter(tables.iter().flat_map(|(_, it)| &it.table.leaves).map(|leaf| leaf.id));
    let (mut sizes, mut ranges, mut choices) = (snapshot.blocks(&leaves).await?.into_iter(), Vec::new(), Vec::new());
    let (step, point) = ((outbox.settings.range_bytes / BLOCK_BYTES).max(1) as u32, snapshot.point());
    for (relation, mirrored @ Mirrored { table, .. }) in tables {
        let (first_leaf, first_block) =
            if let Progress::Begun(leaf, block) = mirrored.copy { (leaf, block) } else { (0, 0) };
        let range = |part, range, blocks: u32| Range {
            relation: relation.clone(),
            since: mirrored.since,
            is_first: mirrored.copy == Progress::Due && !table.key.is_empty(),
            mark: Mark { table: table.id, part, range },
            bytes: u64::from(blocks) * BLOCK_BYTES as u64,
        };
        for (leaf, size) in table.leaves.iter().zip(&mut sizes).filter(|(leaf, _)| leaf.id >= first_leaf) {
            let mut next =
                Some(if leaf.id == first_leaf { first_block } else { 0 }).filter(|block| *block != Mark::ALL);
            while let Some(start) = next {
                next = start.checked_add(step).filter(|end| *end < size);
                ranges.push(range(leaf.id, next.unwrap_or(Mark::ALL), next.unwrap_or(size).saturating_sub(start)));
                choices.push(Some((table, leaf, start, next)));
            }
        }
        ranges.push(range(Mark::ALL, 0, 0));
        choices.push(None);
    }
    let read = |index: usize| match choices[index] {
        Some((table, leaf, start, end)) => {
            snapshot.read(table, Choice::Blocks(leaf.clone(), start, end)).map_ok(move |rows| (point, rows)).boxed()
        }
        None => stream::empty().boxed(),
    };
    outbox.copy(&ranges, Duration::MAX, read).await
}

impl Postgres {
    pub(super) async fn read_whole(
        &self,
        connection: &dyn Connection,
        read: &WholeRead,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let State { publication, .. } = load_catalog(&self.settings.store, &read.mirror).await?.unwrap_or_default();
        let (snapshot, mut tables) = (connection.snapshot(true).await?, Vec::new());
        for found in connection.catalog(&publication).await?.tables {
            if (self.settings.folders)(&found.table.route(&self.db))?.is_none() {
                continue;
            } else if let Some(why) = found.missing_right {
                bail!("cannot read {}: {why}", found.table.short_name());
            }
            let mut mirrored = Mirrored::new(found.table);
            mirrored.since = snapshot.point();
            tables.push((Arc::new(mirrored.table.relation(&self.db, (0, mirrored.since))), mirrored));
        }
        read.set_span([snapshot.point(); 2]);
        outbox.barrier().await;
        match copy(&*snapshot, &tables, outbox).await {
            Err(error) if error.is::<Changed>() => Err(Outage::error(format!("{error:#}"))),
            outcome => outcome,
        }
    }
}

/// The first rows of each table of a database, ranked at a position.
pub(super) async fn sample(
    snapshot: &dyn Snapshot,
    tables: &[Table],
    (db, position): (&str, i64),
    outbox: &mut Outbox,
) -> Result<()> {
    outbox.cursor.copy = i64::MAX;
    outbox.send(Entries::default()).await;
    for table in tables {
        let (relation, time) = (Arc::new(table.relation(db, (0, position))), outbox.settings.world.now());
        let (entry, mut described) =
            (|operation| Entry { relation: relation.clone(), operation, position, time }, Entries::default());
        described.push(entry(Operation::Describe), None, |_| ());
        outbox.send_copied(described).await;
        let mut pieces = snapshot.read(table, Choice::First(SAMPLED_ROWS));
        while let Some(rows) = pieces.try_next().await? {
            outbox.send_copied(Entries::of_rows(entry(Operation::Copied), rows)).await;
        }
    }
    Ok(())
}

/// Reads keys under a snapshot of their own.
pub(super) fn rereader(
    server: Arc<dyn Server>,
    source: Arc<str>,
    tables: &Arc<RwLock<Vec<Table>>>,
    world: World,
) -> Rereader {
    let tables = tables.clone();
    Arc::new(move |relation, key, keys| {
        let is_it =
            |table: &&Table| table.id == relation.id && table.relation(&relation.db, relation.seen) == *relation;
        let table = tables.read().unwrap_or_else(PoisonError::into_inner).iter().find(is_it).cloned();
        let (server, source, world) = (server.clone(), source.clone(), world.clone());
        async move {
            let Some(table) = table else { return Ok(None) };
            let outcome = reread(&*server, (&table, relation), (key, keys), (source, &world)).await;
            let passing =
                |error: anyhow::Error| if error.is::<Changed>() { Outage::error(format!("{error:#}")) } else { error };
            Outage::or_later(outcome.map_err(passing)).await
        }
        .boxed()
    })
}

/// Each key gets a delete just before the snapshot's point, which loses to its row if it has one.
async fn reread(
    server: &dyn Server,
    (table, relation): (&Table, Arc<Relation>),
    (key, keys): (Vec<usize>, Vec<KeyValues>),
    (source, world): (Arc<str>, &World),
) -> Result<Vec<Batch>> {
    let (snapshot, mut batches, time) =
        (server.connect().await?.snapshot(true).await?, Vec::<Batch>::new(), world.now());
    let entry = |operation, position| Entry { relation: relation.clone(), operation, position, time };
    for keys in keys.chunks(KEYS_A_QUERY) {
        let (mut pieces, mut deletes) =
            (snapshot.read(table, Choice::Keys(key.clone(), keys.to_vec())), Entries::default());
        while let Some(rows) = pieces.try_next().await? {
            batches
                .push(Entries::of_rows(entry(Operation::Copied, snapshot.point()), rows).into_reread(source.clone()));
        }
        for values in keys {
            let datum =
                |index| key.iter().position(|it| *it == index).map_or(Datum::Null, |place| Datum::Text(&values[place]));
            let write = |out: &mut _| Images::write(false, (0..table.columns.len()).map(datum), out);
            deletes.push(entry(Operation::Delete, snapshot.point() - 1), None, write);
        }
        batches.push(deletes.into_reread(source.clone()));
        if batches.iter().map(|batch| batch.data.len()).sum::<usize>() > REREAD_BYTES {
            break;
        }
    }
    Ok(batches)
}
