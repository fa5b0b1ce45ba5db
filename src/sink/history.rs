//! `--history`: a second table with every change to a keyed one.
//!
//! It is kept exactly once as the dead letters are: its files are uploaded first and named in the main commit's note,
//! and then whoever comes to them publishes those notes in order.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow_schema::{Schema, SchemaRef};

use super::budgets::Budgets;
use super::mirror::Retreat;
use super::upkeep::FILE_BYTES;
use super::writer::{Role, TableWriter};
use crate::delta::log::note::SideNote;
use crate::delta::read::conformed;
use crate::delta::{
    CommitOutcome, Definition, Effort, Location, Outlet, Packing, Proposal, Revision, Rewrite, Store, Table, Version,
    WriterLimits,
};
use crate::format::{Accepted, Events};
use crate::merge::StepKind;
use crate::model::{
    ARRIVAL, AppId, Column, DELETED, POSITION, RANK_COLUMNS, TableField, Timestamp, Type, UTC, arrow_fields,
};
use crate::runtime::World;
use crate::schema::{Rename, free_name};

const SEQUENCE: &str = "_sequence";
/// In a column's metadata: its database table's id and its number there, which outlive a rename.
const ORIGIN: &str = "alluvium.origin";
/// In a column's metadata: how often the main table has changed its type.
const RETYPED: &str = "alluvium.retyped";
const MOST_REWRITES: usize = 4;
const OWN: [(&str, Type); 4] =
    [("_op", Type::String), (POSITION, Type::Long), ("_changed_at", Type::Timestamp), (SEQUENCE, Type::Long)];

pub struct History {
    pub table: Table,
    /// The main table's `txn` for the latest note about it.
    chain: AppId,
}

/// The history lacks changes that can no longer be published.
#[derive(Debug)]
struct Missing(String);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// Writes one commit's changes.
pub struct Recorder {
    outlet: Outlet,
    /// Those that the rows fill. The rest are the history's own, and come first.
    columns: Vec<Column>,
    schema: SchemaRef,
    chain: AppId,
    /// The sequence number before this commit's first.
    last: i64,
    /// The history has no note yet, so it begins with the rows that the table has.
    pub is_first: bool,
    world: World,
}

/// By its present name alone.
fn find(columns: &[Column], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.name.eq_ignore_ascii_case(name))
}

/// Adds what `ours` lack of `theirs`, at any depth. True if some type differs too.
fn grow(ours: &mut Vec<Column>, theirs: &[Column]) -> bool {
    let mut differs = false;
    for theirs in theirs {
        let Some(index) = find(ours, &theirs.name) else {
            ours.push(loose(theirs));
            continue;
        };
        differs |= match (&mut ours[index].kind, &theirs.kind) {
            (Type::Struct(members), Type::Struct(others)) => grow(members, others),
            (kind @ Type::Array(_), Type::Array(_)) | (kind @ Type::Map(_), Type::Map(_)) => {
                let mut children = kind.children().to_vec();
                let differs = grow(&mut children, theirs.kind.children());
                kind.children_mut().iter_mut().zip(children).for_each(|(child, grown)| *child = grown);
                differs
            }
            (kind, other) => kind.to_string() != other.to_string(),
        };
    }
    differs
}

/// The history may have the main table's new type already, from a writer that lost. Its columns must change all the
/// same, since that stops a slower writer that is about to give it the old type.
fn count_retypes(ours: &mut [Column], theirs: &[Column]) {
    for mut theirs in theirs.iter().cloned() {
        let mut count = 0;
        theirs.visit(&mut |column| count += column.notes.former_types.len() as u64);
        let Some(metadata) = find(ours, &theirs.name).map(|index| &mut ours[index].metadata) else { continue };
        if count > metadata.get(RETYPED).and_then(|known| known.as_u64()).unwrap_or(0) {
            metadata.insert(RETYPED.to_owned(), count.into());
        }
    }
}

