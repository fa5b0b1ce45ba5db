//! The function's variables: sqs-ingest's own, and every option as `ALLUVIUM_*`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ContextValue};
use clap::parser::ValueSource;
use clap::{FromArgMatches, Parser};

use crate::cli::{
    LogFormat, PipelineOptions, SourceAddress, SourceOptions, UpkeepOptions, command, misspelt_variable, variable,
};
use crate::pipeline::{Cadence, Config, Memory};
use crate::source::sqs::Address;

#[derive(Parser)]
pub struct Options {
    #[command(flatten)]
    pub pipeline: PipelineOptions,
    #[command(flatten)]
    pub source: SourceOptions,

    #[command(flatten)]
    upkeep: UpkeepOptions,
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,
}

pub struct Settings {
    pub options: Options,
    pub config: Config,
    pub table: crate::sink::Address,
    /// The queue to take more messages from, and the most to take in an invocation.
    pub buffer_more: Option<(Address, usize)>,
    /// What each scheduled event drains.
    pub database: Option<SourceAddress>,
}

fn text(name: &str) -> Result<Option<String>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(|value| value.into_string().map_err(|_| anyhow!("{name} is not UTF-8 text"))).transpose()
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let command = command::<Options>();
        if let Some(mistake) = misspelt_variable(&command) {
            bail!("{mistake}");
        }
        let matches = command.try_get_matches_from(["alluvium-lambda"]).map_err(name_the_variable)?;
        let mut options = Options::from_arg_matches(&matches)?;
        let is_set = |id: &str| matches.value_source(id) == Some(ValueSource::EnvVariable);
        match text("UNWRAP_SNS_ENVELOPE")?.map(|value| value.to_ascii_lowercase()).as_deref() {
            None | Some("false" | "0" | "no" | "off") => {}
            Some(_) if is_set("envelope") => bail!("UNWRAP_SNS_ENVELOPE and ALLUVIUM_ENVELOPE are both set; keep one"),
            Some(_) => options.pipeline.unwrap_records_in_sns(),
        }
        let parse = |url: String| SourceAddress::parse(url.into()).map_err(|why| anyhow!("ALLUVIUM_SOURCE: {why}"));
        let database = text("ALLUVIUM_SOURCE")?.map(parse).transpose()?;
        if let Some(source) = &database {
            ensure!(
                source.is_database(),
                "ALLUVIUM_SOURCE is for a database; a queue or a stream comes by its trigger"
            );
            options.pipeline.take_changes();
            (options.source.drain, options.source.database.is_scheduled) = (true, true);
        }
        let mut config = options.pipeline.config(Some(&options.source));
        config.table.upkeep = options.upkeep.schedule();
        if database.is_none() {
            // Objects may be larger than any one flush.
            let cadence = if options.source.objects { Cadence::Continuous } else { Cadence::Once };
            (config.flush.cadence, config.table.rewrites) = (cadence, false);
        }
        if !is_set("flush_interval") {
            config.flush.interval = Duration::MAX;
        }
        if let Some(megabytes) = text("AWS_LAMBDA_FUNCTION_MEMORY_SIZE")?.and_then(|text| text.parse::<usize>().ok()) {
            let function = megabytes.saturating_mul(1 << 20).max(Memory::LEAST);
            config.memory = Memory(if is_set("memory") { config.memory.0.min(function) } else { function });
        }

        let table = text("DELTA_TABLE_URI")?
            .context("DELTA_TABLE_URI is not set; set it to the table, as s3://bucket/prefix")?;
        let table = table.parse().map_err(|why| anyhow!("DELTA_TABLE_URI is {table:?}: {why}"))?;
        let conflict = match &database {
            Some(source) => options.source.conflict_among(source, &table, &options.pipeline),
            None => options.pipeline.conflict(&table),
        };
        if let Some(conflict) = conflict {
            let word = |word: &str| word.strip_prefix("--").map_or_else(|| word.to_owned(), variable);
            bail!("{}", conflict.split(' ').map(word).collect::<Vec<_>>().join(" "));
        }
        let batches = text("BUFFER_MORE_MESSAGES")?.map(|count| {
            count.trim().parse::<usize>().map_err(|_| {
                anyhow!("BUFFER_MORE_MESSAGES is {count:?}; set it to a number of batches of ten, or leave it out")
            })
        });
        let messages = batches.transpose()?.map_or(usize::MAX, |batches| batches.saturating_mul(10));
        let queue = text("BUFFER_MORE_QUEUE_URL")?.map(|url| {
            let parsed = Address::parse(&url).unwrap_or_else(|| Err("set it to the queue's URL".to_owned()));
            parsed.map_err(|why| anyhow!("BUFFER_MORE_QUEUE_URL is {url:?}: {why}"))
        });
        Ok(Self {
            options,
            config,
            table,
            database,
            buffer_more: queue.transpose()?.filter(|_| messages > 0).map(|queue| (queue, messages)),
        })
    }
}

/// clap speaks of options, and a function's user has set variables.
fn name_the_variable(error: clap::Error) -> anyhow::Error {
    let text = |kind| error.get(kind).map(ContextValue::to_string).unwrap_or_default();
    let option = text(ContextKind::InvalidArg);
    let name = variable(option.trim_start_matches('-').split([' ', '=']).next().unwrap_or_default());
    let cure = std::error::Error::source(&error)
        .map_or_else(|| format!("use one of: {}", text(ContextKind::ValidValue)), ToString::to_string);
    anyhow!("{name} is {:?}: {cure}", text(ContextKind::InvalidValue))
}
