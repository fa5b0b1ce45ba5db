//! Folds one table's changes onto what it holds, asking it and MongoDB for what the fold lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashSet;
use serde_json::Value;

use super::Shared;
use crate::decode::change::{Folded, Known, Lookup, Outcome, Steps};
use crate::lookup::Documents;
use crate::pipeline::lane::{Lane, Role};
use crate::record::{Floors, Identity, KeyHash, Place, Standing, Timeline};
use crate::source::Delivery;
use crate::table::{Allowance, Suspects};

pub struct Prepared {
    /// The flush's changes that are the table's, and that it did not have.
    pub members: Vec<usize>,
    pub duplicates: usize,
    pub folded: Folded,
    /// What the fold rested on.
    pub keys: Vec<KeyHash>,
    pub standings: Vec<Standing>,
    pub timeline: Timeline,
    pub floors: Floors,
    /// The stored rows whose values it read.
    pub read: HashSet<Place>,
}

impl Shared<'_> {
    pub fn identity(&self, member: usize) -> Option<Identity> {
        let change = &self.collected.changes[member];
        change.batch.origin.identity(change.message())
    }

    /// The messages of some changes, each once.
    pub fn identities(&self, members: &[usize]) -> Vec<Identity> {
        let mut identities: Vec<_> = members.iter().map_while(|member| self.identity(*member)).collect();
        identities.dedup_by_key(|identity| identity.id);
        identities
    }
}

impl Lane {
    pub(super) async fn prepare(
        &mut self,
        mut members: Vec<usize>,
        shared: &Shared<'_>,
        allowance: &Arc<Allowance>,
    ) -> Result<Prepared> {
        let (offered, all) = (members.len(), &shared.collected.changes);
        if self.role == Role::Routed {
            members.retain(|member| !all[*member].batch.origin.is_covered(all[*member].message(), &self.covered));
            if shared.delivery == Delivery::Queue
                && let Some(suspects) = Suspects::new(&shared.identities(&members))
            {
                let landed = self.table.already_landed(&suspects).await?;
                members.retain(|member| {
                    shared.identity(*member).is_none_or(|identity| landed.binary_search(&identity.id).is_err())
                });
            }
        }
        let (world, destination) = (self.table.store().world.clone(), self.destination()?);
        let changes = members.iter().map(|member| all[*member].clone()).collect();
        let mut steps =
            world.compute(move || Steps::new(changes, destination)).await.with_context(|| self.refusal())?;

        let mut known = Known {
            now: world.now(),
            forgotten_before: self.keys.forgotten_before(),
            documents: shared.documents.map(|_| Default::default()),
            ..Known::default()
        };
        if steps.key().is_empty() {
            self.keys.follow_timeline(&self.table).await?;
        } else {
            self.keys.sync(&self.table, steps.key()).await?;
        }
        (known.timeline, known.floors) = (self.keys.timeline().clone(), self.keys.floors(&self.table));
        if !steps.key().is_empty() {
            known.standings = self.keys.standings(&steps.keys).await?;
            known.vacated = self.keys.vacated(&steps.wanted_positions(&known)).await?;
            known.inherited = self.keys.marked(&steps.wanted_markers(&known)).await?;
            let (places, columns) = steps.wanted_rows(&known);
            known.rows = self.keys.fetch(&self.table, &places, &columns, allowance).await?;
        }
        loop {
            let outcome;
            (outcome, steps, known) =
                world.compute(move || Ok((steps.fold(&known)?, steps, known))).await.with_context(|| self.refusal())?;
            match (outcome, shared.documents, &mut known.documents) {
                (Outcome::NeedsLookup(ids), Some(database), Some(documents)) => {
                    documents.extend(look_up(database, ids).await?)
                }
                (Outcome::NeedsLookup(_), ..) => anyhow::bail!("a document is needed, and there is no --lookup"),
                (Outcome::Folded(folded), ..) => {
                    let (duplicates, keys) = (offered - members.len(), std::mem::take(&mut steps.keys));
                    return Ok(Prepared {
                        members,
                        duplicates,
                        folded: *folded,
                        keys,
                        standings: known.standings,
                        timeline: known.timeline,
                        floors: known.floors,
                        read: known.rows.into_keys().collect(),
                    });
                }
            }
        }
    }
}

async fn look_up(database: &dyn Documents, wanted: BTreeMap<usize, Lookup>) -> Result<Vec<(usize, Option<Value>)>> {
    let mut collections = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (key, Lookup { db, collection, id }) in wanted {
        collections.entry((db, collection)).or_default().extend([(key, id)]);
    }
    let mut documents = Vec::new();
    for ((db, collection), (keys, ids)) in collections {
        documents.extend(keys.into_iter().zip(database.find(&db, &collection, &ids).await?));
    }
    Ok(documents)
}
