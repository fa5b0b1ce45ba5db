//! `alluvium redrive`: lands each pipeline's dead letters with the options that the table remembers of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::logging::printable;
use super::recipe::overlay;
use super::report::{Report, count, details};
use super::session::Session;
use super::signals::stop_on_signal;
use super::source::object_settings;
use super::{args, exit_on, exit_with, print, progress, run};
use crate::delta::no_table;
use crate::model::{Recipe, Timestamp};
use crate::pipeline::Intent;
use crate::sink::{Address, DeadLetters, dropped_by_others};
use crate::source::file::objects::{Objects, Settings};
use crate::source::{Pipelines, Redrive, Source};

/// One pipeline's letters, and the options that they are landed with.
struct Pass {
    pipelines: Pipelines,
    name: String,
    recipe: Recipe,
}

/// `--schema-changes reject` sets records aside until somebody asks for them, as a redrive does.
fn without_reject(mut recipe: Recipe) -> Recipe {
    recipe.options.retain(|option, values| option != "schema-changes" || *values != ["reject"]);
    recipe.tables = recipe.tables.into_iter().map(|(pattern, own)| (pattern, without_reject(own))).collect();
    recipe
}

/// Each pipeline's letters get its remembered options, with `own` on top. Only `chosen`'s are taken, if that is given.
fn passes(recipes: &BTreeMap<String, Recipe>, name: &str, own: &Recipe, chosen: Option<&str>) -> Vec<Pass> {
    let pass = |name: &str, pipelines| {
        let known = without_reject(recipes.get(name).cloned().unwrap_or_default());
        let mut dropped = Recipe::default();
        let fields = Some(dropped_by_others(recipes, name, &known)).filter(|fields| !fields.is_empty());
        dropped.options.extend(fields.map(|fields| ("drop".to_owned(), fields)));
        Pass { pipelines, name: name.to_owned(), recipe: overlay(&overlay(&known, &dropped), own) }
    };
    let names = || recipes.keys().cloned();
    // Letters from under a name that has no options are likely the one pipeline's that has.
    let rest = chosen.or(recipes.keys().next().filter(|_| recipes.len() == 1).map(String::as_str)).unwrap_or(name);
    let others = Vec::from_iter(names().filter(|name| name != rest));
    match chosen {
        Some(name) if !others.is_empty() => vec![pass(name, Pipelines::Only(name.to_owned()))],
        _ => {
            let each = others.iter().map(|name| pass(name, Pipelines::Only(name.clone())));
            each.chain([pass(rest, Pipelines::AllBut(others.clone()))]).collect()
        }
    }
}

impl args::Redrive {
    /// The table. A file's pipeline also gives the options that the command line lacks.
    fn resolve(&mut self) -> Address {
        let is_file = std::path::Path::new(&self.table).is_file();
        let Some(name) = &self.in_file else {
            exit_on(is_file.then_some("that is a file, so name its pipeline too: alluvium redrive FILE.toml PIPELINE"));
            return self.table.parse().unwrap_or_else(|why| exit_with(&printable(&format!("{:?}: {why}", self.table))));
        };
        let (planned, own) = (run::pipeline_in(self.table.as_ref(), name), &mut self.pipeline);
        (own.name, own.written.0) = (name.clone(), overlay(&without_reject(planned.written()), &own.written.0));
        let theirs = planned.arguments.pipeline;
        own.dead_letters = own.dead_letters.take().or(theirs.dead_letters);
        own.schema_registry = own.schema_registry.take().or(theirs.schema_registry);
        own.lookup = own.lookup.take().or(theirs.lookup);
        planned.arguments.table
    }

