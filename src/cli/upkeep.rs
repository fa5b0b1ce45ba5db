//! `alluvium optimize` and `alluvium vacuum`, and how a command of upkeep opens its tables.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;

use super::logging::printable;
use super::print;
use super::report::{Report, bill, count};
use super::session::Session;
use super::values::{duration, flush_size, memory, prices};
use crate::delta::{Chore, Effort, Location, Packing, Retention, Table, no_table};
use crate::meter::Prices;
use crate::pipeline::Memory;
use crate::runtime::allocator;
use crate::sink::{Address, DeadLetters};

#[derive(Args)]
pub struct Common {
    /// A folder or s3://bucket/prefix. With placeholders, every table that they could name
    pub table: Address,

    /// Where the dead letters are kept, if not in their usual place
    #[arg(long, value_name = "TABLE")]
    dead_letters: Option<Location>,

    /// A file that overrides the built-in prices
    #[arg(long, value_name = "FILE", value_parser = prices)]
    prices: Option<Prices>,

    /// Write the requests and their cost to this file as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

#[derive(Args)]
pub struct Optimize {
    #[command(flatten)]
    common: Common,

    /// The size to pack files to
    #[arg(long, default_value = "128MiB", value_name = "SIZE", value_parser = flush_size)]
    target_size: usize,

    /// Also rewrite every file that has a masked row, so that a vacuum can erase deleted data
    #[arg(long)]
    purge: bool,

    /// The bound on the whole process
    #[arg(long, default_value_t = Memory::DEFAULT, value_name = "SIZE", value_parser = memory)]
    memory: Memory,
}

#[derive(Args)]
pub struct Vacuum {
    #[command(flatten)]
    common: Common,

    /// Keep replaced files for this long [default: the table's own retention, or 7d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    retain: Option<Duration>,

    /// Remove dead letters that are older than this [default: keep them]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    dead_letter_retention: Option<Duration>,

    /// List what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,

    /// Allow a retention that is shorter than the table's own. No writer may be running
    #[arg(long)]
    force: bool,
}

impl Common {
    /// The tables and then their histories, and their dead letters if there are any.
    pub async fn open(&self, session: &Session) -> Result<(Vec<Table>, DeadLetters)> {
        let (place, elsewhere) = session.stores(&self.table.location, self.dead_letters.as_ref()).await?;
        let (root, mut letters) = self.table.root(&place, elsewhere)?;
        let mut tables = Vec::new();
        for folder in self.table.discover(&place).await? {
            tables.push(Table::open_to_write(place.child(&folder)?).await?);
        }
        let root = Table::open_to_write(root).await?;
        ensure!(root.version().is_some() || !tables.is_empty(), no_table(&self.table));
        // A path may name only some of a root's tables.
        let place = [&root].into_iter().chain(&tables).find_map(DeadLetters::place_of);
        if let (None, Some(place)) = (&self.dead_letters, place) {
            letters = DeadLetters::new(root.store(), session.stores(&self.table.location, Some(&place)).await?.1)?;
        }
        tables.extend(root.version().is_some().then_some(root));
        let mut histories = Vec::new();
        for table in &tables {
            histories.extend(session.history(table).await?);
        }
        tables.retain(|table| histories.iter().all(|history| history.store().identity() != table.store().identity()));
        tables.extend(histories);
        Ok((tables, letters))
    }

    pub fn start(&self) -> Result<(Session, Report)> {
        Ok((Session::new(self.prices.clone())?, Report::create(self.report.as_deref())?))
    }
}

pub async fn existing(letters: &DeadLetters) -> Result<Option<Table>> {
    Ok(Some(Table::open_to_write(letters.store().clone()).await?).filter(|table| table.version().is_some()))
}

pub async fn optimize(arguments: Optimize) -> Result<()> {
    let (session, report) = arguments.common.start()?;
    allocator::bound(arguments.memory.0);
    let effort = if arguments.purge { Effort::Purge } else { Effort::Full };
    let packing = Packing { file_bytes: arguments.target_size, effort, memory: arguments.memory.spare() / 4 * 3 };
    let (tables, letters) = arguments.common.open(&session).await?;
    let mut lost = 0;
    for mut table in tables.into_iter().chain(existing(&letters).await?) {
        let name = printable(table.name());
        if !table.needs_optimizing(packing).await? {
            print(format!("Nothing to optimize in {name}.\n"))?;
            continue;
        }
        let done = table.optimize(packing).await?;
        let (before, after) = (count(done.files_before, "file"), count(done.files_after, "file"));
        print(format!(
            "Optimized {name}: {before} ({}) into {after} ({}).\n",
            ByteSize(done.bytes_before),
            ByteSize(done.bytes_after)
        ))?;
        lost += done.files_lost;
    }
    print(format!("{}.\n", bill(&session.finish(report)?)))?;
    let words = format!(
        "another writer replaced some of {} while they were being copied, so they are as it left them",
        count(lost, "file")
    );
    ensure!(lost == 0 || !arguments.purge, "{words}; run it again");
    if lost > 0 {
        tracing::warn!("{words}");
    }
    Ok(())
}

pub async fn vacuum(arguments: Vacuum) -> Result<()> {
    let (session, report) = arguments.common.start()?;
    let (tables, mut letters) = arguments.common.open(&session).await?;
    // A letter that is not published yet looks like an orphan, and its note may be about to expire.
    for table in tables.iter().filter(|_| !arguments.dry_run) {
        letters.publish(table).await?;
    }
    let mut letters = existing(&letters).await?;
    if let (Some(letters), Some(kept)) = (&mut letters, arguments.dead_letter_retention) {
        let (cutoff, name) = (session.world.now().before(kept), printable(letters.name()));
        print(match arguments.dry_run {
            true => format!("Would remove the dead letters in {name} from before {cutoff}.\n"),
            false => {
                format!("Removed {} from {name}.\n", count(DeadLetters::expire(letters, cutoff).await?, "dead letter"))
            }
        })?;
    }
    for mut table in tables.into_iter().chain(letters) {
        let expired = table.expired(Retention { files: arguments.retain, is_forced: arguments.force }).await?;
        let name = printable(table.name());
        if arguments.dry_run {
            print(expired.all().map(|object| format!("{name}/{}\n", printable(&object.path))).collect::<String>())?;
        } else {
            table.delete(&expired).await?;
            table.claim(Chore::Vacuum, None).await?;
        }
        let [data, log, notes] = [(&expired.data, "data file"), (&expired.log, "log file"), (&expired.notes, "note")]
            .map(|(objects, noun)| count(objects.len() as u64, noun));
        let (verb, bytes) =
            (if arguments.dry_run { "Would delete" } else { "Deleted" }, expired.all().map(|object| object.size).sum());
        print(format!("{verb} {data}, {log} and {notes} ({}) from {name}.\n", ByteSize(bytes)))?;
    }
    print(format!("{}.\n", bill(&session.finish(report)?))).map(drop)
}
