//! Turns a file's entries into pipelines. A key means what its option means, and the same parser reads both.

use clap::error::{ContextKind, ContextValue};
use clap::{ArgAction, Args, Command, FromArgMatches};

use super::document::{Entry, Mistake, Value};
use crate::cli::args::{Ingest, variable};
use crate::cli::source::Address;
use crate::cli::{LogFormat, values};
use crate::meter::Prices;
use crate::pipeline::Memory;

const TOP_KEYS: [&str; 6] = ["memory", "metrics", "prices", "log-format", "defaults", "pipelines"];
/// Options that are about the process, and so have no place in a pipeline.
const NOT_IN_PIPELINES: [&str; 8] = ["memory", "metrics", "prices", "name", "check", "dry-run", "report", "help"];
const TABLE_KEYS: [&str; 22] = [
    "order-by",
    "hash",
    "deletes",
    "change-feed",
    "history",
    "rename",
    "date-order",
    "snapshots",
    "schema",
    "partition-by",
    "drop",
    "key",
    "transform",
    "where",
    "schema-changes",
    "time-unit",
    "metadata",
    "decimals",
    "deletion-vectors",
    "delete-retention",
    "optimize-every",
    "vacuum-every",
];

pub struct Layout {
    pub memory: Memory,
    pub metrics: Option<String>,
    pub prices: Option<Prices>,
    pub log_format: Option<LogFormat>,
    pub pipelines: Vec<Planned>,
}

pub struct Planned {
    pub name: String,
    pub arguments: Ingest,
    pub tables: Vec<TableSettings>,
    /// The options that a variable gave a part of, which are expressions and so may hold a secret.
    pub secrets: Vec<String>,
}

pub struct TableSettings {
    pub pattern: String,
    pub arguments: Ingest,
    pub has_own_key: bool,
}

fn command() -> Command {
    Ingest::augment_args(Command::new("ingest").no_binary_name(true))
}

/// The options whose variables are set, with those. A file that uses one says so itself.
pub fn unread_variables(text: &str) -> Vec<(String, String)> {
    let is_unread = |(long, name): &(String, String)| {
        !["check", "dry-run", "reconfigure"].contains(&long.as_str())
            && std::env::var_os(name).is_some_and(|value| !value.is_empty())
            && !text.contains(name)
    };
    let command = command();
    command
        .get_arguments()
        .filter_map(|option| option.get_long())
        .map(|long| (long.to_owned(), variable(long)))
        .filter(is_unread)
        .collect()
}

