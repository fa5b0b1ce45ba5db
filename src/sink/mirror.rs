//! What a table needs when it is fed straight from its database: its migrations, its first copy, and rows read again.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};

use super::budgets::Budgets;
use super::flush::Tally;
use super::index::KeyIndex;
use super::retype::MOST_BYTES;
use super::stage::{FirstCopy, Staged};
use super::upkeep::FILE_BYTES;
use super::writer::{Role, Shared, TableWriter};
use crate::delta::{CommitOutcome, Definition, Effort, FileWriter, Packing, Revision, Rewrite, Split};
use crate::format::{ChangeEvent, Copied, Events, Migration, Parser, Reread};
use crate::model::{AppId, DatabaseField, Operation, Positions, Relation, SourceId, TableField, shell_word};
use crate::runtime::Allowance;
use crate::schema::rescued::count_misfits;

/// Why staging has given a flush back.
#[derive(Debug)]
pub enum Retreat {
    /// This database table's copied rows must be events, one by one.
    Expand(String),
    /// The source must look at its database again.
    Restart,
}

impl std::fmt::Display for Retreat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the flush must be gathered again")
    }
}

impl std::error::Error for Retreat {}

/// A worker that has lost its turn may still hold rows with the columns that the table had before.
fn check_not_past(table: &Definition, relation: &Relation) -> Result<(), Retreat> {
    if table.keying.is_past(relation) { Err(Retreat::Restart) } else { Ok(()) }
}

impl TableWriter {
    /// Fails if these events are straight from a database, and another worker has taken over since they were read.
    pub(super) fn check_not_overtaken(&self, events: &Events) -> Result<(), Retreat> {
        let origin = events.iter().find(|event| !event.is_reread).and_then(|event| event.batch.origin.database());
        if origin.is_some_and(|origin| origin.is_overtaken_in(&self.seen)) {
            return Err(Retreat::Restart);
        }
        let Some((table, relation)) = self.table.definition().zip(events.relation()) else { return Ok(()) };
        match &self.followed {
            // A slower worker has given the table an earlier form since.
            Some((known, seen))
                if Arc::ptr_eq(known, relation) && ![*seen, Some(relation.seen)].contains(&table.keying.seen) =>
            {
                Err(Retreat::Restart)
            }
            _ => check_not_past(table, relation),
        }
    }

    fn database_id(&self, field: DatabaseField) -> AppId {
        AppId::Source(self.options.name.as_str().into(), SourceId::Database(field))
    }

    /// One of many tables may be ahead of the root, and what is not from the log must not take it back.
    pub(super) fn without_retreat(&self, mut positions: Positions) -> Positions {
        use DatabaseField::{Changes, Log, Position, Time, TokenLength};
        let [new, own] = [&positions, &self.seen]
            .map(|all| [Log, Position, Changes].map(|it| all.get(&self.database_id(it)).copied()));
        if self.role == Role::Routed && new[0] == own[0] && new < own {
            positions.retain(|id, _| {
                !matches!(
                    id,
                    AppId::Source(_, SourceId::Token(_) | SourceId::Database(Position | Changes | TokenLength | Time))
                )
            });
        }
        positions
    }

