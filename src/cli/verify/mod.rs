//! `alluvium verify`.

mod copy;
mod outcome;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::copy::Copy;
use self::outcome::Outcome;
use super::signals::stop_on_signal;
use super::values::{duration, memory};
use super::{PipelineOptions, Session, exit_on, print, progress, recipe, source, status};
use crate::delta::Table;
use crate::model::{AppId, Column, EpochField, Recipe, TableField, Timestamp};
use crate::pipeline::Memory;
use crate::sink::{Address, Budgets, Comparison, Findings, History, ROOT, Repairer};
use crate::source::database::Cursor;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
/// A worker that reads a database commits its position more often than this, even if nothing changes.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Arguments {
    /// The database: postgres://USER@HOST/DATABASE or mongodb://HOST/DATABASE
    #[arg(value_parser = OsStringValueParser::new().try_map(source::Address::parse))]
    source: source::Address,

    /// The mirror, or the path with placeholders, as `ingest` was given it
    table: Address,

    /// Land the rows that are missing or different, and remove the extra ones
    #[arg(long)]
    repair: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// The pipeline whose options hold [default: the table's only one]
    #[arg(long)]
    name: Option<String>,

    /// A mirror that differs and has made no commit for this long is compared as it stands
    #[arg(long, default_value = "90s", value_name = "DURATION", value_parser = duration)]
    wait: Duration,

    /// The bound on the whole process
    #[arg(long, default_value_t = Memory::DEFAULT, value_name = "SIZE", value_parser = memory)]
    memory: Memory,
}

struct Mirrors {
    address: Address,
    /// The table that has the positions, which need not exist.
    root: Table,
    /// By their folders. A single table's is empty.
    tables: BTreeMap<String, Table>,
    /// All that there are, whichever pipeline's.
    folders: Vec<String>,
    /// What the root's names for the folders start with, if the path names only some of its tables.
    prefix: String,
    options: PipelineOptions,
    recipe: Recipe,
}

/// Whether a table that reads PostgreSQL itself has another form of its database table than the copy has.
fn has_migrated(mirror: &Table, copy: &Table) -> bool {
    let (Some(own), Some(now)) = (mirror.definition(), copy.definition()) else { return false };
    let is_retyped = |it: &Column| Column::named(&own.columns, &it.name).is_some_and(|own| own.kind != it.kind);
    !own.keying.numbers.is_empty()
        && ((own.keying.relation, &own.keying.numbers) != (now.keying.relation, &now.keying.numbers)
            || now.columns.iter().any(is_retyped))
}

impl Mirrors {
    async fn open(arguments: &Arguments, session: &Session) -> Result<Self> {
        let (address, mut tables) = (arguments.table.clone(), BTreeMap::new());
        let place = session.stores(&address.location, None).await?.0;
        let mut root = Table::open(address.root(&place, None)?.0).await?;
        for folder in address.discover(&place).await? {
            tables.insert(folder.clone(), Table::open(place.child(&folder)?).await?);
        }
        let (folders, mut prefix) = (tables.keys().cloned().collect(), String::new());
        if address.template.is_none() {
            tables.insert(String::new(), root.fork());
        }
        if (address.template.is_none() || root.version().is_none())
            && let Some((folder, table)) = tables.first_key_value()
            && let Some((whole, above)) = status::root_of(table.store(), session).await
        {
            (prefix, root) = (whole.strip_suffix(folder).unwrap_or_default().to_owned(), above);
        }
        tables.retain(|_, table| table.layout().is_some_and(|it| !it.keying.key.is_empty()));
        ensure!(!tables.is_empty(), "there is no mirror at {address}; check the path");
        let recipes = root.definition().into_iter().chain(tables.values().filter_map(Table::definition));
        let recipes = recipes.map(|it| &it.recipes).find(|it| !it.is_empty()).cloned().unwrap_or_default();
        let names = Vec::from_iter(recipes.keys().map(String::as_str));
        let name = match (arguments.name.as_deref(), &names[..]) {
            (name, []) => name.unwrap_or("default"),
            (None, [only]) => only,
            (Some(name), _) if names.contains(&name) => name,
            _ => bail!("{address} has the pipelines {}; choose one with --name", names.join(", ")),
        };
        if names.len() > 1 {
            tables.retain(|_, table| table.definition().is_some_and(|it| it.recipes.contains_key(name)));
        }
        let mut options = recipe::parse(&Recipe::default())?;
        (options.name, options.memory, options.reconfigure) = (name.to_owned(), arguments.memory, true);
        let mut recipe = recipes.get(name).cloned().unwrap_or_default();
        let mut own = tables.values().filter_map(|table| table.definition()?.recipes.get(name));
        if address.template.is_none() {
            // One of many has the options of its pattern, and lacks the drops that came after its last change.
            let drops = recipe.options.remove_entry("drop").into_iter().collect();
            recipe = recipe::overlay(own.next().unwrap_or(&recipe), &Recipe { options: drops, ..Recipe::default() });
        } else if root.version().is_none() {
            ensure!(
                own.all(|it| *it == recipe),
                "the tables at {address} have different options, and no {ROOT} tells why; verify each by its own path"
            );
        }
        Ok(Self { address, root, tables, folders, prefix, options, recipe })
    }