pub fn read(entries: &[Entry]) -> Result<Layout, Mistake> {
    if let Some(entry) = entries.iter().find(|entry| !TOP_KEYS.contains(&entry.key.as_str())) {
        return Err(entry.unknown(TOP_KEYS, "a pipeline's keys go under [defaults] or [pipelines.NAME]"));
    }
    let find = |key: &str| entries.iter().find(|entry| entry.key == key);
    fn setting<T>(entry: Option<&Entry>, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, Mistake> {
        entry
            .map(|entry| parse(entry.text()?).map_err(|cure| (entry.line, format!("{}: {cure}", entry.key))))
            .transpose()
    }
    let defaults = find("defaults").map_or(Ok(&[][..]), Entry::table)?;
    let named = find("pipelines").map_or(Ok(&[][..]), Entry::table)?;
    let pipelines = named.iter().map(|pipeline| plan(pipeline, defaults)).collect::<Result<Vec<_>, _>>()?;
    if pipelines.is_empty() {
        return Err((1, "there is no pipeline; add [pipelines.NAME] with a source and a table".to_owned()));
    }
    let is_input = |planned: &Planned| matches!(&planned.arguments.source, Address::Path(path) if path == "-");
    if let Some((second, _)) = named.iter().zip(&pipelines).filter(|(_, planned)| is_input(planned)).nth(1) {
        return Err((
            second.line,
            "only one pipeline can read standard input; give this one another source".to_owned(),
        ));
    }
    for (index, (entry, second)) in named.iter().zip(&pipelines).enumerate() {
        for first in &pipelines[..index] {
            if let Some(why) = rivalry(&first.arguments, &second.arguments) {
                return Err((entry.line, format!("the pipelines {:?} and {:?} both {why}", first.name, second.name)));
            }
        }
    }
    let memory = setting(find("memory"), values::memory)?.unwrap_or(Memory::DEFAULT);
    if memory.spare() / pipelines.len() < Memory::LEAST_SPARE {
        let line = find("memory").map_or(1, |entry| entry.line);
        return Err((
            line,
            format!("that is too little memory for {} pipelines; allow 100MiB, and 32MiB for each", pipelines.len()),
        ));
    }
    Ok(Layout {
        memory,
        metrics: setting(find("metrics"), values::socket)?,
        prices: setting(find("prices"), values::prices)?,
        log_format: setting(find("log-format"), |text| {
            clap::ValueEnum::from_str(text, false).map_err(|_| "use text or json".to_owned())
        })?,
        pipelines,
    })
}

/// Later entries replace earlier ones, but fields to drop or hash and Kafka's options add up.
fn merged(layers: &[&[Entry]]) -> Vec<Entry> {
    let mut entries = Vec::<Entry>::new();
    for entry in layers.iter().copied().flatten().filter(|entry| entry.key != "tables") {
        entries.retain(|earlier| {
            earlier.key != entry.key || matches!(entry.key.as_str(), "drop" | "hash" | "X" | "kafka-option")
        });
        entries.push(entry.clone());
    }
    entries
}

fn plan(pipeline: &Entry, defaults: &[Entry]) -> Result<Planned, Mistake> {
    let own = pipeline.table()?;
    if let Some(entry) = defaults.iter().find(|entry| entry.key == "tables") {
        return Err((
            entry.line,
            "tables belong to one pipeline; write [pipelines.NAME.tables.\"DB.TABLE\"]".to_owned(),
        ));
    }
    let arguments = parse(pipeline, &merged(&[defaults, own]))?;
    let mut tables = Vec::new();
    for table in own.iter().find(|entry| entry.key == "tables").map_or(Ok(&[][..]), Entry::table)? {
        let entries = table.table()?;
        if arguments.table.template.is_none() {
            return Err((
                table.line,
                "this pipeline has one table; put {table} or {topic} in its path, or move these keys up".to_owned(),
            ));
        }
        if let Some(entry) = entries.iter().find(|entry| !TABLE_KEYS.contains(&entry.key.as_str())) {
            return Err(
                entry.unknown(TABLE_KEYS, "it may be for the whole pipeline; a table's name with a dot needs quotes")
            );
        }
        let settings = parse(pipeline, &merged(&[defaults, own, entries]))?;
        let has_own_key = entries.iter().any(|entry| entry.key == "key");
        tables.push(TableSettings { pattern: table.key.clone(), arguments: settings, has_own_key });
    }
    Ok(Planned { name: pipeline.key.clone(), arguments, tables, secrets: [defaults, own].map(secrets).concat() })
}

fn secrets(entries: &[Entry]) -> Vec<String> {
    let of = |entry: &Entry| match &entry.value {
        Value::Table(inner) => secrets(inner),
        Value::Texts { texts, filled } if matches!(entry.key.as_str(), "transform" | "where") => {
            filled.iter().flat_map(|index| texts[*index].lines().chain([&*texts[*index]])).map(str::to_owned).collect()
        }
        Value::Texts { .. } => Vec::new(),
    };
    entries.iter().flat_map(of).collect()
}

/// Why two pipelines would each get only some of a source's messages, if they would.
fn rivalry(a: &Ingest, b: &Ingest) -> Option<String> {
    let is_alike = a.table.to_string() == b.table.to_string() && a.pipeline.written.0 == b.pipeline.written.0;
    match (&a.source, &b.source, &a.stream.kafka.group) {
        _ if is_alike => None,
        (Address::Sqs(queue), Address::Sqs(other), _) if queue.may_be(other) => Some(format!(
            "read {queue}, so each would delete messages that the other needs; give each its own queue, fed by one SNS topic"
        )),
        (Address::Kafka(topics), Address::Kafka(other), Some(group))
            if topics.brokers == other.brokers && b.stream.kafka.group.as_ref() == Some(group) =>
        {
            Some(format!("are in the group {group:?}, which would share a topic out among them; leave group out"))
        }
        _ => None,
    }
}

fn parse(pipeline: &Entry, entries: &[Entry]) -> Result<Ingest, Mistake> {
    let (command, mut words) = (command(), vec![format!("--name={}", pipeline.key)]);
    let options = || {
        command
            .get_arguments()
            .filter_map(|option| Some((option.get_long().filter(|long| !NOT_IN_PIPELINES.contains(long))?, option)))
    };
    for entry in entries.iter().filter(|entry| !matches!(entry.key.as_str(), "source" | "table")) {
        let key = if entry.key == "X" { "kafka-option" } else { &entry.key };
        let Some((_, option)) = options().find(|(long, _)| *long == key) else {
            return Err(match TOP_KEYS.contains(&key) {
                true => (entry.line, format!("{key:?} is for the whole process; move it to the top of the file")),
                false => entry.unknown(
                    options().map(|(long, _)| long).chain(["source", "table", "tables"]),
                    "see `alluvium ingest --help`",
                ),
            });
        };
        match (&entry.value, option.get_action()) {
            (Value::Table(properties), _) if key == "kafka-option" => {
                flatten(properties, "--kafka-option=", &mut words)?
            }
            (_, ArgAction::SetTrue) => match entry.text()? {
                "true" => words.push(format!("--{key}")),
                "false" => {}
                _ => return Err((entry.line, format!("{key} is true or false"))),
            },
            (Value::Texts { texts, .. }, ArgAction::Append) => {
                words.extend(texts.iter().map(|text| format!("--{key}={text}")))
            }
            (Value::Texts { texts, .. }, _) if matches!(key, "schema" | "partition-by") => {
                words.push(format!("--{key}={}", texts.join(", ")))
            }
            _ => words.push(format!("--{key}={}", entry.text()?)),
        }
    }
    words.push("--".to_owned());
    for key in ["source", "table"] {
        let entry = entries.iter().find(|entry| entry.key == key);
        words.push(
            entry
                .ok_or_else(|| {
                    (pipeline.line, format!("the pipeline {:?} has no {key}; add {key} = \"...\"", pipeline.key))
                })?
                .text()?
                .to_owned(),
        );
    }
    let parsed = command.clone().try_get_matches_from(words).and_then(|matches| Ingest::from_arg_matches(&matches));
    let arguments = parsed.map_err(|error| blame(&error, pipeline, entries))?.completed();
    arguments.conflict().map_or(Ok(()), |conflict| Err((pipeline.line, conflict.replace("--", ""))))?;
    let line = entries
        .iter()
        .rfind(|entry| matches!(entry.key.as_str(), "X" | "kafka-option"))
        .map_or(pipeline.line, |entry| entry.line);
    arguments.stream.kafka.refusal().map_or(Ok(arguments), |why| Err((line, why)))
}

/// A property's name has dots, which TOML reads as nesting unless they are quoted.
fn flatten(entries: &[Entry], prefix: &str, words: &mut Vec<String>) -> Result<(), Mistake> {
    for entry in entries {
        match &entry.value {
            Value::Table(inner) => flatten(inner, &format!("{prefix}{}.", entry.key), words)?,
            Value::Texts { .. } => words.push(format!("{prefix}{}={}", entry.key, entry.text()?)),
        }
    }
    Ok(())
}

fn blame(error: &clap::Error, pipeline: &Entry, entries: &[Entry]) -> Mistake {
    let text = |kind| error.get(kind).map(ContextValue::to_string).unwrap_or_default();
    let option = text(ContextKind::InvalidArg).to_lowercase();
    let key = option.trim_start_matches(['-', '<']).split([' ', '=', '>']).next().unwrap_or_default();
    let (entry, choices) = (entries.iter().rfind(|entry| entry.key == key), text(ContextKind::ValidValue));
    let cure = std::error::Error::source(error).map(ToString::to_string);
    let cure = cure.unwrap_or_else(|| {
        if choices.is_empty() { "give it a value".to_owned() } else { format!("use one of: {choices}") }
    });
    match entry {
        Some(Entry { line, value: Value::Texts { filled, .. }, .. }) if !filled.is_empty() => {
            (*line, format!("{key} is not valid with its variables filled in; check them"))
        }
        Some(entry) => (entry.line, format!("{key} is {:?}: {cure}", text(ContextKind::InvalidValue))),
        None => (pipeline.line, format!("the pipeline {:?}: {cure}", pipeline.key)),
    }
}