/// The renames that `ours` need to be like `theirs`, or if there are none, the types.
fn revision(ours: &[Column], theirs: &[Column]) -> Revision {
    let rename = |column: &Column| {
        let is_left = |name: &&String| find(ours, name).is_some() && find(theirs, name).is_none();
        Some(Rename { old: vec![column.notes.former_names.iter().rfind(is_left)?.clone()], new: column.name.clone() })
    };
    let moved = |column: &Column| {
        let origin = column.metadata.get(ORIGIN)?;
        let old = ours.iter().find(|it| it.metadata.get(ORIGIN) == Some(origin) && it.name != column.name)?;
        Some(match find(ours, &column.name).map(|index| &ours[index]).filter(|it| it.name != old.name) {
            // Its name is taken, as in a swap, and is given up first.
            Some(other) => Rename { old: vec![other.name.clone()], new: free_name(&other.name, ours.iter()) },
            None => Rename { old: vec![old.name.clone()], new: column.name.clone() },
        })
    };
    let mut renames = Vec::from_iter(theirs.iter().find_map(moved));
    if renames.is_empty() {
        renames.extend(theirs.iter().filter(|it| find(ours, &it.name).is_none()).filter_map(rename));
    }
    let differs = |column: &&Column| renames.is_empty() && grow(&mut ours.to_vec(), std::slice::from_ref(column));
    let types =
        if grow(&mut ours.to_vec(), theirs) { theirs.iter().filter(differs).map(loose).collect() } else { Vec::new() };
    Revision { renames, types, ..Revision::default() }
}

/// Two writers may infer two types for a new column. The main table's commit decides between them before the history
/// is retyped, or it could take one's files under the other's type.
async fn settle_types(main: &Table, to: &Definition, retyped: &[Column]) -> Result<()> {
    let mut columns = main.layout().map(|it| it.columns.clone()).unwrap_or_default();
    for column in to.columns.iter().filter(|it| find(retyped, &it.name).is_some()) {
        match find(&columns, &column.name) {
            Some(index) if columns[index].kind.to_string() == column.kind.to_string() => {}
            Some(index) => columns[index] = column.clone(),
            None => columns.push(column.clone()),
        }
    }
    let settled = match main.layout() {
        Some(own) if own.columns == columns => return Ok(()),
        Some(own) => own.with_columns(&columns, main.world())?,
        None => to.clone(),
    };
    let mut main = main.fork();
    let proposal = main.propose(Arc::new(settled), "");
    main.commit(&proposal).await?;
    Err(Retreat::Restart.into())
}

/// With none of the main table's notes and constraints.
fn loose(column: &Column) -> Column {
    let origin = column.metadata.get(ORIGIN).cloned();
    let mut column = Column { nullable: true, ..column.clone() };
    column.visit(&mut |column| {
        let field = column.notes.field.clone();
        (column.notes, column.metadata) = Default::default();
        (column.notes_mut().field, column.notes_mut().is_fixed) = (field, true);
    });
    column.metadata.extend(origin.map(|origin| (ORIGIN.to_owned(), origin)));
    column
}

impl History {
    async fn open(store: Store, main: &Store) -> Result<Self> {
        let (place, inside) = (store.identity(), store.identity().strip_prefix(main.identity()));
        ensure!(
            inside
                .is_none_or(|rest| !rest.is_empty() && rest.strip_prefix('/').is_none_or(|rest| rest.starts_with('_'))),
            "a vacuum of {} would delete the history {}; give --history a place outside the table",
            main.name(),
            store.name()
        );
        let (chain, table) = (AppId::History(place.into()), Table::open_to_write(store.clone()).await?);
        ensure!(
            table.definition().is_none_or(|it| Self::is_one(it)),
            "{} is a table of something else than history; give --history another place",
            table.name()
        );
        Ok(Self { table, chain })
    }

    pub fn is_one(table: &Definition) -> bool {
        table.columns.iter().map(|column| &*column.name).take(OWN.len()).eq(OWN.map(|(name, _)| name))
    }

