//! What a rewrite is to make of a table's definition: what its columns want, and what the user asks. No I/O.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::RecordBatch;

use super::copy::Conversion;
use crate::delta::Definition;
use crate::format::{DOCUMENT, DOCUMENT_ID, DropList, Hashing, Migration, Reshape};
use crate::model::{
    Column, DELETED, DateOrder, Hashed, Keying, Notes, Partition, RANK_COLUMNS, ROW_HASH, Style, TimeUnit, Type,
    fold_name, is_near_miss,
};
use crate::runtime::World;
use crate::schema::{RESCUED, Rename, declare, declare_partitions, for_each_time, granted, join};

type Migrate = Arc<dyn Fn(&Definition) -> Result<Migration> + Send + Sync>;

/// What the user asks for.
#[derive(Clone, Default)]
pub struct Revision {
    pub renames: Vec<Rename>,
    pub types: Vec<Column>,
    pub drops: Vec<String>,
    pub hash: Hashing,
    pub partitions: Option<Vec<Partition>>,
    /// For the columns that have not settled these.
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    /// In place of all these: what a mirror is to become, from whatever it is by then.
    pub migrate: Option<Migrate>,
    /// The columns that it was worked out from. A table that has others by now is left as it is.
    pub basis: Option<Vec<Column>>,
}

pub struct Plan {
    pub conversion: Conversion,
    /// No file may stay as it is.
    pub is_whole: bool,
    /// In words.
    pub changes: Vec<String>,
}

fn split(path: &str) -> Vec<String> {
    path.split('.').map(str::to_owned).collect()
}

/// A column whose name is nearly this path.
fn near(columns: &[Column], path: &str) -> Option<String> {
    let is_near = |(name, _): &(String, _)| is_near_miss(path, name) || name.ends_with(&format!(".{path}"));
    Column::paths(columns).into_iter().find(is_near).map(|(name, _)| name)
}

fn unknown(columns: &[Column], option: &str, path: &str) -> anyhow::Error {
    let cure = near(columns, path)
        .map_or("see its columns with `alluvium show`".to_owned(), |it| format!("did you mean {it:?}?"));
    anyhow::anyhow!("{option} names {path:?}, which is not a column; {cure}")
}

impl Revision {
    /// The table's columns, each with what the user wants of it too.
    fn noted(&self, from: &Definition) -> Result<Vec<Column>> {
        let mut columns = from.columns.clone();
        for rename in &self.renames {
            let is_chained = self.renames.iter().any(|other| {
                other != rename && other.old.last().map(|it| fold_name(it)) == Some(fold_name(&rename.new))
            });
            ensure!(
                !is_chained,
                "--rename gives up the name {:?} and takes it too; do that in two rewrites",
                rename.new
            );
            let is_done = |column: &Column| column.name == rename.new;
            let is_there =
                Column::at(&columns, &rename.old).is_some_and(|it| !is_done(it) || !it.notes.former_names.is_empty());
            ensure!(is_there && rename.apply(&mut columns), unknown(&columns, "--rename", &rename.old.join(".")));
        }
        for (path, _) in Column::paths(&self.types) {
            let is_slip = Column::at(&columns, &split(&path)).is_none()
                && near(&columns, &path).is_some_and(|it| is_near_miss(&path, &it));
            ensure!(!is_slip, unknown(&columns, "--schema", &path));
        }
        declare(&mut columns, &self.types, "", true)?;
        Ok(columns)
    }

    fn drop_from(&self, columns: &mut Vec<Column>) -> Result<()> {
        for path in &self.drops {
            let (parent, name) =
                path.rsplit_once('.').map_or((Vec::new(), &**path), |(parent, name)| (split(parent), name));
            // A field's own name may have a dot.
            if !parent.is_empty() && remove(columns, &[], path) {
                remove(columns, &parent, name);
                continue;
            }
            let is_in_values = |(name, _): &(String, _)| name.eq_ignore_ascii_case(path);
            ensure!(
                Column::at(columns, &split(path)).is_some() || !Column::paths(columns).iter().any(is_in_values),
                "{path:?} is a field of each value in a map, where --drop cannot reach it; drop the whole map"
            );
            let is_inside = (1..=parent.len())
                .filter_map(|length| Column::at(columns, &parent[..length]))
                .any(|it| it.kind.members().is_empty());
            let is_rescued = near(columns, path).is_none() && Column::find(columns, RESCUED).is_some();
            ensure!(remove(columns, &parent, name) || is_inside || is_rescued, unknown(columns, "--drop", path));
        }
        Ok(())
    }

