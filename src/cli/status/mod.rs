//! `alluvium status`: gathers a table's health from its log and its dead letters, and prints it.

pub mod database;
mod lake;
mod positions;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::logging::printable;
use super::session::Session;
use super::values::duration;
use super::{exit_on, exit_with, print};
use crate::delta::{Chore, Effort, Location, Packing, RescuedRows, Statistics, Store, Table};
use crate::model::{AppId, SourceId, Timestamp};
use crate::sink::{Address, DeadLetters, FILE_BYTES, Notice, ROOT, Schedule, notices, table_name};

/// Causes past this many are counted together.
const CAUSES: usize = 20;
/// A path's placeholders are looked for in this many folders above a table.
const MOST_FOLDERS: usize = 6;

#[derive(Args)]
pub struct Arguments {
    /// A folder or s3://bucket/prefix. With placeholders, or a file for `run`, a line for each table
    #[arg(value_name = "TABLE|FILE.toml")]
    table: String,

    /// Print one JSON object a table
    #[arg(long)]
    json: bool,

    /// Exit with 1 if no row has landed for this long
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    max_age: Option<Duration>,

    /// Print only the statement that registers the table in this engine
    #[arg(long, value_name = "ENGINE", conflicts_with_all = ["json", "max_age"])]
    ddl: Option<Engine>,

    /// Where the dead letters are kept [default: where the table last sent any]
    #[arg(long, value_name = "TABLE")]
    dead_letters: Option<Location>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    Athena,
    Databricks,
}

#[derive(Serialize)]
struct Status {
    table: String,
    version: u64,
    key: Vec<String>,
    #[serde(flatten)]
    statistics: Statistics,
    last_row: Option<Timestamp>,
    pipelines: BTreeMap<String, Pipeline>,
    dead_letters: u64,
    dead_letters_by_cause: BTreeMap<String, u64>,
    #[serde(flatten)]
    rescued: RescuedRows,
    notices: Vec<Notice>,
    upkeep: BTreeMap<&'static str, Timing>,
    advice: Vec<String>,
    #[serde(skip)]
    advice_kinds: Vec<&'static str>,
    #[serde(skip)]
    can_be_packed: bool,
    #[serde(skip)]
    predates_recipes: bool,
    /// Why the dead letters cannot be counted.
    #[serde(skip)]
    fault: Option<String>,
}

#[derive(Default, Serialize)]
struct Pipeline {
    last_version: Option<u64>,
    last_commit: Option<Timestamp>,
    positions: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    database: Option<database::Database>,
}

#[derive(Serialize)]
struct Timing {
    last: Option<Timestamp>,
    next: Option<Timestamp>,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let session = Session::to_read()?;
    let (text, path) = (&arguments.table, std::path::Path::new(&arguments.table));
    let is_file = path.is_file() || (text.ends_with(".toml") && !text.contains("://") && !path.exists());
    let parse = || text.parse::<Address>().unwrap_or_else(|why| exit_with(&printable(&format!("{text:?}: {why}"))));
    let address = (!is_file).then(parse);
    let Some(Address { location, template: None }) = address else {
        exit_on(arguments.ddl.map(|_| "--ddl is for one table; name it, or register them all with --catalog"));
        return lake::run(address, &arguments, &session).await;
    };
    let table = Table::open(session.stores(&location, None).await?.0).await?;
    if let Some(engine) = arguments.ddl {
        table.existing()?;
        return print(ddl(engine, &name_of(table.store(), &session).await, table.store().identity())).map(drop);
    }
    let status = gather(&table, arguments.dead_letters.clone(), arguments.max_age, &session).await?;
    let now = session.world.now();
    print(if arguments.json { serde_json::to_string(&status)? + "\n" } else { text::describe(&status, now) })?;
    status.check(arguments.max_age, now)
}

impl Status {
    fn check(&self, max_age: Option<Duration>, now: Timestamp) -> Result<()> {
        match (&self.fault, max_age) {
            (Some(fault), _) => bail!("{fault}"),
            (_, Some(age)) if self.last_row < Some(now.before(age)) => {
                bail!("no row has landed in {} for {}", self.table, humantime::format_duration(age))
            }
            _ => Ok(()),
        }
    }
}

