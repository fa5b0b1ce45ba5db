//! Makes a table's share ready to commit. Changes are folded onto what the table holds, which is read for what they
//! lack.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use foldhash::HashSet;
use serde_json::Value;

use super::flush::{Appended, Tally};
use super::index::{DeletionVectors, KeyIndex};
use super::mirror::with_reread;
use super::positions::receipts_of;
use super::writer::{Role, Shared, TableWriter};
use crate::delta::{Definition, FileWriter, IdsToCheck};
use crate::format::{ChangeDecoder, Events, Folded, Outcome};
use crate::lookup::Documents;
use crate::merge::{Known, Lookup, Row};
use crate::meter::Counts;
use crate::model::{Column, KeyHash, Keying, RANK_COLUMNS, RowAddress, Style, TableField, Type};
use crate::runtime::{Allowance, World};
use crate::schema::rescued::count_misfits;

/// Short messages may need much memory: for the nulls of a wide table, and for long stored values.
pub struct Allowances {
    pub nulls: Arc<Allowance>,
    pub stored: Arc<Allowance>,
}

impl Allowances {
    pub fn new(each: impl Fn() -> Arc<Allowance>) -> Self {
        Self { nulls: each(), stored: each() }
    }
}

pub struct Staged {
    pub tally: Tally,
    /// The table's, once it has the rows.
    pub definition: Arc<Definition>,
    /// Until they are uploaded.
    pub files: Option<FileWriter>,
    /// `None` for rows that came as Parquet.
    pub merged: Option<Box<Merged>>,
    pub copy: Option<FirstCopy>,
}

/// What a commit needs of a first copy's batches, besides their Parquet.
pub struct FirstCopy {
    pub events: Events,
    pub stamps: [(TableField, i64); 2],
}

/// Events, folded.
pub struct Merged {
    /// Those that the table did not have.
    pub events: Events,
    pub folded: Folded,
    pub keys: Vec<KeyHash>,
    /// What the fold rested on.
    pub known: Known,
    /// The stored rows whose values it read.
    pub read: HashSet<RowAddress>,
}

impl TableWriter {
    /// `None` if the rows were written for columns that the table does not have.
    pub fn stage_rows(&self, Appended { basis, definition, files, tally }: Appended) -> Option<Staged> {
        let definition = match self.table.definition() {
            current if current == basis.as_ref() => definition,
            current => current.filter(|current| current.same_layout(&definition))?.clone(),
        };
        Some(Staged { tally, definition, files: Some(files), merged: None, copy: None })
    }

    /// Whether a first copy's batches can land whole. True of any other events.
    pub(super) async fn takes_whole(&self, events: &Events) -> Result<bool> {
        match events.first_copy() {
            Some(id) => Ok(self.plan_copy(events, id).await?.is_some()),
            None => Ok(true),
        }
    }