    /// Whether the path could name one of the root's folders, and it is gone.
    fn is_lost(&self, folder: &str) -> bool {
        let (Some(template), Some(own)) = (&self.address.template, folder.strip_prefix(&self.prefix)) else {
            return false;
        };
        template.values(own).is_some() && !self.folders.iter().any(|it| it == own)
    }

    async fn check_copied(&self, session: &Session) -> Result<()> {
        let database = status::database::of(&self.root, &self.options.name, session).await?;
        let is_copied = database.is_none_or(|it| it.tables_to_copy == 0);
        ensure!(is_copied, "{} is still being copied; verify it once that has ended", self.address);
        Ok(())
    }

    /// A running mirror takes some seconds to notice a migration that changes no row.
    async fn wait_for_migrations(&mut self, copy: &Copy, patience: Duration, session: &Session) -> Result<()> {
        let lags = |(folder, mirror): &(&String, &mut Table)| {
            copy.tables.get(*folder).is_some_and(|(_, table)| has_migrated(mirror, table))
        };
        let (cursor, end) = (self.cursor(), Instant::now() + patience);
        let mut lagging = Vec::from_iter(self.tables.iter_mut().filter(lags));
        if lagging.is_empty() || !copy.database.may_be_followed(&cursor).await? {
            return Ok(());
        }
        while !lagging.is_empty() && Instant::now() < end {
            sleep(BETWEEN_LOOKS).await;
            for (_, mirror) in &mut lagging {
                mirror.refresh().await?;
            }
            lagging.retain(lags);
        }
        self.root.refresh().await?;
        self.check_copied(session).await
    }

    fn cursor(&self) -> Cursor {
        Cursor::of(self.root.positions(), &self.options.name.as_str().into())
    }

    /// Whether it reads its database itself.
    fn is_direct(&self) -> bool {
        self.cursor().log != 0
    }

    /// Whether a table has all the changes that a copy has, which ended at this time.
    fn has_passed(&self, table: &Table, copy: &Copy, ended: Timestamp) -> bool {
        let heads = table.positions().iter().filter(|(id, _)| matches!(id, AppId::Epoch(_, EpochField::Position)));
        match heads.map(|(_, position)| *position).next_back() {
            _ if self.is_direct() => self.cursor().place.position >= copy.end,
            Some(head @ 0..) => head >= copy.end,
            _ => table.stored(TableField::Arrival) > Some(ended.0),
        }
    }

    /// False if some table has stopped short of the copy.
    async fn wait_for(&mut self, differing: &[&Comparison], copy: &Copy, patience: Duration) -> Result<bool> {
        let (ended, cursor) = (self.root.world().now(), self.cursor());
        let is_silent = self.is_direct() && ended.since(cursor.time) > LONGEST_SILENCE.max(patience);
        let is_followed = copy.database.may_be_followed(&cursor).await?;
        let mut waiting = Vec::from_iter(differing.iter().map(|it| (it.mirror.fork(), Instant::now())));
        let (mut all_passed, patience) = (true, if is_followed && !is_silent { patience } else { Duration::ZERO });
        while !waiting.is_empty() {
            let before = self.root.version();
            self.root.refresh().await?;
            for (table, since) in &mut waiting {
                let known = table.version();
                if !self.is_direct() {
                    table.refresh().await?;
                }
                if table.version() != known || (self.is_direct() && self.root.version() != before) {
                    *since = Instant::now();
                }
            }
            waiting.retain(|(table, _)| !self.has_passed(table, copy, ended));
            all_passed &= waiting.extract_if(.., |(_, since)| since.elapsed() >= patience).count() == 0;
            sleep(if waiting.is_empty() { Duration::ZERO } else { BETWEEN_LOOKS }).await;
        }
        Ok(all_passed)
    }

