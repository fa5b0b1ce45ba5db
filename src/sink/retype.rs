//! Rewrites that a table's columns ask for. Most run beside the pipeline, and a flush waits for the rest.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::budgets::Budgets;
use super::upkeep::FILE_BYTES;
use super::writer::TableWriter;
use crate::delta::{CommitOutcome, Definition, Effort, Packing, Revision, Rewrite, Stale, Table};
use crate::model::{Column, shell_word};

/// No message starts the rewrite of a larger table.
pub const MOST_BYTES: u64 = 32 << 30;

/// False if the table is too large for that, which is said.
pub async fn is_small_enough(table: &Table) -> Result<bool> {
    let is_small = table.data_bytes().await? <= MOST_BYTES;
    if !is_small {
        tracing::warn!(
            "{} waits for a rewrite, and no pipeline starts one above {} GiB; run: alluvium rewrite {}",
            table.name(),
            MOST_BYTES >> 30,
            shell_word(table.name())
        );
    }
    Ok(is_small)
}

/// Gives the columns what they want.
pub async fn rewrite(table: &mut Table, budgets: &Budgets) -> Result<()> {
    let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Full, memory: budgets.upkeep() };
    let revision = &Revision::default();
    let rewrite = Rewrite { revision, packing, is_automatic: true, is_rehearsal: false, progress: None };
    if let Some(done) = table.rewrite(&rewrite).await? {
        let changes = Some(done.changes.join(", ")).filter(|words| !words.is_empty());
        tracing::info!("rewrote {}: {}", table.name(), changes.as_deref().unwrap_or("move rescued values"));
    }
    Ok(())
}

impl TableWriter {
    /// Whether a flush that makes this of the table cannot land before its rewrite. A key, a partition's value or a
    /// rank cannot be rescued, and without deletion vectors each flush would replace the files that are being copied.
    pub(super) fn must_wait(&self, wanted: &Definition) -> bool {
        if !self.rewrites || self.table.layout().is_none() || !wanted.awaits_rewrite() {
            return false;
        }
        let sources = wanted.partitions.iter().filter_map(|partition| Some(partition.derivation.as_ref()?.of.clone()));
        let names = wanted.keying.key.iter().chain(wanted.partitions.iter().map(|partition| &partition.column));
        let order =
            self.options.decode.order_by.iter().filter_map(|name| Some(&Column::named(&wanted.columns, name)?.name));
        let mut needed = names.chain(order).map(|name| vec![name.clone()]).chain(sources);
        needed.any(|path| Column::at(&wanted.columns, &path).is_some_and(|it| it.notes.wanted_type.is_some()))
            || (!wanted.keying.key.is_empty() && !self.keys.settings.uses_deletion_vectors(wanted))
    }

    /// Records what the stored columns want, and rewrites the table. The flush is then to be gathered again.
    pub(super) async fn wait_for_rewrite(&mut self, wanted: &Definition, budgets: &Budgets) -> Result<()> {
        self.rewrites = is_small_enough(&self.table).await?;
        let Some(basis) = self.table.layout().filter(|_| self.rewrites).cloned() else { return Ok(()) };
        let (columns, world) = (wanted.columns.iter().take(basis.columns.len()), self.table.world().clone());
        let noted = basis.with_columns(&Vec::from_iter(columns.cloned()), &world)?;
        self.redefine(|table| Ok((*table == *basis && *table != noted).then(|| noted.clone()))).await?;
        let _permit = budgets.whole.permit(budgets.upkeep());
        let name = self.table.name().to_owned();
        rewrite(&mut self.table, budgets).await.with_context(|| format!("cannot rewrite {name}, as the next rows need"))
    }

    /// Commits a definition and nothing else, for as long as `change` gives one.
    pub(super) async fn redefine(&mut self, change: impl Fn(&Definition) -> Result<Option<Definition>>) -> Result<()> {
        while let Some(definition) = change(self.table.existing()?)? {
            let proposal = self.table.propose(Arc::new(definition), &self.options.name);
            if let CommitOutcome::Committed(_) | CommitOutcome::Stale(Stale::Positions) =
                self.table.commit(&proposal).await?
            {
                break;
            }
        }
        Ok(())
    }
}
