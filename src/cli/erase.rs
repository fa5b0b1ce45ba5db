//! `alluvium erase`.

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
use super::{print, progress};
use crate::delta::{Definition, Table};
use crate::format::{Condition, Matcher};
use crate::model::{Column, Timestamp, Type, column_name, fold_name};
use crate::pipeline::Memory;
use crate::runtime::allocator;
use crate::sink::{Budgets, Eraser, Erasure, History};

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
    let [remove, delete, give] = match is_rehearsal {
        true => ["Would remove", "delete", "Time travel and the change feed would start"],
        false => ["Removed", "deleted", "Time travel and the change feed now start"],
    };
    let files = (erasure.files_deleted > 0).then(|| format!(", and {delete} {}", count(erasure.files_deleted, "file")));
    let past = erasure.first_readable_version.map(|version| format!(" {give} at version {version}."));
    let (rows, table) = (count(erasure.rows_removed, "row"), printable(&erasure.table));
    format!("{remove} {rows} from {table}{}.{}\n", files.unwrap_or_default(), past.unwrap_or_default())
}

pub async fn run(Arguments { common, conditions, now, dry_run, receipt, memory }: Arguments) -> Result<()> {
    let (session, report) = common.start()?;
    allocator::bound(memory.0);
    let (mut tables, mut letters) = common.open(&session).await?;
    let (matcher, started) = (matcher(conditions, &tables)?, session.world.now());
    let cannot_write = |path: &PathBuf| format!("cannot write the receipt {}", path.display());
    let receipt = receipt.map(|path| std::fs::File::create(&path).with_context(|| cannot_write(&path))).transpose()?;
    let eraser = Eraser { matcher, budgets: Budgets::new(memory.spare()), is_now: now, is_rehearsal: dry_run };
    if common.table.template.is_some() || tables.len() > 1 {
        tables.retain(|table| table.definition().is_some_and(|it| !History::is_one(it)));
    }
    let (mut erasures, mut expiry) = (Vec::new(), [Timestamp(0); 2]);
    let work = async {
        for table in &mut tables {
            let mut history = session.history(table).await?;
            let keys = eraser.keys(table, history.as_mut()).await?;
            // The table's own rows tell the keys, so they are the last to go.
            for table in history.iter_mut().chain([&mut *table]) {
                erasures.push(
                    eraser.erase(table, &keys).await.with_context(|| format!("cannot erase from {}", table.name()))?,
                );
                expiry = expiry.max(table.expiry()?);
            }
            if !dry_run {
                letters.publish(table).await?;
            }
        }
        if let Some(mut letters) = existing(&letters).await? {
            erasures.push(eraser.erase_letters(&mut letters).await?);
        }
        anyhow::Ok(())
    };
    progress::during(session.meter.clone(), |_| "erasing".to_owned(), work).await?;

    let is_touched = |it: &&Erasure| it.rows_removed > 0 || it.files_deleted > 0 || it.first_readable_version.is_some();
    let mut words: String = erasures.iter().filter(is_touched).map(|erasure| describe(erasure, dry_run)).collect();
    if words.is_empty() {
        words = format!("No row matches in {}.\n", count(erasures.iter().map(|it| it.files_searched).sum(), "file"));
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
        _ => Ok(()),
    }
}
