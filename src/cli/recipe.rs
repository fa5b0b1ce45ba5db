//! The options that decide what is stored, as they were written: from arguments to a [`Recipe`], and back.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::options::PipelineOptions;
use crate::model::Recipe;
use crate::pipeline::Config;
use crate::sink::Address;

const REMEMBERED: [&str; 28] = [
    "delimiter",
    "decimal-mark",
    "encoding",
    "route",
    "order-by",
    "hash",
    "deletes",
    "history",
    "format",
    "envelope",
    "schema",
    "time-unit",
    "date-order",
    "schema-changes",
    "rename",
    "partition-by",
    "transform",
    "where",
    "include",
    "exclude",
    "drop",
    "metadata",
    "cdc",
    "key",
    "snapshots",
    "deletion-vectors",
    "decimals",
    "delete-retention",
];

/// It adds no argument, and must come before those that it reads, since parsing takes their values.
#[derive(Clone, Default)]
pub struct Written(pub Recipe);

impl FromArgMatches for Written {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut recipe = Recipe::default();
        for option in REMEMBERED {
            let id = option.replace('-', "_");
            let values: Vec<_> = match matches.value_source(&id) {
                None | Some(ValueSource::DefaultValue) => continue,
                // A redrive may be run in another folder.
                _ if option == "history" => Vec::from_iter(matches.get_one::<Address>(&id).map(Address::absolute)),
                _ if option == "metadata" => Vec::from_iter(matches.get_flag(&id).then(|| "true".to_owned())),
                _ => matches.get_raw(&id).into_iter().flatten().map(|it| it.to_string_lossy().into_owned()).collect(),
            };
            recipe.options.extend((!values.is_empty()).then(|| (option.to_owned(), values)));
        }
        Ok(Self(recipe))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|written| *self = written)
    }
}

impl Args for Written {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

/// `own` on top of `base`. Dropped fields and renames add up, and a transform replaces only its column's.
pub fn overlay(base: &Recipe, own: &Recipe) -> Recipe {
    let mut recipe = base.clone();
    for (option, values) in &own.options {
        let all = recipe.options.entry(option.clone()).or_default();
        if !matches!(option.as_str(), "drop" | "hash" | "rename" | "transform") {
            all.clear();
        }
        for value in values {
            let is_same = |known: &&mut String| {
                *known == value || (option == "transform" && Recipe::column_of(known) == Recipe::column_of(value))
            };
            match all.iter_mut().find(is_same) {
                Some(known) => known.clone_from(value),
                None => all.push(value.clone()),
            }
        }
    }
    let shared = Recipe { tables: Vec::new(), ..own.clone() };
    for (pattern, table) in &mut recipe.tables {
        *table = overlay(table, own.of_tables(pattern).unwrap_or(&shared));
    }
    let added = own.tables.iter().filter(|(pattern, _)| base.of_tables(pattern).is_none());
    let shared = Recipe { tables: Vec::new(), ..base.clone() };
    recipe.tables.extend(added.map(|(pattern, own)| (pattern.clone(), overlay(&shared, own))));
    recipe
}

impl PipelineOptions {
    /// For a run that does with the options of a recipe, and that no table is to remember.
    pub fn visiting(&self, name: &str, recipe: &Recipe, check: impl Fn(&Self)) -> Result<Config> {
        let configure = |recipe: &Recipe| {
            let mut config = self.with_recipe(recipe).inspect(&check)?.config(None);
            (config.table.name, config.table.is_passing, config.table.keys.is_visiting) = (name.to_owned(), true, true);
            anyhow::Ok(config)
        };
        let (mut config, mut own) = (configure(recipe)?, Vec::new());
        for (pattern, table) in &recipe.tables {
            let mut options = configure(table)?.table;
            Arc::make_mut(&mut options.decode).has_own_key = table.values("key") != recipe.values("key");
            own.push((pattern.clone(), options));
        }
        config.add_tables(own);
        Ok(config)
    }
}

/// The options that a recipe spells. All others have their defaults.
pub fn parse(recipe: &Recipe) -> Result<PipelineOptions> {
    let (command, mut words) = (PipelineOptions::augment_args(Command::new("").no_binary_name(true)), Vec::new());
    for (long, values) in &recipe.options {
        if let Some(value) = values.iter().find(|value| value.ends_with(Recipe::SECRET)) {
            bail!(
                "the pipeline has --{long} {value:?}, with a secret that its table does not keep; give the option here, \
                 or run `alluvium redrive FILE.toml PIPELINE`"
            );
        }
        let option = command.get_arguments().find(|option| option.get_long() == Some(long));
        let is_flag = option.is_some_and(|option| matches!(option.get_action(), ArgAction::SetTrue));
        words
            .extend(values.iter().map(|value| if is_flag { format!("--{long}") } else { format!("--{long}={value}") }));
    }
    let parsed = command.try_get_matches_from(words).and_then(|matches| PipelineOptions::from_arg_matches(&matches));
    parsed.map_err(|error| {
        let cause = error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned();
        anyhow!("the table remembers options that this Alluvium does not take ({cause}); upgrade it")
    })
}