    pub async fn stage(&mut self, mut events: Events, shared: &Shared<'_>, allowances: &Allowances) -> Result<Staged> {
        let offered = events.len();
        self.check_recipe()?;
        self.check_not_overtaken(&events)?;
        if self.role == Role::Routed {
            self.remove_landed(&mut events).await?;
        }
        // A database's position moves while nothing changes, which is no reason to build the index.
        if let Some(definition) = self.table.definition().filter(|it| events.len() == 0 && it.keying.relation.is_some())
        {
            let tally =
                Tally { counts: Counts { duplicates: offered as u64, ..Counts::default() }, ..Tally::default() };
            return Ok(Staged { tally, definition: definition.clone(), files: None, merged: None, copy: None });
        }
        if let Some(id) = events.first_copy() {
            return self.stage_copy(events, id, shared).await;
        }
        let (world, duplicates) = (self.table.store().world.clone(), (offered - events.len()) as u64);
        let (decoder, known, mut folded) = 'decode: loop {
            let destination = self.destination(self.table.definition())?;
            let mut decoder = ChangeDecoder::new(events.clone(), destination, &allowances.nulls, &world)
                .await
                .with_context(|| self.refusal())?;
            let mut known = Arc::new(self.read_for(&decoder, shared, &allowances.stored).await?);
            loop {
                match (decoder.fold(&known).await.with_context(|| self.refusal())?, shared.documents) {
                    (Outcome::Folded(folded), _) => break 'decode (decoder, known, *folded),
                    (Outcome::NeedsReread(keys), _) => {
                        break events = with_reread(&events, *keys, &allowances.stored).await?;
                    }
                    (Outcome::NeedsLookup(ids), Some(database)) => Arc::make_mut(&mut known)
                        .documents
                        .get_or_insert_default()
                        .extend(look_up(database, ids).await?),
                    (Outcome::NeedsLookup(_), None) => bail!("a document is needed, and there is no --lookup"),
                }
            }
        };
        self.settle_hints(&mut folded, &known).await?;
        let counts = Counts {
            rows: folded.rows.iter().map(|rows| rows.num_rows() as u64).sum(),
            duplicates,
            dead_letters: folded.letters.len() as u64,
            rescued: folded.rows.iter().map(|rows| count_misfits(rows, &folded.columns) as u64).sum(),
            filtered: folded.filtered as u64,
            outdated: folded.outdated as u64,
            taken: folded.applied as u64,
            ..Counts::default()
        };
        let tally = Tally {
            counts,
            letters: std::mem::take(&mut folded.letters),
            remarks: std::mem::take(&mut folded.remarks),
            ..Tally::default()
        };
        let (definition, mut known) = (self.definition_after(&folded)?, Arc::unwrap_or_clone(known));
        let (keys, read) = (decoder.batch().keys.clone(), std::mem::take(&mut known.rows).into_keys().collect());
        Ok(Staged {
            tally,
            definition,
            files: None,
            merged: Some(Box::new(Merged { events, folded, keys, known, read })),
            copy: None,
        })
    }

    /// A routed table may be ahead of the root.
    async fn remove_landed(&mut self, events: &mut Events) -> Result<()> {
        self.look_up_objects(events).await?;
        self.unfenced.remove_from(events);
        if !self.covered.is_empty() {
            events.retain(|event| !event.batch.origin.is_covered(event.message(), &self.covered));
        }
        if let Some(ids) = IdsToCheck::new(&receipts_of(events).messages) {
            let landed = self.table.already_landed(&ids).await?;
            events.retain(|event| {
                event
                    .batch
                    .origin
                    .receipt(event.message())
                    .is_none_or(|receipt| landed.binary_search(&receipt.id()).is_err())
            });
        }
        Ok(())
    }

    /// What the fold must know of the table.
    async fn read_for(
        &mut self,
        decoder: &ChangeDecoder,
        shared: &Shared<'_>,
        allowance: &Arc<Allowance>,
    ) -> Result<Known> {
        let (batch, dialect, key) = (decoder.batch(), decoder.dialect(), &decoder.keying().key);
        if key.is_empty() {
            self.keys.follow_timeline(&self.table).await?
        } else {
            self.keys.sync(&self.table, key).await?
        }
        let mut known = Known {
            now: self.table.store().world.now(),
            forgotten_before: self.keys.forgotten_before(),
            documents: shared.documents.map(|_| Default::default()),
            timeline: self.keys.timeline().clone(),
            floors: self.keys.floors(&self.table),
            ..Known::default()
        };
        if decoder.keying().is_keyless() {
            (known.key_states, known.run) = (self.keys.equals(&batch.keys).await?, KeyIndex::run(&self.table));
            let wanted = batch.wanted_equals(&known);
            known.rows = self.keys.fetch(&self.table, &wanted.rows, decoder.stored_columns(&wanted), allowance).await?;
        } else if !key.is_empty() {
            known.key_states = self.keys.key_states(&batch.keys).await?;
            self.rank_by_column(&mut known, allowance).await?;
            let (key_changes, mut positions) = (batch.key_change_positions(dialect), batch.displaced_positions(&known));
            positions.extend(&key_changes);
            known.vacated = self.keys.vacated(&positions).await?;
            known.inherited = self.keys.marked(&batch.wanted_markers(&known, dialect)).await?;
            let wanted = batch.wanted_rows(&known, &key_changes, dialect);
            known.rows = self.keys.fetch(&self.table, &wanted.rows, decoder.stored_columns(&wanted), allowance).await?;
        }
        Ok(known)
    }

    /// With `--order-by`: gives a position to the stored rows that have only that column.
    async fn rank_by_column(&self, known: &mut Known, allowance: &Arc<Allowance>) -> Result<()> {
        let (columns, name) =
            (self.table.layout().map_or(&[][..], |it| &it.columns), self.options.decode.order_by.as_ref());
        let Some(column) = name.and_then(|name| Column::named(columns, name)) else { return Ok(()) };
        // A position that was stored before the column widened is on another scale.
        let may_have_widened = column.kind == Type::Double;
        let states = Vec::from_iter(
            known
                .key_states
                .iter_mut()
                .filter(|it| it.rank.is_some_and(|rank| rank.position.is_none() || may_have_widened)),
        );
        let rows = self
            .keys
            .fetch(&self.table, &Vec::from_iter(states.iter().filter_map(|it| it.row)), vec![column.clone()], allowance)
            .await?;
        for state in states {
            if let (Some(Row::Typed(row)), Some(rank)) = (state.row.and_then(|place| rows.get(&place)), &mut state.rank)
            {
                rank.position = row.ordinal(&column.name);
            }
        }
        Ok(())
    }

    fn definition_after(&self, folded: &Folded) -> Result<Arc<Definition>> {
        let (basis, world) = (self.table.definition(), &self.table.store().world);
        let is_noted = self.table.layout().is_some_and(|table| !folded.columns.starts_with(&table.columns));
        let is_newly_marked =
            self.table.layout().is_some_and(|table| table.keying.marks_deletes != folded.keying.marks_deletes);
        // A database's table is there even while it has no rows.
        let is_described = folded.keying.relation.is_some()
            && folded.columns.len() > RANK_COLUMNS.len()
            // Only a document shows whether its collection has the partitions' fields.
            && (folded.keying.style != Some(Style::Documents) || self.options.partition_by.is_empty())
            && folded.partitions.iter().all(|it| Column::find(&folded.columns, &it.column).is_some());
        let definition = match self.role {
            Role::Root => return Definition::or_blank(basis, &[], world),
            _ if folded.rows.is_empty()
                && folded.marked.is_empty()
                && folded.steps.rows.is_empty()
                && !is_newly_marked
                && !is_noted
                && !is_described =>
            {
                with_key_types(Definition::or_blank(basis, &folded.columns, world)?, folded, world)?
            }
            _ => Definition::grown(basis, &folded.columns, &folded.partitions, world)?,
        };
        self.with_keying(definition, &folded.keying)
    }

    /// The definition with its key, and with deletion vectors if it is to have them.
    pub(super) fn with_keying(&self, mut definition: Arc<Definition>, keying: &Keying) -> Result<Arc<Definition>> {
        if !keying.key.is_empty() && definition.keying != *keying {
            definition = Arc::new(Definition::clone(&definition).with_keying(keying.clone())?);
        }
        let wants_vectors = self
            .options
            .keys
            .deletion_vectors
            .map_or(self.table.layout().is_none(), |wanted| wanted == DeletionVectors::On);
        if wants_vectors && self.options.decode.is_keyed() && !definition.has_deletion_vectors() {
            definition = Arc::new(Definition::clone(&definition).with_deletion_vectors());
        }
        Ok(definition)
    }
}

/// A table with no rows keeps the types by which its markers' keys were hashed, or its first rows could choose others.
fn with_key_types(table: Arc<Definition>, folded: &Folded, world: &World) -> Result<Arc<Definition>> {
    if !table.is_blank() || (folded.effects.deleted.is_empty() && folded.effects.held.is_empty()) {
        return Ok(table);
    }
    let mut columns = table.columns.clone();
    for key in folded.keying.key.iter().filter_map(|name| Column::named(&folded.columns, name)) {
        match Column::find(&columns, &key.name) {
            Some(index) if columns[index].kind == key.kind => {}
            Some(index) => columns[index] = key.clone(),
            None => columns.push(key.clone()),
        }
    }
    Ok(if columns == table.columns { table } else { Arc::new(table.with_columns(&columns, world)?) })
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
