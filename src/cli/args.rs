//! The commands and their arguments.

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use super::logging::LogFormat;
use super::options::{PipelineOptions, UpkeepOptions};
use super::source::{Address, SourceOptions};
use super::{
    detach, erase, exit_for, exit_on, history, plan, restore, rewrite, run, show, status, upkeep, values, verify,
};
use crate::model::{Timestamp, is_near_miss};

/// Lands streams in Delta Lake tables: exactly once, with no cluster.
#[derive(Parser)]
#[command(name = "alluvium", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// How logs are written to stderr
    #[arg(long, global = true, value_enum, default_value = "text", value_name = "FORMAT", display_order = 900)]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub enum Command {
    /// Land a source's messages in a table
    #[command(after_help = INGEST_EXAMPLES)]
    Ingest(Box<Ingest>),
    /// Run many pipelines from one file
    #[command(after_help = "Examples:\n  alluvium run pipelines.toml --dry-run\n  alluvium run pipelines.toml")]
    Run(run::Arguments),
    /// Print a table's rows
    #[command(after_help = SHOW_EXAMPLES)]
    Show(show::Arguments),
    /// List a table's commits
    #[command(after_help = "Example:\n  alluvium history lake/orders")]
    History(history::Arguments),
    /// Compare mirrors with their database, and repair them
    #[command(after_help = "Example:\n  alluvium verify postgres://app@db/shop 's3://lake/{schema}/{table}' --repair")]
    Verify(verify::Arguments),
    /// Remove a person's rows, and every copy of them
    #[command(after_help = "Example:\n  alluvium erase 's3://lake/{table}' --match customer_id=42 --now --dry-run")]
    Erase(erase::Arguments),
    /// Put a table back, with its positions, so that its source is read again from there
    #[command(
        after_help = "Examples:\n  alluvium restore lake/orders --version 12\n  alluvium restore 'lake/{table}' --time 2h"
    )]
    Restore(restore::Arguments),
    /// Land a table's dead letters, once their cause is fixed
    #[command(after_help = REDRIVE_EXAMPLES)]
    Redrive(Box<Redrive>),
    /// Rename, retype or drop columns, or partition anew, beside running writers
    #[command(after_help = REWRITE_EXAMPLES)]
    Rewrite(Box<rewrite::Arguments>),
    /// Describe a table's health, and say what to do about it
    #[command(
        after_help = "Examples:\n  alluvium status lake/orders\n  alluvium status s3://lake/orders --max-age 15m\n  alluvium status s3://lake/orders --ddl athena"
    )]
    Status(status::Arguments),
    /// Pack a table's small files, and rewrite its heavily masked ones
    #[command(
        after_help = "Examples:\n  alluvium optimize lake/orders\n  alluvium optimize 'lake/{db}/{schema}/{table}' --purge"
    )]
    Optimize(upkeep::Optimize),
    /// Delete the files that a table no longer needs
    #[command(
        after_help = "Examples:\n  alluvium vacuum lake/orders --dry-run\n  alluvium vacuum lake/orders --dead-letter-retention 30d"
    )]
    Vacuum(upkeep::Vacuum),
    /// Remove the slot and the publication that a PostgreSQL mirror has made
    #[command(after_help = "Example:\n  alluvium detach postgres://app@db/shop 's3://lake/{schema}/{table}'")]
    Detach(detach::Arguments),
    /// Work out the monthly bill for a workload, and the settings to use
    #[command(
        after_help = "Examples:\n  alluvium plan --rate 200 --size 1KiB --freshness 2m\n  alluvium plan --database --tables 20 --rate 50 --size 300B --freshness 5m"
    )]
    Plan(plan::Arguments),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(alluvium completions bash)")]
    Completions { shell: clap_complete::Shell },
}

const INGEST_EXAMPLES: &str = "Examples:
  alluvium ingest orders.jsonl lake/orders
  alluvium ingest exports/ s3://lake/orders --partition-by 'day=date(placed_at)'
  alluvium ingest postgres://app@db/shop 's3://lake/{schema}/{table}'
  alluvium ingest 's3://exports/orders/*.csv' s3://lake/orders --drain
  alluvium ingest mongodb://db/shop 's3://lake/{table}'
  alluvium ingest sqs://orders s3://lake/orders --envelope sns
  alluvium ingest kinesis://clicks s3://lake/clicks --from latest --metrics 127.0.0.1:9464
  alluvium ingest 'kafka://broker:9092/^pg[.].*' 's3://lake/{db}/{schema}/{table}' --cdc debezium
  tail -F app.log | alluvium ingest - lake/logs --flush-interval 10s";

const SHOW_EXAMPLES: &str = "Examples:
  alluvium show lake/orders
  alluvium show lake/orders --where 'total > `100`' --columns id,total --version 3
  alluvium show lake/orders/_dead_letters --json";

const REDRIVE_EXAMPLES: &str = "Examples:
  alluvium redrive lake/orders --dry-run
  alluvium redrive lake/orders --since 1day --schema-changes follow
  alluvium redrive pipelines.toml orders
  alluvium redrive lake/orders --until 2026-01-01 --discard";

const REWRITE_EXAMPLES: &str = "Examples:
  alluvium rewrite lake/orders --rename price=unit_price --dry-run
  alluvium rewrite lake/orders --schema 'total decimal(12,2)' --drop card
  alluvium rewrite lake/orders --partition-by 'day=date(placed_at)'
  alluvium rewrite lake/orders";

