//! The groups of files that a compaction will rewrite. Their log actions wait on local disk when they are many.

use std::io::{BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

use super::choose::{Candidate, Packing};
use crate::delta::log::Wanted;
use crate::delta::log::actions::Add;
use crate::delta::{Table, disk_failure};

const HELD_BYTES: usize = 1 << 20;

pub struct Plan {
    pub groups: std::vec::IntoIter<Vec<Candidate>>,
    /// A line of JSON for each candidate, which starts at its number.
    actions: BufReader<SpooledTempFile>,
}

impl Plan {
    /// As it was when the plan was made, without its statistics.
    pub fn file(&mut self, candidate: &Candidate) -> Result<Add> {
        let mut line = String::new();
        self.actions.seek(SeekFrom::Start(candidate.number)).with_context(disk_failure)?;
        self.actions.read_line(&mut line).with_context(disk_failure)?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Table {
    pub(super) async fn plan_compaction(&self, packing: Packing) -> Result<Plan> {
        let mut actions = BufWriter::new(SpooledTempFile::new(HELD_BYTES));
        let groups = self.choose_groups(packing, &mut actions).await?.into_iter();
        let actions = actions.into_inner().map_err(|error| error.into_error()).with_context(disk_failure)?;
        Ok(Plan { groups, actions: BufReader::with_capacity(512, actions) })
    }

    pub async fn needs_optimizing(&self, packing: Packing) -> Result<bool> {
        Ok(!self.choose_groups(packing, &mut std::io::sink()).await?.is_empty())
    }

    async fn choose_groups(&self, packing: Packing, actions: &mut (dyn Write + Send)) -> Result<Vec<Vec<Candidate>>> {
        let (mut replay, mut candidates, mut written) = (self.log.replay(self.version(), Wanted::Files), Vec::new(), 0);
        while let Some(found) = replay.next().await? {
            for file in found.into_iter().filter_map(|action| action.add) {
                let Some(candidate) = packing.candidate(&file, written) else { continue };
                let line = serde_json::to_string(&Add { stats: None, ..*file })? + "\n";
                actions.write_all(line.as_bytes()).with_context(disk_failure)?;
                written += line.len() as u64;
                candidates.push(candidate);
            }
        }
        let is_mapped = self.definition().is_some_and(|definition| definition.has_deletion_vectors());
        Ok(packing.groups(candidates, if is_mapped { packing.most_rows() } else { u64::MAX }))
    }
}
