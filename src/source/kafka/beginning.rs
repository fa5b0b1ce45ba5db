//! Turns `--from` into positions, for a table that has none.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rdkafka::Offset;

use super::Settings;
use super::client::{self, Client};
use super::position::{PartitionId, Position};
use crate::model::Positions;
use crate::source::{Beginning, Landed};

/// A partition that is added later is read from its start, or from the time that was given.
pub fn first_positions(
    client: &Client,
    partitions: &[PartitionId],
    stored: &Positions,
    settings: &Settings,
) -> Result<Positions> {
    let keys = &settings.keys;
    if stored.contains_key(&keys.start()) {
        return Ok(Positions::new());
    }
    let (start, mut next) = match &settings.beginning {
        Beginning::Earliest => (0, Default::default()),
        Beginning::Latest => (0, client::offsets(client, partitions, Offset::End)?),
        Beginning::Time(time) => {
            (time.millis(), client::offsets(client, partitions, Offset::Offset(time.millis().max(0)))?)
        }
        Beginning::Landed(landed) => (0, handed_over(client, partitions, landed)?),
    };
    next.retain(|_, next| *next > 0);
    // An empty partition needs a position too, or its first messages could be deleted unread with no sign.
    // kafka-delta-ingest has no offset for "before the first", and a time may yet rule those messages out.
    if start == 0 && keys.app_id.is_none() {
        let firsts = client::offsets(client, partitions, Offset::Beginning)?;
        for (id, end) in client::offsets(client, partitions, Offset::End)? {
            if firsts.get(&id) == Some(&end) {
                next.entry(id).or_insert(end);
            }
        }
    }
    let mut positions = Positions::from([(keys.start(), start)]);
    for (keys, next) in next.iter().map(|(id, next)| (keys.partition(id), next)) {
        if keys.stored(stored).is_none() {
            positions.extend(keys.at(Position { epoch: 0, offset: next - 1 }, None));
        }
    }
    Ok(positions)
}

/// The next offsets after another reader's. A mistake is refused here, since it cannot be mended once it is stored.
fn handed_over(client: &Client, partitions: &[PartitionId], landed: &Landed) -> Result<BTreeMap<PartitionId, i64>> {
    let mut topics: Vec<&str> = partitions.iter().map(|(topic, _)| &**topic).collect();
    topics.dedup();
    ensure!(
        topics.len() == 1 || landed.names_its_streams(),
        "with several topics, the file of --from must be {{\"TOPIC\": {{...}}}}"
    );
    let unnamed = topics.iter().find(|topic| landed.of(topic).is_empty());
    if let (Some(unnamed), Some(stranger)) = (unnamed, landed.stranger(&topics)) {
        bail!("the file of --from names {stranger:?}, which is not read, and leaves out {unnamed:?}; correct the name");
    }
    let (ends, mut next) = (client::offsets(client, partitions, Offset::End)?, BTreeMap::new());
    for topic in topics {
        for (number, offset) in landed.of(topic) {
            let found = number.parse().ok().and_then(|number| ends.get_key_value(&(topic.into(), number)));
            let (id, end) = found
                .with_context(|| format!("the file of --from names {number:?}, which is no partition of {topic:?}"))?;
            let offset = offset.parse::<i64>().ok().filter(|offset| *offset >= -1);
            let offset = offset
                .with_context(|| format!("the file of --from has no offset for partition {number} of {topic:?}"))?;
            ensure!(
                offset < *end,
                "the file of --from has offset {offset} for partition {number} of {topic:?}, whose last is {}; write the last offset that has landed",
                end - 1
            );
            next.insert(id.clone(), offset + 1);
        }
    }
    ensure!(!next.is_empty(), "the file of --from names no partition that is read; write {{\"0\": LAST-OFFSET}}");
    Ok(next)
}
