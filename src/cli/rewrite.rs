//! `alluvium rewrite`.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::logging::printable;
use super::options::{Columns, DATE_ORDERS, NO_HASH_KEY, Partitions, hashing};
use super::report::{bill, count};
use super::upkeep::{Common, existing};
use super::values::{choice, memory};
use super::{ddl, exit_on, print, progress};
use crate::delta::{Effort, Packing, Revision, Rewrite, Rewritten};
use crate::format::{DropList, Hashing};
use crate::model::{Column, DateOrder, TimeUnit};
use crate::pipeline::Memory;
use crate::runtime::allocator;
use crate::schema::Rename;
use crate::sink::{FILE_BYTES, History};

/// The arguments that change a table's columns.
pub const CHANGES: [&str; 5] = ["rename", "schema", "drop", "hash", "partition_by"];

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    common: Common,

    /// Give a column another name, or merge it into the column that has that name. Repeatable
    #[arg(long, value_name = "OLD=NEW", value_delimiter = ',', value_parser = Rename::parse)]
    rename: Vec<Rename>,

    /// Types for the named columns. A value that does not fit goes to _rescued_data
    #[arg(long, value_name = "COLUMNS", value_parser = ddl::columns)]
    schema: Option<Columns>,

    /// Fields to take out of every row, such as card,customer.email
    #[arg(long, value_name = "FIELDS", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    drop: Vec<String>,

    /// Fields to store only a keyed hash of. The key is in ALLUVIUM_HASH_KEY
    #[arg(long, value_name = "FIELDS", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    hash: Vec<String>,

    /// The new partition columns, such as 'region, day=date(ts)', or '' for none
    #[arg(long, value_name = "COLUMNS", value_parser = partitions)]
    partition_by: Option<Partitions>,

    /// The unit of bare numbers that become times, where their column has not settled it
    #[arg(long, value_name = "UNIT", value_parser = choice(&TimeUnit::NAMED))]
    time_unit: Option<TimeUnit>,

    /// How 01/02/2024 is read, where its column has not settled it
    #[arg(long, value_name = "ORDER", value_parser = choice(&DATE_ORDERS))]
    date_order: Option<DateOrder>,

    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// The bound on the whole process
    #[arg(long, default_value_t = Memory::DEFAULT, value_name = "SIZE", value_parser = memory)]
    memory: Memory,
}

fn partitions(text: &str) -> Result<Partitions, String> {
    if text.is_empty() { Ok(Vec::new()) } else { ddl::partitions(text) }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { common, rename, schema, drop: drops, hash, partition_by, time_unit, date_order, dry_run, memory } =
        arguments;
    let is_plain =
        rename.is_empty() && schema.is_none() && drops.is_empty() && hash.is_empty() && partition_by.is_none();
    let hash = hashing(&hash);
    exit_on((!hash.is_empty() && hash.key.is_none()).then_some(NO_HASH_KEY));
    exit_on(
        (!is_plain && common.table.template.is_some()).then_some("columns are changed in one table at a time; name it"),
    );
    let (types, time_unit) = (schema.unwrap_or_default(), time_unit.filter(|unit| *unit != TimeUnit::Auto));
    let revision = &Revision {
        migrate: None,
        basis: None,
        renames: rename,
        types,
        drops,
        hash,
        partitions: partition_by,
        time_unit,
        date_order,
    };
    let (session, report) = common.start()?;
    allocator::bound(memory.0);
    let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Full, memory: memory.spare() / 4 * 3 };
    let (tables, letters) = common.open(&session).await?;
    let main = tables.first().map(|table| printable(table.name())).unwrap_or_default();
    let letters = existing(&letters).await?;
    let has_letters = letters.is_some();
    // A history takes the table's new names only with its next change.
    let main_columns =
        tables.first().and_then(|table| table.definition()).map(|it| it.columns.clone()).unwrap_or_default();
    let with_former_names = |path: &String| {
        let (name, rest) = path.split_at(path.find('.').unwrap_or(path.len()));
        let former = Column::named(&main_columns, name).into_iter().flat_map(|column| &column.notes.former_names);
        Vec::from_iter(former.map(|name| format!("{name}{rest}")).chain([path.clone()]))
    };
    let letters = letters.filter(|_| is_plain).map(|letters| (letters, true));
    for (mut table, is_letters) in tables.into_iter().map(|table| (table, false)).chain(letters) {
        let (name, columns) = (printable(table.name()), &table.existing()?.columns);
        // A history takes the table's names and types with its next change, and must lose values now.
        let is_there = |path: &String| Column::find(columns, path.split('.').next().unwrap_or_default()).is_some();
        let only_hiding = Revision {
            drops: revision.drops.iter().flat_map(with_former_names).filter(is_there).collect(),
            hash: Hashing {
                fields: DropList::new(&Vec::from_iter(
                    revision.hash.fields.spelled().iter().flat_map(with_former_names).filter(is_there),
                )),
                ..revision.hash.clone()
            },
            ..Revision::default()
        };
        let is_history = History::is_one(table.existing()?) && name != main;
        let revision = if is_letters || is_history { &only_hiding } else { revision };
        let rewrite =
            Rewrite { revision, packing, is_automatic: false, is_rehearsal: dry_run, progress: Some(&session.meter) };
        let done = progress::during(session.meter.clone(), |_| "rewriting".to_owned(), table.rewrite(&rewrite)).await;
        print(match done.with_context(|| format!("cannot rewrite {name}"))? {
            Some(done) => describe(&done, &name, dry_run),
            None if is_letters || is_history => String::new(),
            None => format!("Nothing to rewrite in {name}.\n"),
        })?;
    }
    let hides = !revision.drops.is_empty() || !revision.hash.is_empty();
    if hides && !dry_run {
        let letters = if has_letters { " Dead letters are as they were." } else { "" };
        let next = match revision.drops.is_empty() {
            true => "its pipelines need --hash from now on",
            false => "a pipeline without --drop stores them again",
        };
        print(format!("Older versions hold the fields' values until a vacuum, and {next}.{letters}\n"))?;
    }
    print(format!("{}.\n", bill(&session.finish(report)?))).map(drop)
}

fn describe(Rewritten { changes, files: done }: &Rewritten, name: &str, is_rehearsal: bool) -> String {
    let files = |files, bytes| format!("{} ({})", count(files, "file"), ByteSize(bytes));
    let changes: String = changes.iter().map(|change| format!("  {}\n", printable(change))).collect();
    let before = files(done.files_before, done.bytes_before);
    match is_rehearsal {
        true => format!("Would rewrite {before} of {name}. Nothing was changed.\n{changes}"),
        false => format!("Rewrote {name}: {before} into {}.\n{changes}", files(done.files_after, done.bytes_after)),
    }
}
