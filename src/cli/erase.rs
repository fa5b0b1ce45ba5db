//! `alluvium erase`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::json;

use super::logging::printable;
use super::options::{NO_HASH_KEY, hashing};
use super::report::{bill, command_line, count};
use super::show::unknown_column;
use super::upkeep::{Common, existing};
use super::values::memory;
use super::{Session, print, progress, status};
use crate::delta::{Definition, Table};
use crate::format::{Condition, Matcher};
use crate::model::{Column, Timestamp, Type, column_name, fold_name};
use crate::pipeline::Memory;
use crate::runtime::allocator;
use crate::sink::{Budgets, DeadLetters, Eraser, Erasure, History, Senders, Sought};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    common: Common,

    /// The rows to erase. Several values of one column are alternatives, and all columns must match
    #[arg(long = "match", id = "match", value_name = "COLUMN=VALUE", required = true, num_args = 1.., value_parser = Condition::parse)]
    conditions: Vec<Condition>,

    /// Also delete every older copy at once, which gives up time travel
    #[arg(long)]
    now: bool,

    /// Say what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Record what was searched and removed in this file, as JSON and without the values
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,

    /// The bound on the whole process
    #[arg(long, default_value_t = Memory::DEFAULT, value_name = "SIZE", value_parser = memory)]
    memory: Memory,
}

/// The column that a path leads to, or into.
fn column_of<'d>(table: &'d Definition, condition: &Condition) -> Option<&'d Column> {
    let path = Vec::from_iter(condition.path.iter().map(|step| column_name(step)));
    let is_open = |column: &&Column| matches!(column.kind, Type::String | Type::Map(_) | Type::Variant(_));
    let outer = (1..path.len()).filter_map(|steps| Column::at(&table.columns, &path[..steps])).find(is_open);
    outer.or(Column::at(&table.columns, &path)).filter(|column| !matches!(column.kind, Type::Struct(_)))
}

fn matcher(given: Vec<Condition>, tables: &[Table]) -> Result<Matcher> {
    let mut conditions = Vec::<Condition>::new();
    for condition in given {
        match conditions.iter_mut().find(|known| fold_name(&known.name()) == fold_name(&condition.name())) {
            Some(known) => known.values.extend(condition.values),
            None => conditions.push(condition),
        }
    }
    let definitions = Vec::from_iter(tables.iter().filter_map(Table::definition));
    for condition in &mut conditions {
        let columns = Vec::from_iter(definitions.iter().filter_map(|table| column_of(table, condition)));
        if columns.is_empty() {
            let all = Vec::from_iter(definitions.iter().flat_map(|table| table.columns.clone()));
            return Err(unknown_column(&all, "--match", &condition.name()));
        }
        let mut hashes = definitions.iter().map(|table| (hashing(&table.hashed.fields), &table.hashed.fingerprint));
        if let Some((hashing, fingerprint)) = hashes.find(|(hashing, _)| hashing.touches(&condition.path[0])) {
            let key = hashing.key.as_ref().context(NO_HASH_KEY)?;
            ensure!(
                key.fingerprint() == *fingerprint,
                "the hashes were made with another ALLUVIUM_HASH_KEY; set that one"
            );
            condition.add_hashes(&hashing);
        }
    }
    ensure!(
        definitions.iter().any(|table| conditions.iter().all(|it| column_of(table, it).is_some())),
        "no table has all of the columns of --match, and a row must match them all; erase by each in turn"
    );
    Ok(Matcher(conditions))
}

fn describe(erasure: &Erasure, is_rehearsal: bool) -> String {
    let [remove, delete] = if is_rehearsal { ["Would remove", "delete"] } else { ["Removed", "deleted"] };
    let files = (erasure.files_deleted > 0).then(|| format!(", and {delete} {}", count(erasure.files_deleted, "file")));
    let past = erasure.first_readable_version.map(|version| match is_rehearsal {
        true => " Time travel and the change feed would give up every version so far.".to_owned(),
        false => format!(" Time travel and the change feed now start at version {version}."),
    });
    let (rows, table) = (count(erasure.rows_removed, "row"), printable(&erasure.table));
    format!("{remove} {rows} from {table}{}.{}\n", files.unwrap_or_default(), past.unwrap_or_default())
}

/// Every table of dead letters that the tables or their roots have sent to, and where the roots' other tables are.
async fn letter_tables(
    usual: DeadLetters,
    tables: &[Table],
    is_rehearsal: bool,
    session: &Session,
) -> Result<(Vec<Table>, BTreeSet<String>)> {
    let (mut roots, mut others) = (Vec::<Table>::new(), BTreeSet::new());
    let members = |root: &Table| {
        let place = root.store().identity().rsplit_once('/').map_or("", |(place, _)| place);
        Vec::from_iter(status::folders_of(root).map(|folder| format!("{place}/{folder}")))
    };
    others.extend(tables.iter().flat_map(members));
    for table in tables {
        if !others.contains(table.store().identity())
            && let Some((_, root)) = status::root_of(table.store(), session).await
        {
            others.extend(members(&root));
            roots.push(root);
        }
    }
    others.retain(|place| tables.iter().all(|table| table.store().identity() != place));

    let mut all = BTreeMap::from([(usual.store().identity().to_owned(), usual)]);
    for table in tables.iter().chain(&roots) {
        for place in DeadLetters::places_of(table) {
            let elsewhere = match place {
                Some(place) => Some(session.stores(&place, None).await?.0),
                None => None,
            };
            let letters = DeadLetters::new(table.store(), elsewhere)?;
            let letters = all.entry(letters.store().identity().to_owned()).or_insert(letters);
            if !is_rehearsal && letters.is_latest_of(table) {
                letters.publish(table).await?;
            }
        }
    }
    let mut found = Vec::new();
    for letters in all.values() {
        found.extend(existing(letters).await?);
    }
    Ok((found, others))
}