    async fn repairer(&self, mirror: &Table, copy: &Copy, folder: &str, session: &Session) -> Result<Repairer> {
        let config = self.options.visiting(&self.options.name, &self.recipe, |_| ())?;
        let own =
            config.selection.options_of(&copy.tables[folder].0).cloned().unwrap_or_else(|| Arc::new(config.table));
        let history = match History::place_of(mirror) {
            Some(place) => Some(session.stores(&place, None).await?.0),
            None => None,
        };
        Ok(Repairer::new(mirror.fork(), own, history, Budgets::new(self.options.memory.spare()), copy.reading))
    }
}

async fn verify(arguments: &Arguments, session: &Session, stop: &CancellationToken) -> Result<Outcome> {
    let mut mirrors = Mirrors::open(arguments, session).await?;
    mirrors.check_copied(session).await?;
    let copy = mirrors.copy(&arguments.source, session, stop).await?;
    ensure!(!copy.tables.is_empty(), "the database has no table that {} mirrors; check the URL", arguments.table);
    let waiting = mirrors.wait_for_migrations(&copy, arguments.wait, session);
    progress::during(session.meter.clone(), |_| "waiting for the mirror".to_owned(), waiting).await?;
    let (mut outcome, mut differing) = (Outcome::new(&mirrors, &copy), Vec::new());
    let compare = async {
        for (folder, (_, table)) in &copy.tables {
            if has_migrated(&mirrors.tables[folder], table) {
                outcome.set_migrated(&mirrors.tables[folder]);
                continue;
            }
            let comparison = Comparison::new(mirrors.tables[folder].fork(), table.fork(), copy.reading).await?;
            outcome.set(&comparison.mirror, Findings { rows: comparison.rows(), ..Findings::default() });
            differing.extend((!comparison.is_equal()).then_some((folder, comparison)));
        }
        anyhow::Ok(())
    };
    progress::during(session.meter.clone(), |_| "comparing".to_owned(), compare).await?;

    if !differing.is_empty() {
        let comparisons = Vec::from_iter(differing.iter().map(|(_, comparison)| comparison));
        let waiting = mirrors.wait_for(&comparisons, &copy, arguments.wait);
        let has_passed =
            progress::during(session.meter.clone(), |_| "waiting for the mirror".to_owned(), waiting).await?;
        outcome.complete_as_of = (mirrors.is_direct() && !has_passed).then(|| mirrors.cursor().time);
    }
    for (_, comparison) in &mut differing {
        comparison.refresh().await?;
    }
    differing.retain(|(_, comparison)| !comparison.is_equal());
    for (_, comparison) in differing.extract_if(.., |(folder, it)| has_migrated(&it.mirror, &copy.tables[*folder].1)) {
        outcome.set_migrated(&comparison.mirror);
    }
    // Only where a row has a key and its commit's position does it tell by itself whether it is newer than the copy.
    let is_exact =
        |mirror: &Table| mirrors.is_direct() && mirror.definition().is_some_and(|it| !it.keying.is_keyless());
    let second = match differing.iter().all(|(_, comparison)| is_exact(&comparison.mirror)) {
        true => None,
        false => Some(mirrors.copy(&arguments.source, session, stop).await?),
    };
    let find = async {
        for (folder, comparison) in &differing {
            let mut repairer = mirrors.repairer(&comparison.mirror, &copy, folder, session).await?;
            let second = second.as_ref().and_then(|it| it.tables.get(*folder)).map(|(_, table)| table);
            let second = second.filter(|_| !is_exact(&comparison.mirror));
            outcome.set(&comparison.mirror, comparison.find(second, &mut repairer, arguments.repair).await?);
        }
        anyhow::Ok(())
    };
    progress::during(session.meter.clone(), |_| "finding the rows that differ".to_owned(), find).await?;
    for (folder, mirror) in
        mirrors.tables.iter().filter(|(folder, _)| arguments.repair && copy.tables.contains_key(*folder))
    {
        if outcome.is_right(mirror) {
            mirrors.repairer(mirror, &copy, folder, session).await?.clear_hints(&mirror.existing()?.keying).await?;
        }
    }
    Ok(outcome)
}

pub async fn run(arguments: Arguments) -> Result<()> {
    exit_on((!arguments.source.is_database()).then_some("the source must be a postgres:// or mongodb:// URL"));
    let (session, stop) = (Session::new(None)?, stop_on_signal()?);
    let outcome = stop.run_until_cancelled(verify(&arguments, &session, &stop)).await.filter(|_| !stop.is_cancelled());
    let outcome = outcome.ok_or_else(|| anyhow!("stopped before all was compared"))??;
    print(if arguments.json { outcome.json()? } else { outcome.describe(session.world.now()) })?;
    outcome.check(arguments.repair)
}