    /// Commits what must come before these events. Nothing does, unless they are straight from a database.
    pub(super) async fn follow_database(&mut self, events: &Events, budgets: &Budgets, writes: bool) -> Result<()> {
        let Some(relation) = events.relation() else { return Ok(()) };
        self.check_not_overtaken(events)?;
        let mut firsts =
            events.iter().take(1).filter(|it| it.entry().is_some_and(|it| it.operation == Operation::BeginCopy));
        let is_new_log = firsts.any(|it| it.batch.origin.database().is_some_and(|it| !it.is_known_to(&self.seen)));
        let is_copied = |event: &ChangeEvent| event.entry().is_some_and(|it| it.operation == Operation::BeginCopy);
        let keeps_past = self.options.history.is_some() || self.options.decode.marks_deletes;
        if keeps_past && self.table.stored(TableField::Arrival).is_some() && events.iter().take(1).any(is_copied) {
            self.warn(format!(
                "{} is copied again, so its history and its marked rows have the outcome of the changes that had not \
                 landed yet, and not each of them",
                self.table.name()
            ));
        }
        if self.followed.as_ref().is_none_or(|(known, _)| !Arc::ptr_eq(known, relation)) {
            self.check_relation(relation).await.with_context(|| self.refusal())?;
            if writes {
                let name = self.table.name().to_owned();
                self.migrate(relation, budgets).await.with_context(|| format!("cannot give {name} its new columns"))?;
            }
            self.followed = Some((relation.clone(), self.table.definition().and_then(|it| it.keying.seen)));
        }
        while is_new_log
            && writes
            && let Some(definition) = self.table.definition().cloned()
        {
            // An epoch that began amid another worker's copy would have that copy's end remove its first rows.
            let log = self.database_id(DatabaseField::Log);
            ensure!(self.table.positions().get(&log) == self.seen.get(&log), Retreat::Restart);
            let mut proposal = self.table.propose(definition, &self.options.name);
            if !KeyIndex::begin_epoch(&self.table, &mut proposal)
                || matches!(self.table.commit(&proposal).await?, CommitOutcome::Committed(_))
            {
                break;
            }
        }
        Ok(())
    }

    /// A copy removes the rows that it lacks, and a renamed column must not slip past the options that name it.
    async fn check_relation(&self, relation: &Relation) -> Result<()> {
        let (name, options) = (relation.full_name(), &self.options.decode);
        let source = self.table.layout().and_then(|table| table.keying.source.as_deref());
        let is_its_mirror = source.is_some_and(|source| source == name || name.ends_with(&format!(".{source}")));
        if !is_its_mirror && !self.options.reconfigures && self.table.has_files().await? {
            let has = source.map_or("has rows from elsewhere".to_owned(), |source| format!("mirrors {source}"));
            bail!("it {has}, and a copy of {name} would replace them; choose another path, or pass --reconfigure");
        }
        let is_named = |name: &str| options.hides(name) || options.rules.writes(name) || options.rules.names(name);
        for field in &relation.fields {
            let is_lost = |old: &&String| match options.hides(old) {
                true => !options.hides(&field.name) && !options.rules.writes(&field.name),
                false => is_named(old) && !is_named(&field.name),
            };
            let is_guarded = |old: &&String| !self.options.reconfigures || options.hash.touches(old);
            if let Some(old) = field.former_names.iter().filter(is_guarded).find(is_lost) {
                bail!(
                    "{name} has renamed {old:?} to {:?}, and --drop, --hash, --transform or --where has only the old name; \
                     give them the new one too, as in --{} {}",
                    field.name,
                    if options.hash.touches(old) { "hash" } else { "drop" },
                    shell_word(&field.name)
                );
            }
        }
        Ok(())
    }

