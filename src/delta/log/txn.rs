//! Positions as `txn` actions whose versions never fall or expire. A stored format; see docs/internals/format.md.
//!
//! Trino's checkpoints keep a `txn`'s greatest version, not its last. So each half of a number has an action
//! of its own, with a count of its writes in the version's high bits.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::actions::Txn;
use crate::model::{AppId, Positions};

/// The last second of the year 9999. Engines expire a `txn` whose `lastUpdated` is old or absent.
const NEVER_EXPIRES: i64 = 253_402_300_799_000;
/// No action can be taken out of a log, so this number stands for none.
pub const ABSENT: i64 = i64::MIN + 1;
const HALVES: [&str; 2] = ["#low", "#high"];

#[derive(Clone, Default)]
pub struct Txns {
    pub positions: Positions,
    /// The versions of each number's halves. One that has never been written is 0.
    versions: BTreeMap<AppId, [i64; 2]>,
    /// The numbers that are still in format 1, where the version is the number itself.
    unmigrated: BTreeSet<AppId>,
}

impl Txns {
    /// Takes in the next action. Gives its id if it is in format 1 and counts.
    pub fn read(&mut self, Txn { app_id, version, .. }: Txn) -> Option<AppId> {
        let half = |(half, suffix): (usize, &&str)| Some((half, AppId::parse(app_id.strip_suffix(suffix)?)?));
        if let Some((half, id)) = HALVES.iter().enumerate().find_map(half) {
            let versions = self.versions.entry(id.clone()).or_default();
            versions[half] = version;
            let number = versions[1] << 32 | i64::from(versions[0] as u32);
            self.unmigrated.remove(&id);
            if number == ABSENT {
                self.positions.remove(&id)
            } else {
                self.positions.insert(id, number)
            };
            return None;
        }
        // No action can be taken out of a log, so format 1's stay beside those that replaced them.
        let id = Some(AppId::from(app_id)).filter(|id| !self.versions.contains_key(id))?;
        self.positions.insert(id.clone(), version);
        (!matches!(id, AppId::Plain(_))).then(|| (self.unmigrated.insert(id.clone()), id).1)
    }

    pub fn has_unmigrated(&self) -> bool {
        !self.unmigrated.is_empty()
    }

    pub fn is_unmigrated(&self, id: &AppId) -> bool {
        self.unmigrated.contains(id)
    }

    /// The actions that store `changed`, and with them all that is still in format 1.
    pub fn write(&self, changed: Positions) -> Result<Vec<Txn>> {
        let unmigrated = self.unmigrated.iter().map(|id| (id.clone(), self.positions[id]));
        let txn = |app_id, version| Txn { app_id, version, last_updated: Some(NEVER_EXPIRES) };
        let mut txns = Vec::new();
        for (id, number) in unmigrated.chain(changed).collect::<Positions>() {
            if let AppId::Plain(name) = &id {
                txns.push(txn(name.to_string(), if number == ABSENT { -1 } else { number }));
                continue;
            }
            let versions = self.versions.get(&id).copied();
            for (half, bits) in [number as u32, (number >> 32) as u32].into_iter().enumerate() {
                let last = versions.unwrap_or_default()[half];
                if last as u32 != bits || (versions.is_none() && half == 0) {
                    let version = (last >> 32 << 32 | i64::from(bits)).checked_add(1 << 32);
                    let version = version.with_context(|| format!("{id} has changed 2^31 times; use a new table"))?;
                    txns.push(txn(format!("{id}{}", HALVES[half]), version));
                }
            }
        }
        Ok(txns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TableField;

    #[test]
    fn the_greatest_version_of_each_action_gives_the_last_number() {
        let (id, mut rng) = (AppId::from(TableField::Arrival), fastrand::Rng::with_seed(0));
        let legacy = Txn { app_id: id.to_string(), version: i64::MAX, last_updated: None };
        let (mut txns, mut greatest) = (Txns::default(), BTreeMap::from([(legacy.app_id.clone(), legacy.clone())]));
        txns.read(legacy);
        for number in [0, 7, -1, 1 << 32, 0, i64::MIN, i64::MAX].into_iter().chain((0..200).map(|_| rng.i64(..))) {
            for txn in txns.write([(id.clone(), number)].into()).unwrap() {
                let last = greatest.insert(txn.app_id.clone(), txn.clone());
                assert!(txn.version > last.map_or(0, |last| last.version));
                txns.read(txn);
            }
            let mut reopened = Txns::default();
            greatest.values().rev().for_each(|txn| drop(reopened.read(txn.clone())));
            assert_eq!((txns.positions[&id], reopened.positions[&id]), (number, number));
            assert!(reopened.write(Positions::new()).unwrap().is_empty());
        }
    }
}
