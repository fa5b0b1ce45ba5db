//! `alluvium status`: gathers a table's health from its log and its dead letters, and prints it.

mod database;
mod positions;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::print;
use super::session::Session;
use super::values::duration;
use crate::delta::{Chore, Effort, Location, Packing, RescuedRows, Statistics, Store, Table};
use crate::model::{AppId, SourceId, Timestamp};
use crate::sink::{DeadLetters, FILE_BYTES, Notice, ROOT, Schedule, notices, table_name};

/// Causes past this many are counted together.
const CAUSES: usize = 20;

#[derive(Args)]
pub struct Arguments {
    /// A folder or s3://bucket/prefix
    table: Location,

    /// Print one JSON object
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
    can_be_packed: bool,
    #[serde(skip)]
    predates_recipes: bool,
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
    let table = Table::open(session.stores(&arguments.table, None).await?.0).await?;
    let (key, now) = (table.existing()?.keying.key.clone(), session.world.now());
    if let Some(engine) = arguments.ddl {
        return print(ddl(engine, &name_of(table.store(), &session).await?, table.store().identity())).map(drop);
    }

    let mut pipelines = BTreeMap::<_, Pipeline>::new();
    for (name, positions) in positions::readable(table.positions()) {
        let database = database::of(&table, &name, &session).await?;
        pipelines.insert(name, Pipeline { positions, database, ..Pipeline::default() });
    }
    let since = now.before(arguments.max_age.unwrap_or_default());
    let statistics = table.statistics(&pipelines.keys().map(String::as_str).collect::<Vec<_>>(), since).await?;
    for (name, (version, time)) in &statistics.last_commits {
        let pipeline = pipelines.entry(name.clone()).or_default();
        (pipeline.last_version, pipeline.last_commit) = (Some(version.0), Some(*time));
    }
    let elsewhere = arguments.dead_letters.or_else(|| DeadLetters::place_of(&table));
    let letters = session.stores(&arguments.table, elsewhere.as_ref()).await?.1;
    let mut letters = DeadLetters::new(table.store(), letters)?;
    let wholeness = letters.check_whole(&table).await;
    let causes = if wholeness.is_ok() { causes(letters, table.store()).await? } else { BTreeMap::new() };
    let timing = |chore| {
        let period = table.period(chore).or(Schedule::default().period(chore, &table));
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
        predates_recipes: table.existing()?.predates_recipes(),
        can_be_packed: table.needs_optimizing(packing).await?,
    };
    status.advice = text::advice(&status, now);
    print(if arguments.json { serde_json::to_string(&status)? + "\n" } else { text::describe(&status, now) })?;
    wholeness?;
    match arguments.max_age {
        Some(age) if status.last_row < Some(since) => {
            bail!("no row has landed in {} for {}", status.table, humantime::format_duration(age))
        }
        _ => Ok(()),
    }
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
            let cause =
                Some(cause(&stored.letter.error)).filter(|cause| causes.len() < CAUSES || causes.contains_key(cause));
            *causes.entry(cause.unwrap_or_else(|| "other causes".to_owned())).or_default() += 1;
        }
    }
    Ok(causes)
}

/// An error without its cure, its value and its place, so that letters of one kind share it.
fn cause(error: &str) -> String {
    match (error.split_once("\" is "), error.rsplit_once(", but the column is ")) {
        (Some((field, _)), Some((_, kind))) => {
            format!("{field}\" does not fit {}", kind.split(';').next().unwrap_or_default())
        }
        _ if error.starts_with("not valid JSON") => "not valid JSON".to_owned(),
        _ if error.contains("is not a JSON object") => "not a JSON object".to_owned(),
        _ if error.contains("at most 16 MiB") => "larger than 16 MiB".to_owned(),
        _ => error.split([';', '(']).next().unwrap_or_default().trim().to_owned(),
    }
}

/// One of many tables is named by its folders, and has a suffix if another's give the same name.
async fn name_of(table: &Store, session: &Session) -> Result<String> {
    let (place, words) = (table.identity(), |folder: &str| Vec::from_iter(folder.split('/').map(str::to_owned)));
    for (slash, _) in place.rmatch_indices('/').take(database::MOST_FOLDERS) {
        let (folder, Ok(location)) = (&place[slash + 1..], format!("{}/{ROOT}", &place[..slash]).parse()) else {
            break;
        };
        let Ok(root) = async { Table::open(session.stores(&location, None).await?.0).await }.await else { break };
        let mut folders = root.positions().keys().filter_map(|id| match id {
            AppId::Source(_, SourceId::Routed(folder, _)) => Some(&**folder),
            _ => None,
        });
        if folders.clone().any(|other| other == folder) {
            let [plain, unique] = table_name(&words(folder), folder);
            let is_shared = folders.any(|other| other != folder && table_name(&words(other), other)[0] == plain);
            return Ok(if is_shared { unique } else { plain });
        }
    }
    let [plain, _] = table_name(&words(place.rsplit('/').next().unwrap_or_default()), place);
    Ok(plain)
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
