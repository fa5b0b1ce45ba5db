//! `--from @FILE`: another reader's positions, checked before they are stored for good.

use anyhow::{Result, anyhow, bail, ensure};

use super::Settings;
use super::lineage::Lineage;
use super::position::Sequence;
use super::service::{Fault, Start};
use crate::model::{OnDataLoss, Positions, Timestamp};
use crate::runtime::World;
use crate::source::Beginning;
use crate::source::aws::{self, Failure};

pub async fn check(stream: &Lineage, stored: &Positions, settings: &Settings, world: &World) -> Result<()> {
    let (Beginning::Landed(landed), None) = (&settings.beginning, stream.keys.beginning(stored)) else { return Ok(()) };
    if matches!(settings.on_data_loss, OnDataLoss::Continue) {
        return Ok(());
    }
    for (id, position) in landed.of(&stream.name).into_iter().filter(|(id, _)| stream.shards.contains_key(*id)) {
        let Some(start) = Sequence::parse(position).map(Start::At) else { continue };
        let look_up = || async {
            match stream.service.iterator(id, &start).await {
                Err(Fault::Invalid(error)) => Err(Failure::Permanent(error)),
                Err(Fault::Failed(failure)) => Err(failure),
                _ => Ok(()),
            }
        };
        aws::persist(world, look_up).await.map_err(|error| {
            anyhow!(
                "the file of --from has {position} for {id}, which cannot be found there ({error:#}); correct the file, or pass --on-data-loss continue if the record has expired"
            )
        })?;
    }
    Ok(())
}

impl Lineage {
    /// Another reader's positions. It has finished the ancestors of any shard that it has come to.
    pub(super) fn take_over(&self, landed: Vec<(&str, &str)>) -> Result<Positions> {
        let (mut positions, mut ancestors, name) = (Positions::new(), Vec::new(), &self.name);
        ensure!(
            landed.iter().any(|(shard, _)| self.shards.contains_key(*shard)),
            "the file of --from names no shard of kinesis://{name}; write {{\"shardId-000000000000\": \"SEQUENCE-NUMBER\"}}"
        );
        for (id, position) in &landed {
            let Some(shard) = self.shards.get(*id) else {
                tracing::warn!("the file of --from names {id}, which kinesis://{name} does not have or no longer has");
                continue;
            };
            match Sequence::parse(position) {
                // Its time is not known, so the reader makes sure that the record is still there.
                Some(sequence) => positions.extend(
                    self.keys
                        .shard(id)
                        .at(&sequence)
                        .into_iter()
                        .chain([self.keys.shard(id).read_through(Timestamp(0))]),
                ),
                None if *position == "SHARD_END" => {
                    ensure!(
                        shard.is_closed,
                        "the file of --from has SHARD_END for {id}, which is still open; write its last sequence number"
                    );
                    positions.extend([self.keys.shard(id).finish()])
                }
                None => bail!("the file of --from has {position:?} for {id}; write a sequence number, or SHARD_END"),
            }
            ancestors.extend(&shard.parents);
        }
        while let Some(ancestor) = ancestors.pop() {
            let shard = self.shards.get(ancestor).filter(|_| landed.iter().all(|(named, _)| named != ancestor));
            if shard.is_some() && !self.keys.shard(ancestor).is_finished(&positions) {
                positions.extend([self.keys.shard(ancestor).finish()]);
                ancestors.extend(shard.into_iter().flat_map(|shard| &shard.parents));
            }
        }
        Ok(positions)
    }
}
