//! The status of many tables, a line for each.

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::HumanCount;

use super::text::relative;
use super::{Arguments, Status, gather};
use crate::cli::args::Ingest;
use crate::cli::logging::printable;
use crate::cli::{Session, print, run};
use crate::delta::{Location, Table, no_table};
use crate::model::Timestamp;
use crate::sink::{Address, ROOT};

const PARALLEL_TABLES: usize = 8;
const HEADINGS: [&str; 7] = ["table", "rows", "last row", "backlog", "dead letters", "rescued", "warnings"];

/// The root is among them if it has dead letters, which belong to no other table.
async fn statuses(
    address: &Address,
    letters: Option<&Location>,
    arguments: &Arguments,
    session: &Session,
) -> Result<Vec<Status>> {
    let place = session.stores(&address.location, None).await?.0;
    let mut stores = address.discover(&place).await?.iter().map(|it| place.child(it)).collect::<Result<Vec<_>>>()?;
    stores.push(address.root(&place, None)?.0);
    let status = async |store| {
        let table = Table::open(store).await?;
        match table.version() {
            Some(_) => gather(&table, letters.cloned(), arguments.max_age, session).await.map(Some),
            None => Ok(None),
        }
    };
    let all: Vec<_> = stream::iter(stores).map(status).buffered(PARALLEL_TABLES).try_collect().await?;
    Ok(all.into_iter().flatten().filter(|it| !is_root(it) || it.dead_letters > 0 || it.fault.is_some()).collect())
}

fn is_root(status: &Status) -> bool {
    status.table.ends_with(ROOT)
}

/// What the source says of itself, as in `--check`.
async fn source_of(pipeline: &Ingest, session: &Session) -> Result<String> {
    let (mut config, options) = (pipeline.config(), (&pipeline.table, &pipeline.pipeline));
    let root = pipeline.table.root(&session.stores(&pipeline.table.location, None).await?.0, None)?.0;
    let mut source = pipeline.stream.open(&pipeline.source, options, &mut config, session).await?;
    let words = source.check(Table::open(root).await?.positions()).await?;
    Ok(words.split("; receiving is not tested").next().unwrap_or_default().to_owned())
}

fn cells(status: &Status, now: Timestamp) -> [String; 7] {
    let database = status.pipelines.values().find_map(|pipeline| pipeline.database.as_ref());
    let backlog = database.map_or("-".to_owned(), |database| match database.tables_to_copy {
        0 => format!("complete {}", relative(database.complete_as_of, now)),
        _ => "copying".to_owned(),
    });
    let notices = status.notices.iter().map(|notice| notice.kind);
    let left_out = database.filter(|database| !database.left_out.is_empty()).map(|_| "tables-left-out");
    let lost = status.fault.as_ref().map(|_| "dead-letters-lost");
    [
        printable(&status.table),
        status.statistics.rows.map_or("?".to_owned(), |rows| HumanCount(rows).to_string()),
        status.last_row.map_or("none lately".to_owned(), |time| relative(time, now)),
        backlog,
        HumanCount(status.dead_letters).to_string(),
        HumanCount(status.rescued.rescued_rows).to_string(),
        Vec::from_iter(notices.chain(left_out).chain(lost).chain(status.advice_kinds.iter().copied())).join(", "),
    ]
}

/// With no address, the argument is a file for `run`.
pub async fn run(address: Option<Address>, arguments: &Arguments, session: &Session) -> Result<()> {
    let (mut all, mut sources) = (Vec::<Status>::new(), Vec::new());
    if let Some(address) = &address {
        all = statuses(address, arguments.dead_letters.as_ref(), arguments, session).await?;
        ensure!(!all.is_empty(), no_table(address));
    }
    for planned in if address.is_none() { run::read(arguments.table.as_ref()).0.pipelines } else { Vec::new() } {
        let pipeline = &planned.arguments;
        let mut own = statuses(&pipeline.table, pipeline.pipeline.dead_letters.as_ref(), arguments, session).await?;
        let landed = if own.is_empty() { "it has no table yet; " } else { "" };
        own.retain(|status| all.iter().all(|known| known.table != status.table));
        all.extend(own);
        if !arguments.json {
            let source = source_of(pipeline, session).await.unwrap_or_else(|error| format!("{error:#}"));
            sources.push(printable(&format!("Pipeline {}: {landed}{source}", planned.name)) + "\n");
        }
    }
    let now = session.world.now();
    if arguments.json {
        print(all.iter().map(|status| Ok(serde_json::to_string(status)? + "\n")).collect::<Result<String>>()?)?;
    } else {
        let mut grid = comfy_table::Table::new();
        grid.load_preset("     --            ").set_header(HEADINGS).add_rows(all.iter().map(|it| cells(it, now)));
        print(format!("{}\n{}", grid.trim_fmt(), sources.concat()))?;
    }
    all.iter().try_for_each(|status| status.check(arguments.max_age.filter(|_| !is_root(status)), now))
}