    /// Where a table has sent its history last.
    pub fn place_of(main: &Table) -> Option<Location> {
        let chains = main
            .positions()
            .iter()
            .filter_map(|(id, version)| if let AppId::History(place) = id { Some((version, place)) } else { None });
        chains.max()?.1.parse().ok()
    }

    /// That history, with all that has been decided for it.
    pub async fn of(main: &Table, store: Store) -> Result<Self> {
        let mut history = Self::open(store, main.store()).await?;
        history.publish(main).await.map(|()| history)
    }

    fn version(table: &Table, id: &AppId) -> Option<Version> {
        table.positions().get(id).and_then(|version| u64::try_from(*version).ok()).map(Version)
    }

    /// Brings it up to what the main table has decided.
    pub async fn publish(&mut self, main: &Table) -> Result<()> {
        let (Some(latest), Some(definition)) = (Self::version(main, &self.chain), main.definition()) else {
            return Ok(());
        };
        let (id, mut notes, mut next) = (AppId::Published(definition.id().into()), Vec::new(), Some(latest));
        while let Some(version) = next.filter(|next| Some(*next) > Self::version(&self.table, &id)) {
            let note = main.log.note(version).await?.and_then(|note| note.history);
            if note.is_none() || self.table.version().is_none() {
                self.table.refresh().await?;
                if Some(version) <= Self::version(&self.table, &id) {
                    break;
                }
            }
            let Some(note) = note.filter(|_| self.table.version().is_some()) else {
                bail!(Missing(format!(
                    "the history of version {version} of {} is missing from {}; restore it, or give --history a new place",
                    main.name(),
                    self.table.name()
                )));
            };
            next = note.previous.filter(|previous| *previous < version);
            notes.push((version, note.add));
        }
        for (version, files) in notes.into_iter().rev() {
            while Self::version(&self.table, &id) < Some(version) {
                let mut proposal = self.table.propose(self.table.existing()?.clone(), "history");
                proposal.adds.clone_from(&files);
                proposal.move_positions(&[(id.clone(), version.0 as i64)].into(), self.table.positions());
                if let CommitOutcome::Committed(_) = self.table.commit(&proposal).await? {
                    self.table.checkpoint_if_due().await;
                }
            }
        }
        Ok(())
    }