    /// Makes text of the columns that are to be hashed and are not yet, and gives their paths.
    fn hash_in(&self, columns: &mut [Column], from: &Definition) -> Result<Vec<String>> {
        fn as_text(column: &mut Column) {
            match &mut column.kind {
                Type::Struct(members) => members.iter_mut().for_each(as_text),
                kind @ (Type::Array(_) | Type::Map(_)) => kind.children_mut().last_mut().into_iter().for_each(as_text),
                Type::Variant(_) => {}
                kind => {
                    let (field, former_names) = (column.notes.field.clone(), column.notes.former_names.clone());
                    (*kind, column.notes) = (Type::String, Arc::new(Notes { field, former_names, ..Notes::default() }));
                }
            }
        }
        let fingerprint = self.hash.key.as_ref().map(|key| key.fingerprint());
        ensure!(
            from.hashed.fields.is_empty() || fingerprint.is_none_or(|own| own == from.hashed.fingerprint),
            "its hashes were made with another ALLUVIUM_HASH_KEY; set that one"
        );
        let mut paths = self.hash.fields.without(&DropList::new(&from.hashed.fields)).spelled();
        paths.retain(|path| !from.holds_hashes(path));
        for path in &paths {
            let is_inside = |inner: &str, outer: &str| inner.strip_prefix(outer).is_some_and(|it| it.starts_with('.'));
            if let Some(known) = from.hashed.fields.iter().find(|it| is_inside(it, path) || is_inside(path, it)) {
                bail!("{known:?} is hashed already, and {path:?} overlaps it; name only fields that are not");
            }
            let (steps, is_documents) = (split(path), from.keying.style == Some(Style::Documents));
            ensure!(
                !is_documents || steps[0] != DOCUMENT_ID,
                "a collection's _id cannot be hashed in place; mirror it to a new table"
            );
            let is_derived =
                |it: &Partition| it.derivation.as_ref().is_some_and(|from| fold_name(&from.of[0]) == steps[0]);
            ensure!(
                !from.partitions.iter().any(is_derived),
                "a partition is derived from {path:?}; give --partition-by without it first"
            );
            let is_in_text =
                (1..steps.len()).filter_map(|it| Column::at(columns, &steps[..it])).any(|it| it.kind == Type::String);
            match Column::at_mut(columns, &steps) {
                Some(column) => as_text(column),
                None => ensure!(
                    is_in_text || (is_documents && near(columns, path).is_none()),
                    unknown(columns, "--hash", path)
                ),
            }
        }
        Ok(paths)
    }

    /// The partitions that the table is to have, by the names that its columns will have.
    fn partitions_of(&self, columns: &[Column], from: &Definition) -> Result<Vec<Partition>> {
        let follow = |path: &[String]| {
            let name = |length: usize| Some(Column::at(columns, &path[..length])?.name.clone());
            (1..=path.len()).map(name).collect::<Option<Vec<_>>>().ok_or_else(|| path.join("."))
        };
        let mut partitions = self.partitions.clone().unwrap_or_else(|| from.partitions.clone());
        for partition in &mut partitions {
            let (own, is_derived) = (follow(std::slice::from_ref(&partition.column)), partition.derivation.is_some());
            let source = partition.derivation.iter_mut().try_for_each(|it| follow(&it.of).map(|path| it.of = path));
            if let Some(path) = source.err().or(own.clone().err().filter(|_| !is_derived || self.partitions.is_none()))
            {
                ensure!(self.partitions.is_some(), "the partitions need {path:?}; give --partition-by without it");
                bail!(unknown(columns, "--partition-by", &path));
            }
            let stored = Column::named(columns, &partition.column);
            if let Some((column, derivation)) = stored.zip(partition.derivation.as_ref()) {
                ensure!(
                    column.kind == derivation.part.column_type() || self.partitions.is_none(),
                    "the table has its own {:?}, which is {}; give the partition another name",
                    column.name,
                    column.kind
                );
            }
            partition.column = own.map_or(partition.column.clone(), |path| path.concat());
        }
        Ok(partitions)
    }