    async fn land(&self, table: &Address, pass: Pass, session: &Session, stop: CancellationToken) -> Result<()> {
        let Pass { pipelines, name, mut recipe } = pass;
        if self.discard {
            recipe = Recipe::default();
        }
        let mut config = self.pipeline.visiting(&name, &recipe, |options| {
            if let Some(conflict) = options.conflict(table).filter(|_| !self.discard) {
                exit_with(&format!("{conflict}; the options that the table remembers count too"))
            }
        })?;
        let own = config.selection.options.iter_mut().map(|(_, own)| Arc::make_mut(own));
        own.chain([&mut config.table]).for_each(|it| Arc::make_mut(&mut it.decode).is_forced = self.force);
        let times = self.since.unwrap_or(Timestamp(i64::MIN))..=self.until.unwrap_or(Timestamp(i64::MAX));
        let intent = match (self.dry_run, self.discard) {
            (true, _) => Intent::Rehearse,
            (_, true) => Intent::Discard,
            _ => Intent::Land,
        };
        for takes_objects in [false, true] {
            let mut tables = session.open(table, &self.pipeline, &config).await?;
            tables.adopt_keying();
            let mut letters = Redrive::new(&tables, times.clone(), pipelines.clone());
            letters.takes_objects = takes_objects;
            if takes_objects && !letters.has_any().await? {
                break;
            }
            let source: Box<dyn Source> = match takes_objects && !self.discard {
                true => {
                    let settings =
                        object_settings(table, &self.pipeline.with_recipe(&recipe)?, &config, None, session).await?;
                    Box::new(Objects::new(Settings { is_redrive: true, ..settings }, Some(Box::new(letters))))
                }
                false => Box::new(letters),
            };
            let mut pipeline = session.pipeline(config.clone(), tables, source, &self.pipeline, stop.clone()).await?;
            progress::during(session.meter.clone(), progress::landed, pipeline.run(intent)).await?;
        }
        Ok(())
    }
}

pub async fn run(mut arguments: args::Redrive) -> Result<()> {
    let address = arguments.resolve();
    let (session, report) =
        (Session::new(arguments.pipeline.prices.clone())?, Report::create(arguments.report.as_deref())?);
    let tables = session.open(&address, &arguments.pipeline, &arguments.pipeline.config(None)).await?;
    // Many tables that were fed by a queue or a pipe may have no root.
    ensure!(
        tables.root().version().is_some() || !address.discover(tables.place()).await?.is_empty(),
        no_table(&address)
    );
    let elsewhere = &mut arguments.pipeline.dead_letters;
    *elsewhere = elsewhere.take().or_else(|| DeadLetters::place_of(tables.root()));
    let letters = elsewhere.as_ref().map_or(tables.dead_letters().name().to_owned(), ToString::to_string);
    let recipes = tables.root().definition().map(|root| root.recipes.clone()).unwrap_or_default();
    let (own, stop, table) = (&arguments.pipeline, stop_on_signal()?, printable(tables.place().name()));
    if tables.root().definition().is_some_and(|root| root.predates_recipes())
        && !arguments.discard
        && arguments.in_file.is_none()
    {
        tracing::warn!(
            "{table} remembers no options until its pipeline next commits, so only those given here apply; a --transform \
         that masks a field must be among them"
        );
    }
    drop(tables);
    let mut outcome = Ok(());
    for pass in passes(&recipes, &own.name, &own.written.0, arguments.in_file.as_deref()) {
        if outcome.is_ok() && !stop.is_cancelled() {
            outcome = arguments.land(&address, pass, &session, stop.clone()).await;
        }
    }
    let summary = session.finish(report)?;
    outcome?;

    let counts = summary.counts;
    let (read, rows) = (count(counts.messages, "dead letter"), count(counts.rows, "row"));
    print(match (arguments.dry_run, arguments.discard) {
        _ if counts.messages == 0 => {
            format!("No dead letters to redrive in {}.\n", printable(&letters))
        }
        (true, _) => format!(
            "Of {read}, {rows} would land in {table} and {} would stay. Nothing was changed.\n",
            counts.dead_letters
        ),
        (_, true) => format!("Discarded {read} of {table}.\n"),
        _ => format!("Landed {rows} in {table} from {read}: {}.\n", details(&summary)),
    })?;
    ensure!(
        arguments.dry_run || counts.taken > 0 || counts.dead_letters == 0,
        "every dead letter failed again; fix the cause above, or use --discard"
    );
    Ok(())
}