pub async fn run(Arguments { common, conditions, now, dry_run, receipt, memory }: Arguments) -> Result<()> {
    let (session, report) = common.start()?;
    allocator::bound(memory.0);
    let (mut tables, letters) = common.open(&session).await?;
    let (matcher, started) = (matcher(conditions, &tables)?, session.world.now());
    let cannot_write = |path: &PathBuf| format!("cannot write the receipt {}", path.display());
    let receipt = receipt.map(|path| std::fs::File::create(&path).with_context(|| cannot_write(&path))).transpose()?;
    let eraser = Eraser { matcher, budgets: Budgets::new(memory.spare()), is_now: now, is_rehearsal: dry_run };
    if common.table.template.is_some() || tables.len() > 1 {
        tables.retain(|table| table.definition().is_some_and(|it| !History::is_one(it)));
    }
    let (mut erasures, mut expiry) = (Vec::new(), [Timestamp(0); 2]);
    let work = async {
        let (mut letters, others) = letter_tables(letters, &tables, dry_run, &session).await?;
        let (mut sought, mut histories) = (Vec::<Sought>::new(), Vec::new());
        for table in &mut tables {
            let mut history = session.history(table).await?;
            sought.push(eraser.seek(table, history.as_mut(), !letters.is_empty()).await?);
            histories.push(history);
        }
        // A table's own rows tell the keys, so they are the last to go.
        let senders = Senders { sought: &sought, others };
        for table in &mut letters {
            erasures.push(eraser.erase_letters(table, &senders).await?);
            expiry = expiry.max(table.expiry()?);
        }
        for ((table, history), sought) in tables.iter_mut().zip(&mut histories).zip(&sought) {
            for table in history.iter_mut().chain([table]) {
                let erasure = eraser.erase(table, sought).await;
                erasures.push(erasure.with_context(|| format!("cannot erase from {}", table.name()))?);
                expiry = expiry.max(table.expiry()?);
            }
        }
        anyhow::Ok(())
    };
    progress::during(session.meter.clone(), |_| "erasing".to_owned(), work).await?;

    let is_touched = |it: &&Erasure| it.rows_removed > 0 || it.files_deleted > 0 || it.first_readable_version.is_some();
    let mut words: String = erasures.iter().filter(is_touched).map(|erasure| describe(erasure, dry_run)).collect();
    if words.is_empty() {
        words = format!("No row matches in {}.\n", count(erasures.iter().map(|it| it.files_searched).sum(), "file"));
        if eraser.matcher.0.iter().flat_map(|it| &it.values).any(|value| value.contains(',')) {
            words += "A comma is part of a value. Write several as --match id=1 id=2.\n";
        }
    }
    let doubtful = Vec::from_iter(erasures.iter().filter(|it| it.letters_in_doubt > 0));
    for Erasure { table, letters_in_doubt, .. } in &doubtful {
        words += &format!(
            "{} in {} may match: a short value cannot be told where fields have no names. See `alluvium show`, and \
             match a longer value or use `alluvium redrive --discard`.\n",
            count(*letters_in_doubt, "dead letter"),
            printable(table)
        );
    }
    let [files, log] = expiry.map(|time| time.to_string().split('T').next().unwrap_or_default().to_owned());
    if !now {
        words += &format!(
            "With a daily vacuum, older versions' copies expire by {files}, and the last, in the log's statistics, by {log}. \
             --now removes them at once.\n"
        );
    }
    let spared = Vec::from_iter(erasures.iter().flat_map(|erasure| &erasure.spared));
    if let Some(mut file) = receipt {
        let record = json!({
            "started": started,
            "ended": session.world.now(),
            "columns": Vec::from_iter(eraser.matcher.0.iter().map(Condition::name)),
            "dry_run": dry_run,
            "tables": erasures,
            "uploads_left": spared.len(),
            "copies_expire": (!now).then_some(expiry[1]),
        });
        writeln!(file, "{record:#}").context("cannot write the receipt")?;
    }
    let unchanged = if dry_run { "Nothing was changed. " } else { "" };
    print(format!("{words}{unchanged}{}.\n", bill(&session.finish(report)?)))?;
    match spared.first() {
        Some(first) if !dry_run => bail!(
            "a writer may be about to commit {}, which may hold matching rows, such as {first}; run this again in six \
             hours, or stop the writers and run: {} --retain 0s --force",
            count(spared.len() as u64, "file"),
            command_line("vacuum", &common.table.to_string())
        ),
        _ if now && !dry_run && !doubtful.is_empty() => bail!("dead letters that may match are left, as said above"),
        _ => Ok(()),
    }
}