    /// `keeps_rescued` once a row has turned out to need that column.
    pub(super) fn plan(&self, from: &Definition, keeps_rescued: bool, world: &World) -> Result<Plan> {
        if let Some(migration) = self.migrate.as_ref().map(|migrate| migrate(from)).transpose()? {
            let to = from.clone().with_layout(&migration.columns, &migration.partitions, world)?;
            let (to, changes) = (Arc::new(to.with_keying(migration.keying.clone())?), migration.changes.clone());
            let moves_partitions = !to.partitions.is_empty();
            let conversion = Conversion { reshape: Arc::new(Reshape::migrating(migration)), to, moves_partitions };
            return Ok(Plan { conversion, is_whole: !changes.is_empty(), changes });
        }
        let mut noted = self.noted(from)?;
        let mut columns = granted(&noted);
        // What `--schema` has added is in no file.
        trim(&mut noted, &from.columns);
        self.drop_from(&mut columns)?;
        let hashed = self.hash_in(&mut columns, from)?;
        // A derived column that is to have another expression is worked out anew.
        let is_redefined = |old: &&Partition| {
            let mut same =
                self.partitions.iter().flatten().filter(|new| fold_name(&new.column) == fold_name(&old.column));
            old.derivation.is_some() && same.any(|new| new.derivation.is_some() && new.derivation != old.derivation)
        };
        let redefined = Vec::from_iter(from.partitions.iter().filter(is_redefined).map(|old| old.column.clone()));
        columns.retain(|column| !redefined.contains(&column.name));
        let partitions = self.partitions_of(&columns, from)?;
        let key = from.keying.key.iter().map(|name| {
            let column = Column::named(&columns, name).map(|column| column.name.clone());
            column.with_context(|| format!("{name:?} is in the key, and cannot be dropped"))
        });
        let keying = Keying { key: key.collect::<Result<_>>()?, ..from.keying.clone() };
        declare_partitions(&mut columns, &partitions);
        for_each_time(&mut columns, &partitions, |notes| {
            (notes.time_unit, notes.date_order) =
                (notes.time_unit.or(self.time_unit), notes.date_order.or(self.date_order));
        });
        check(from, &noted, &columns, &partitions)?;

        let mut changes = differences(&noted, &columns, "");
        changes.extend((partitions != from.partitions).then(|| match &partitions[..] {
            [] => "end the partitioning".to_owned(),
            all => format!("partition by {}", Vec::from_iter(all.iter().map(|it| it.column.as_str())).join(", ")),
        }));
        changes.extend(self.drops.iter().map(|path| {
            let aliases = Column::at(&from.columns, &split(path)).map(|it| Vec::from_iter(it.notes.aliases()));
            let aliases = aliases
                .filter(|names| !names.is_empty())
                .map(|names| format!(", which a source may send as {names:?}"));
            format!("drop {path}{}", aliases.unwrap_or_default())
        }));
        changes.extend(hashed.iter().map(|path| format!("hash {path}")));
        let is_whole = !changes.is_empty();
        let has_other_fields = !self.drops.is_empty()
            || !hashed.is_empty()
            || noted.iter().any(|column| column.notes.wanted_name.is_some());
        changes.extend((has_other_fields && from.keying.is_keyless()).then(|| {
            format!("leave {ROW_HASH} as a hash of the old fields, until a snapshot with --snapshots replace")
        }));
        let rescue_column = Column::find(&columns, RESCUED);
        match rescue_column.map(|index| (index, columns[index].notes.is_temporary)) {
            Some((index, true)) if is_whole && !keeps_rescued && columns.len() > partitions.len() + 1 => {
                drop(columns.remove(index))
            }
            Some((index, _)) => columns[index].notes_mut().is_temporary = false,
            None => columns.extend(keeps_rescued.then(|| Column::new(RESCUED, Type::String))),
        }
        let mut to = from.clone().with_layout(&columns, &partitions, world)?;
        if keying != from.keying {
            to = to.with_keying(keying)?;
        }
        if let Some(key) = self.hash.key.as_ref().filter(|_| !hashed.is_empty()) {
            let fields = [&to.hashed.fields[..], &hashed].concat();
            to = to.with_hashed(Hashed { fields, fingerprint: key.fingerprint() })?;
        }
        let spelled = |table: &Definition| {
            Vec::from_iter(
                table
                    .partition_indices()
                    .into_iter()
                    .map(|it| (table.columns[it].name.clone(), table.columns[it].kind.clone())),
            )
        };
        let moves_partitions = spelled(&to) != spelled(from)
            || to.partitions != from.partitions
            || to.partitions.iter().any(|it| hashed.contains(&fold_name(&it.column)));
        let checked = if moves_partitions { to.partitions.clone() } else { Vec::new() };
        let everywhere = |paths: &[String]| {
            let in_documents = paths.iter().filter(|_| Column::find(&from.columns, DOCUMENT).is_some());
            Vec::from_iter(in_documents.map(|path| format!("{DOCUMENT}.{path}")).chain(paths.to_vec()))
        };
        let drops = DropList::new(&[everywhere(&self.drops), redefined].concat());
        let hash = Hashing { fields: DropList::new(&everywhere(&hashed)), key: self.hash.key.clone() };
        let reshape = Arc::new(Reshape::new(noted, to.columns.clone(), checked, drops).hashing(hash));
        Ok(Plan { conversion: Conversion { reshape, to: Arc::new(to), moves_partitions }, is_whole, changes })
    }
}