    /// All that was written with the old columns is published first.
    async fn rewrite(&mut self, main: &Table, revision: &Revision, budgets: &Budgets) -> Result<()> {
        let mut now = main.fork();
        now.refresh().await?;
        // It is this writer that has the old columns.
        ensure!(now.definition().map(|it| &it.columns) == main.definition().map(|it| &it.columns), Retreat::Restart);
        self.publish(&now).await?;
        let _permit = budgets.whole.permit(budgets.upkeep());
        let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Full, memory: budgets.upkeep() };
        let rewrite = Rewrite { revision, packing, is_automatic: false, is_rehearsal: false, progress: None };
        self.table.rewrite(&rewrite).await.map(drop)
    }

    /// It is known to be a table's by that one's id, and until its first rows by the `claim` of that one's place.
    fn check_owner(&self, main: &Definition, claim: &AppId) -> Result<()> {
        let ids = || self.table.positions().iter().filter(|(id, _)| matches!(id, AppId::Published(_)));
        let is_own = match ids().any(|(_, version)| *version >= 0) {
            true => self.table.positions().contains_key(&AppId::Published(main.id().into())),
            false => ids().all(|(id, _)| id == claim),
        };
        ensure!(is_own, "it is the history of another table, or of one that was deleted; give --history a new place");
        Ok(())
    }

    /// Gives it the columns of the main table as that is about to be. They are renamed and retyped alike, and never
    /// dropped.
    async fn follow(&mut self, main: &Table, to: &Definition, budgets: &Budgets) -> Result<Arc<Definition>> {
        let is_kept =
            |it: &&Column| !(RANK_COLUMNS.contains(&&*it.name) || (to.keying.marks_deletes && it.name == DELETED));
        let mut wanted = Vec::from_iter(to.columns.iter().filter(is_kept).cloned());
        for column in &mut wanted {
            let origin = to.keying.relation.zip(to.keying.numbers.get(column.field()));
            column
                .metadata
                .extend(origin.map(|(table, number)| (ORIGIN.to_owned(), format!("{table}.{number}").into())));
        }
        let claim = AppId::Published(format!("@{}", main.store().identity()).into());
        if let Some((name, _)) = OWN.iter().find(|(name, _)| Column::find(&wanted, name).is_some()) {
            bail!("a history needs the name {name:?} for a column of its own; leave that field out with --drop");
        }
        let (world, mut rewrites) = (main.world().clone(), 0);
        let mut was_owned = self.check_owner(to, &claim).is_ok();
        if !was_owned {
            // Another writer may have made the table meanwhile, with an id of its own.
            let mut now = main.fork();
            now.refresh().await?;
            ensure!(now.version() == main.version(), Retreat::Restart);
        }
        loop {
            let current = self.table.definition().cloned();
            let own = || OWN.map(|(name, kind)| Column::new(name, kind)).to_vec();
            let mut columns = current.as_ref().map_or_else(own, |it| it.columns.clone());
            let is_owned = self.check_owner(to, &claim);
            ensure!(is_owned.is_ok() || !std::mem::take(&mut was_owned), Retreat::Restart);
            is_owned?;
            // A name that a column has given up is free for another.
            let has_aliases = columns.iter().any(|column| !column.notes.former_names.is_empty());
            columns.iter_mut().for_each(|column| column.notes_mut().former_names.clear());
            let revision = revision(&columns, &wanted);
            let must_rewrite = !revision.renames.is_empty() || !revision.types.is_empty();
            if must_rewrite && !has_aliases {
                // Another writer may have done it.
                let known = self.table.version();
                self.table.refresh().await?;
                if self.table.version() != known {
                    continue;
                }
                settle_types(main, to, &revision.types).await?;
                rewrites += 1;
                ensure!(
                    rewrites <= MOST_REWRITES + wanted.len(),
                    "its columns cannot be given the table's types; give --history a new place"
                );
                let basis = current.map(|it| it.columns.clone());
                self.rewrite(main, &Revision { basis, ..revision }, budgets).await?;
                continue;
            }
            if !must_rewrite {
                grow(&mut columns, &wanted);
                count_retypes(&mut columns, &wanted);
            }
            let mut definition = Definition::grown(current.as_ref(), &columns, &[], &world)?;
            if definition.hashed != to.hashed && current.is_none() {
                definition = Arc::new(Definition::clone(&definition).with_hashed(to.hashed.clone())?);
            }
            if current.as_ref() == Some(&definition) {
                return Ok(definition);
            }
            let mut proposal = self.table.propose(definition, "history");
            proposal.is_exclusive = current.is_none();
            proposal.stamp(current.is_none().then(|| (claim.clone(), -1)));
            self.table.commit(&proposal).await?;
        }
    }
}

impl Recorder {
    pub async fn push(&mut self, rows: RecordBatch, changes: &[Accepted]) -> Result<()> {
        let own: [ArrayRef; 4] = [
            Arc::new(StringArray::from_iter_values(changes.iter().map(|it| it.kind.name()))),
            Arc::new(Int64Array::from_iter(changes.iter().map(|it| it.position))),
            Arc::new(
                TimestampMicrosecondArray::from_iter_values(changes.iter().map(|it| it.time.0)).with_timezone(UTC),
            ),
            Arc::new(Int64Array::from_iter_values(changes.iter().map(|it| self.last + it.number))),
        ];
        let rows = conformed(rows, &self.columns, &self.world)?;
        self.outlet.push(RecordBatch::try_new(self.schema.clone(), [&own[..], rows.columns()].concat())?).await
    }