    async fn migrate(&mut self, relation: &Arc<Relation>, budgets: &Budgets) -> Result<()> {
        self.table.refresh().await?;
        let Some(layout) = self.table.layout().cloned() else { return Ok(()) };
        let destination = self.destination(Some(&layout))?;
        let (key, relation) = (destination.keying_of(relation)?.key, relation.clone());
        if !destination.changes.adds() || relation.fields.is_empty() {
            return Ok(());
        }
        let migrate = move |table: &Definition| {
            check_not_past(table, &relation)?;
            let options = &destination.options;
            let is_left_out = |name: &str| options.drop.removes(name) || options.rules.writes(name);
            let stored = (&table.columns[..], &table.partitions[..], &table.keying);
            Migration::new(stored, (&relation, &key), is_left_out, |name| options.hash.touches(name))
        };
        let (migration, world) = (migrate(&layout)?, self.table.world().clone());
        if migration.changes.is_empty() {
            let grown = |table: &Definition| {
                let Migration { columns, keying, .. } = migrate(table)?;
                (columns != table.columns)
                    .then(|| table.with_columns(&columns, &world)?.with_keying(keying))
                    .transpose()
            };
            return self.redefine(grown).await;
        }
        let (name, changes) = (self.table.name().to_owned(), migration.changes.join(", "));
        if migration.only_drops && self.table.data_bytes().await? > MOST_BYTES {
            tracing::warn!(
                "{name} is too large to be rewritten only to {changes}; do it with `alluvium rewrite --drop`"
            );
            return Ok(());
        }
        tracing::info!("rewriting {name} as its database has changed: {changes}");
        let _permit = budgets.whole.permit(budgets.upkeep());
        let revision = &Revision { migrate: Some(Arc::new(migrate)), ..Revision::default() };
        let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Full, memory: budgets.upkeep() };
        let rewrite = Rewrite { revision, packing, is_automatic: false, is_rehearsal: false, progress: None };
        self.table.rewrite(&rewrite).await.map(drop)
    }

    /// How a first copy's batches are to be decoded. `None` if their rows must be events, one by one.
    pub(super) async fn plan_copy(&self, events: &Events, id: i64) -> Result<Option<Copied>> {
        if self.table.stored(TableField::FirstCopy) != Some(id) && self.table.has_files().await? {
            return Ok(None);
        }
        Copied::new(events, self.destination(self.table.definition())?).with_context(|| self.refusal())
    }

    pub(super) async fn stage_copy(&mut self, events: Events, id: i64, shared: &Shared<'_>) -> Result<Staged> {
        let expand = || Retreat::Expand(events.relation().map(|it| it.full_name()).unwrap_or_default());
        let (mut plan, world) = (self.plan_copy(&events, id).await?.ok_or_else(expand)?, self.table.world().clone());
        'again: loop {
            let grown = Definition::grown(self.table.definition(), &plan.columns, plan.partitions(), &world)?;
            let definition = self.with_keying(grown, plan.keying())?;
            let (mut files, mut tally) =
                (FileWriter::new(self.table.store().clone(), definition.clone(), shared.limits), Tally::default());
            let decode = |event: &ChangeEvent| {
                let (plan, event, definition) = (plan.clone(), event.clone(), definition.clone());
                move || {
                    Ok(match plan.decode(&event)? {
                        Ok((rows, remarks)) => Ok((
                            [rows.num_rows(), count_misfits(&rows, &plan.columns)],
                            remarks,
                            Split::new(rows, &definition)?,
                        )),
                        Err(hitch) => Err(hitch),
                    })
                }
            };
            let jobs = Vec::from_iter(events.iter().map(decode));
            let mut decoded = stream::iter(jobs).map(|job| world.compute(job)).buffered(2 * world.cores());
            while let Some(piece) = decoded.next().await.transpose()? {
                let ([rows, rescued], remarks, split) = match piece {
                    Ok(piece) => piece,
                    Err(hitch) => {
                        let events = events.clone();
                        let overcome = move || Ok(plan.overcome(hitch, &events)?.then_some(plan));
                        plan = world.compute(overcome).await.with_context(|| self.refusal())?.ok_or_else(expand)?;
                        continue 'again;
                    }
                };
                let counts = &mut tally.counts;
                (counts.rows, counts.rescued) = (counts.rows + rows as u64, counts.rescued + rescued as u64);
                tally.remarks.extend(remarks);
                files.push(split).await?;
            }
            drop(decoded);
            tally.counts.taken = tally.counts.rows;
            let stamps = [(TableField::FirstCopy, id), (TableField::Arrival, plan.rank.arrival)];
            let copy = Some(FirstCopy { events, stamps });
            return Ok(Staged { tally, definition, files: Some(files), merged: None, copy });
        }
    }
}

/// The events, after the rows that their database has now for the keys that they could not complete.
pub(super) async fn with_reread(
    events: &Events,
    Reread { event, key, keys }: Reread,
    allowance: &Allowance,
) -> Result<Events> {
    let (origin, relation) =
        event.batch.origin.database().zip(event.relation()).context("there is no database to ask")?;
    let batches = origin.reread(relation.clone(), key, keys).await?.ok_or(Retreat::Restart)?;
    allowance.take(0, batches.iter().map(|batch| batch.memory() * 2).sum())?;
    let mut reread = Parser::parse_reread(batches);
    let first = events.iter().next().map_or(0, |first| first.rank.arrival);
    reread.iter_mut().for_each(|it| (it.rank.arrival, it.messages_before) = (first, event.messages_before));
    ensure!(!reread.is_empty(), "{} gave no answer for a key", relation.full_name());
    Ok(reread.into_iter().chain(events.iter().cloned()).collect())
}