impl Definition {
    /// What a rewrite would change, and what it would make of this and of some of its rows. `None` if that takes more
    /// than the rows to tell.
    pub fn foresee(&self, rows: &[RecordBatch], world: &World) -> Option<(Vec<String>, Arc<Self>, Vec<RecordBatch>)> {
        [false, true].into_iter().find_map(|keeps_rescued| {
            let Plan { conversion, changes, .. } = Revision::default().plan(self, keeps_rescued, world).ok()?;
            let rows = rows.iter().map(|rows| conversion.reshape.apply(rows).ok()).collect::<Option<_>>()?;
            Some((changes, conversion.to, rows))
        })
    }
}

fn trim(columns: &mut Vec<Column>, stored: &[Column]) {
    columns.truncate(stored.len());
    for (column, stored) in columns.iter_mut().zip(stored) {
        match &mut column.kind {
            Type::Struct(members) => trim(members, stored.kind.children()),
            kind => {
                let mut children = kind.children().to_vec();
                trim(&mut children, stored.kind.children());
                kind.children_mut().clone_from_slice(&children);
            }
        }
    }
}

/// False if there is no such column. A struct goes with its last field.
fn remove(columns: &mut Vec<Column>, parent: &[String], name: &str) -> bool {
    let Some(index) = Column::find(columns, parent.first().map_or(name, String::as_str)) else { return false };
    if let [_, rest @ ..] = parent {
        let mut kind = &mut columns[index].kind;
        while let Type::Array(element) = kind {
            kind = &mut element.kind;
        }
        let Type::Struct(members) = kind else { return false };
        if !remove(members, rest, name) {
            return false;
        } else if !members.is_empty() {
            return true;
        }
    }
    columns.remove(index);
    true
}