    /// Stored rows, which are as old as their arrival.
    pub async fn begin_with(&mut self, rows: RecordBatch) -> Result<()> {
        let positions = rows.column_by_name(POSITION).and_then(|it| it.as_primitive_opt::<Int64Type>());
        let arrivals = rows.column_by_name(ARRIVAL).and_then(|it| it.as_primitive_opt::<TimestampMicrosecondType>());
        let (mut positions, mut arrivals) = (positions.into_iter().flatten(), arrivals.into_iter().flatten());
        let change = |_| {
            let time = arrivals.next().flatten().map_or_else(|| self.world.now(), Timestamp);
            Accepted { kind: StepKind::Snapshot, position: positions.next().flatten(), time, number: 0 }
        };
        let changes = Vec::from_iter((0..rows.num_rows()).map(change));
        self.push(rows, &changes).await
    }

    /// Has the commit decide all that has been pushed, which was this many changes.
    pub async fn decide(self, proposal: &mut Proposal, count: i64) -> Result<()> {
        let mut add = self.outlet.finish().await?;
        // Bounds would copy values into the main table's log, where erasing and its size would have to mind them.
        add.iter_mut().for_each(|add| add.stats = add.rows().map(|rows| format!(r#"{{"numRecords":{rows}}}"#)));
        if !add.is_empty() || self.is_first {
            proposal.note.history = Some(SideNote { chain: self.chain, previous: None, add, consumed: None });
            proposal.stamp([(TableField::Sequence, self.last + count)]);
        }
        Ok(())
    }
}

impl TableWriter {
    /// Publishes what any writer has decided and left.
    pub(super) async fn publish_history(&mut self) -> Result<()> {
        let place = History::place_of(&self.table).filter(|_| self.options.history.is_some());
        if let Some(place) = place.filter(|_| self.history.is_none() && self.last_history.is_none()) {
            self.last_history = Some(History::open(self.table.store().open(&place).await?, self.table.store()).await?);
        }
        let is_lost = |error: &anyhow::Error| error.is::<Missing>();
        match self.history.as_mut().or(self.last_history.as_mut()) {
            // The run may be about to begin a history in a new place.
            Some(history) => {
                history.publish(&self.table).await.or_else(|error| if is_lost(&error) { Ok(()) } else { Err(error) })
            }
            None => Ok(()),
        }
    }

    /// For a commit of these events that leaves the table with this definition.
    pub(super) async fn recorder(
        &mut self,
        events: &Events,
        to: &Definition,
        budgets: &Budgets,
        limits: WriterLimits,
    ) -> Result<Option<Recorder>> {
        let Some(address) = self.options.history.as_ref().filter(|_| self.role != Role::Root && !to.is_blank()) else {
            return Ok(None);
        };
        let history = match &mut self.history {
            Some(history) => history,
            none => {
                let Some(route) = events.iter().next().map(|event| &event.route) else { return Ok(None) };
                let folder = address
                    .template
                    .as_ref()
                    .map(|template| template.fill(route))
                    .transpose()
                    .map_err(anyhow::Error::msg)?;
                let place = self.table.store().open(&address.location).await?;
                let store = folder
                    .as_deref()
                    .or(self.folder.as_deref())
                    .map_or(Ok(place.clone()), |folder| place.child(folder))?;
                match self.last_history.take().filter(|last| last.table.store().identity() == store.identity()) {
                    Some(last) => none.insert(last),
                    None => none.insert(History::open(store, self.table.store()).await?),
                }
            }
        };
        history.publish(&self.table).await?;
        let name = history.table.name().to_owned();
        let definition = history.follow(&self.table, to, budgets).await;
        if definition.as_ref().is_err_and(|error| error.is::<Retreat>()) {
            self.table.refresh().await?;
        }
        let definition = definition.with_context(|| format!("cannot write to {name}"))?;
        Ok(Some(Recorder {
            columns: definition.columns[OWN.len()..].to_vec(),
            schema: Arc::new(Schema::new(arrow_fields(&definition.columns))),
            outlet: Outlet::new(history.table.store().clone(), definition, limits),
            is_first: !self.table.positions().contains_key(&history.chain),
            chain: history.chain.clone(),
            last: self.table.stored(TableField::Sequence).unwrap_or(0),
            world: self.table.world().clone(),
        }))
    }
}