#[derive(Args)]
pub struct Ingest {
    /// A file, a folder or a pattern, - for standard input, objects (s3://BUCKET/PREFIX), a queue (sqs://NAME, its URL
    /// or its ARN), streams (kinesis://NAME[,...] or an ARN), topics (kafka://HOST:PORT[,...]/TOPIC[,...]), or a
    /// database (postgres://USER@HOST/DATABASE or mongodb://HOST/DATABASE)
    #[arg(value_parser = OsStringValueParser::new().try_map(Address::parse))]
    pub source: Address,

    /// A folder or s3://bucket/prefix, created if absent. With {topic}, {db}, {schema}, {table} or {route}
    /// in it, many tables
    pub table: crate::sink::Address,

    /// Test the settings, the source, the table and the permissions, and write no data
    #[arg(long)]
    pub check: bool,

    /// Read a sample, and print what would land. Nothing is written or acknowledged
    #[arg(long, conflicts_with = "check")]
    pub dry_run: bool,

    /// Write the closing summary to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Serve /metrics and /healthz at this address
    #[arg(long, value_name = "HOST:PORT", value_parser = values::socket)]
    pub metrics: Option<String>,

    #[command(flatten)]
    pub pipeline: PipelineOptions,

    #[command(flatten)]
    pub stream: SourceOptions,

    #[command(flatten)]
    pub upkeep: UpkeepOptions,
}

#[derive(Args)]
pub struct Redrive {
    /// The table that the dead letters were meant for, as `ingest` was given it, or a file for `run`
    #[arg(value_name = "TABLE|FILE.toml")]
    pub table: String,

    /// The file's pipeline whose letters to land
    #[arg(value_name = "PIPELINE")]
    pub in_file: Option<String>,

    /// Only letters from this time on: 2026-01-31T08:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub since: Option<Timestamp>,

    /// Only letters up to this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub until: Option<Timestamp>,

    /// Say what would land, and land nothing
    #[arg(long, conflicts_with = "discard")]
    pub dry_run: bool,

    /// Apply the changes that were kept only because their order, or the meaning of a null, is in doubt
    #[arg(long, conflicts_with = "discard")]
    pub force: bool,

    /// Remove the letters without landing them
    #[arg(long, conflicts_with_all = ["where", "include", "exclude"])]
    pub discard: bool,

    /// Write the closing summary to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    #[command(flatten)]
    pub pipeline: PipelineOptions,
}

/// The variable that stands for an option.
pub fn variable(long: &str) -> String {
    format!("ALLUVIUM_{}", long.to_uppercase().replace('-', "_"))
}

/// The parser for `T`, with a variable for every option.
pub fn command<T: CommandFactory>() -> clap::Command {
    fn with_variable(argument: Arg) -> Arg {
        let Some(name) = argument.get_long().map(variable) else { return argument };
        // An empty variable is how templates leave a setting out.
        if std::env::var_os(&name).is_some_and(|value| value.is_empty()) {
            return argument;
        }
        match argument.env(name).hide_env_values(true) {
            flag if matches!(flag.get_action(), ArgAction::SetTrue) => flag.value_parser(BoolishValueParser::new()),
            option => option,
        }
    }
    T::command().mut_args(with_variable).mut_subcommands(|command| {
        // A pipeline's variables, or a deployment's, must not choose what a command changes or shows.
        let unset: &[&str] = match command.get_name() {
            "rewrite" => &rewrite::CHANGES,
            "show" => &["where", "columns", "version"],
            "restore" => &["version", "time"],
            "erase" => &["match", "now"],
            _ => &[],
        };
        command.mut_args(|it| if unset.contains(&it.get_id().as_str()) { it } else { with_variable(it) })
    })
}

/// A variable that is nearly one of the command's, and none of any command's.
pub fn misspelt_variable(command: &clap::Command) -> Option<String> {
    let longs =
        |command: &clap::Command| Vec::from_iter(command.get_arguments().filter_map(Arg::get_long).map(variable));
    let own = longs(command);
    // All commands are built only once a name is in doubt.
    let is_anothers = |name: &String| {
        let all = Cli::command();
        all.get_subcommands().chain([&all]).any(|command| longs(command).contains(name))
    };
    let suffix =
        |name: &str| Some(name.split_at_checked(9).filter(|it| it.0.eq_ignore_ascii_case("ALLUVIUM_"))?.1.to_owned());
    std::env::vars_os().filter(|(_, value)| !value.is_empty()).find_map(|(name, _)| {
        let name = name.into_string().ok().filter(|name| !own.contains(name))?;
        let written = suffix(&name)?;
        let is_meant = |meant: &&String| {
            suffix(meant).is_some_and(|it| it.eq_ignore_ascii_case(&written) || is_near_miss(&written, &it))
        };
        let meant = own.iter().find(is_meant).filter(|_| !is_anothers(&name))?;
        Some(format!("no option has the variable {name:?}; did you mean {meant}?"))
    })
}

impl Cli {
    /// Exits with status 2 on wrong usage.
    pub fn from_process() -> Self {
        let mut command = command::<Self>();
        let matches = command.try_get_matches_from_mut(std::env::args_os()).unwrap_or_else(|error| exit_for(&error));
        // A file for `run` names its own variables.
        let own =
            matches.subcommand_name().filter(|name| *name != "run").and_then(|name| command.find_subcommand(name));
        exit_on(own.and_then(misspelt_variable).as_deref());
        Self::from_arg_matches(&matches).unwrap_or_else(|error| exit_for(&error))
    }
}