/// Fails unless the table can go on with these columns.
fn check(from: &Definition, noted: &[Column], columns: &[Column], partitions: &[Partition]) -> Result<()> {
    ensure!(columns.len() > partitions.len(), "a table needs a column that is no partition's");
    for column in partitions.iter().filter_map(|it| Column::named(columns, &it.column)) {
        ensure!(
            column.kind.is_primitive(),
            "cannot partition by {:?}, which is {}; choose a plain value",
            column.name,
            column.kind
        );
    }
    for old in noted {
        let (name, is_keyed) = (&old.name, !from.keying.key.is_empty());
        let is_needed = |name: &str| match fold_name(name).as_str() {
            ROW_HASH => from.keying.is_keyless(),
            DOCUMENT | DOCUMENT_ID => from.keying.style == Some(Style::Documents),
            DELETED => from.keying.marks_deletes,
            name => is_keyed && RANK_COLUMNS.contains(&name),
        };
        let is_ours = |name: &str| is_needed(name) || fold_name(name) == RESCUED;
        let is_changed = old.notes.wanted_type.is_some() || old.notes.wanted_name.is_some();
        let is_taken = old.notes.wanted_name.as_deref().is_some_and(is_ours);
        let is_dropped = is_needed(name) && Column::find(columns, name).is_none();
        ensure!(
            !(is_taken || is_dropped || (is_ours(name) && is_changed)),
            "Alluvium needs its own columns as they are, so {name:?} cannot be changed like that"
        );
        let key = |name: &String| from.keying.key.iter().find(|key| fold_name(key) == fold_name(name));
        if let Some(key) = old.notes.wanted_name.as_ref().and_then(key).filter(|key| *key != name) {
            bail!("{key:?} is in the key, so {name:?} cannot be merged into it; choose another name");
        }
        ensure!(
            key(name).is_none() || old.notes.wanted_type != Some(Type::String) || old.kind.integer_digits().is_some(),
            "{name:?} is in the key, and a {} has many spellings as text, so later changes might miss their rows; load the source \
     into a new table",
            old.kind
        );
        let narrowed = old.notes.wanted_type.as_ref().filter(|new| old.notes.is_fixed && join(&old.kind, new) != **new);
        if let Some(new) = narrowed.filter(|_| from.keying.key.contains(name)) {
            bail!("{name:?} is in the key, and two of its values might be one as {new}; a key can only be widened");
        }
    }
    Ok(())
}

/// The renames and the changes of type, in words.
fn differences(from: &[Column], to: &[Column], path: &str) -> Vec<String> {
    let mut words = Vec::new();
    for old in from {
        let Some(new) = Column::named(to, old.notes.wanted_name.as_ref().unwrap_or(&old.name)) else {
            continue;
        };
        let path = format!("{path}{}", old.name);
        let is_merged = from.iter().any(|other| other.name != old.name && other.name == new.name);
        words.extend((new.name != old.name).then(|| match is_merged {
            true => format!("merge {path} into {}, or into {RESCUED} in a row that has both", new.name),
            false => format!("rename {path} to {}", new.name),
        }));
        match std::mem::discriminant(&old.kind) == std::mem::discriminant(&new.kind) && !old.kind.is_primitive() {
            true => words.extend(differences(old.kind.children(), new.kind.children(), &format!("{path}."))),
            false if old.kind == new.kind => {}
            false if old.kind.is_primitive() => words.push(format!("change {path} from {} to {}", old.kind, new.kind)),
            false => words.push(format!("change {path} to {}", new.kind)),
        }
    }
    words
}

/// Whether files that were written for `old` are right for `new`.
pub fn extends(new: &[Column], old: &[Column]) -> bool {
    old.iter().all(|old| {
        new.iter().find(|new| new.name == old.name).is_some_and(|new| {
            let is_alike = match old.kind.is_primitive() {
                true => new.kind == old.kind,
                false => std::mem::discriminant(&new.kind) == std::mem::discriminant(&old.kind),
            };
            let reading = |column: &Column| (column.notes.time_unit, column.notes.date_order, column.metadata.clone());
            is_alike && reading(new) == reading(old) && extends(new.kind.children(), old.kind.children())
        })
    })
}