async fn gather(
    table: &Table,
    letters: Option<Location>,
    max_age: Option<Duration>,
    session: &Session,
) -> Result<Status> {
    let (key, now) = (table.existing()?.keying.key.clone(), session.world.now());
    let mut pipelines = BTreeMap::<_, Pipeline>::new();
    for (name, positions) in positions::readable(table.positions()) {
        let database = database::of(table, &name, session).await?;
        pipelines.insert(name, Pipeline { positions, database, ..Pipeline::default() });
    }
    let since = now.before(max_age.unwrap_or_default());
    let statistics = table.statistics(&pipelines.keys().map(String::as_str).collect::<Vec<_>>(), since).await?;
    for (name, (version, time)) in &statistics.last_commits {
        let pipeline = pipelines.entry(name.clone()).or_default();
        (pipeline.last_version, pipeline.last_commit) = (Some(version.0), Some(*time));
    }
    let elsewhere = match letters.or_else(|| DeadLetters::place_of(table)) {
        Some(place) => Some(session.stores(&place, None).await?.0),
        None => None,
    };
    let mut letters = DeadLetters::new(table.store(), elsewhere)?;
    let wholeness = letters.check_whole(table).await;
    let causes = if wholeness.is_ok() { causes(letters, table.store()).await? } else { BTreeMap::new() };
    let timing = |chore| {
        let period = table.period(chore).or(Schedule::default().period(chore, table));
        (
            Chore::name(chore),
            Timing { last: table.last_done(chore), next: period.and_then(|period| table.due(chore, period)) },
        )
    };
    let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Full, memory: usize::MAX };
    let mut status = Status {
        table: table.name().to_owned(),
        version: table.version().map_or(0, |version| version.0),
        key,
        last_row: statistics.last_row,
        statistics,
        pipelines,
        dead_letters: causes.values().sum(),
        dead_letters_by_cause: causes,
        rescued: table.rescued_rows().await?,
        notices: notices(table.existing()?, table.name()),
        upkeep: Chore::ALL.map(timing).into(),
        advice: Vec::new(),
        advice_kinds: Vec::new(),
        predates_recipes: table.existing()?.predates_recipes(),
        can_be_packed: table.needs_optimizing(packing).await?,
        fault: wholeness.err().map(|error| format!("{error:#}")),
    };
    (status.advice_kinds, status.advice) = text::advice(&status, now).into_iter().unzip();
    status.advice_kinds.dedup();
    Ok(status)
}

async fn causes(letters: DeadLetters, table: &Store) -> Result<BTreeMap<String, u64>> {
    let (mut reader, mut causes) = (DeadLetters::read(letters.store().clone()).await?, BTreeMap::new());
    while let Some(reader) = &mut reader
        && let Some(batch) = reader.next().await?
    {
        for stored in batch
            .iter()
            .filter(|stored| !letters.is_elsewhere() || stored.table.as_ref().is_none_or(|own| own == table.identity()))
        {
            let cause = Some(stored.letter.cause()).filter(|cause| causes.len() < CAUSES || causes.contains_key(cause));
            *causes.entry(cause.unwrap_or_else(|| "other causes".to_owned())).or_default() += 1;
        }
    }
    Ok(causes)
}

pub fn folders_of(root: &Table) -> impl Iterator<Item = &str> + Clone {
    root.positions().keys().filter_map(|id| match id {
        AppId::Source(_, SourceId::Routed(folder, _)) => Some(&**folder),
        _ => None,
    })
}

/// For one of many tables: its folder, and the table that has their positions.
pub async fn root_of<'t>(table: &'t Store, session: &Session) -> Option<(&'t str, Table)> {
    let place = table.identity();
    for (slash, _) in place.rmatch_indices('/').take(MOST_FOLDERS) {
        let (folder, location) = (&place[slash + 1..], format!("{}/{ROOT}", &place[..slash]).parse().ok()?);
        let root = Table::open(session.stores(&location, None).await.ok()?.0).await.ok()?;
        if folders_of(&root).any(|other| other == folder) {
            return Some((folder, root));
        }
    }
    None
}

/// One of many tables is named by its folders, and has a suffix if another's give the same name.
async fn name_of(table: &Store, session: &Session) -> String {
    let (place, words) = (table.identity(), |folder: &str| Vec::from_iter(folder.split('/').map(str::to_owned)));
    let Some((folder, root)) = root_of(table, session).await else {
        let [plain, _] = table_name(&words(place.rsplit('/').next().unwrap_or_default()), place);
        return plain;
    };
    let [plain, unique] = table_name(&words(folder), folder);
    let is_shared = folders_of(&root).any(|other| other != folder && table_name(&words(other), other)[0] == plain);
    if is_shared { unique } else { plain }
}

fn ddl(engine: Engine, name: &str, place: &str) -> String {
    let location = place.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n");
    match engine {
        Engine::Athena => {
            format!("CREATE EXTERNAL TABLE `{name}`\nLOCATION '{location}/'\nTBLPROPERTIES ('table_type' = 'DELTA');\n")
        }
        Engine::Databricks => format!("CREATE TABLE `{name}`\nUSING DELTA\nLOCATION '{location}';\n"),
    }
}
