//! The options that every way of running a pipeline shares.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use encoding_rs::Encoding;

use super::recipe::{self, Written};
use super::values::{choice, duration, flush_size, memory, prices};
use super::{SourceOptions, ddl};
use crate::delta::Location;
use crate::format::csv::Hints;
use crate::format::{
    self, AwsDialect, Cdc, Decimals, DropList, Envelope, Expression, HashKey, Hashing, OnBadRecord, Pattern, Rules,
    Snapshots, Transform,
};
use crate::meter::Prices;
use crate::model::{
    Column, DateOrder, DecimalMark, Format, OnDataLoss, Partition, Recipe, TimeUnit, Type, column_name, fold_name,
};
use crate::pipeline::{Cadence, Config, FlushPolicy, Memory, Selection};
use crate::schema::{Rename, SchemaChanges};
use crate::sink::{Address, DeletionVectors, KeySettings, Period, Schedule, TableOptions};
use crate::source::file::Reading;

// An alias hides the `Vec` from clap, which would take it for an option that repeats.
pub type Columns = Vec<Column>;
pub type Partitions = Vec<Partition>;
type Envelopes = Vec<Envelope>;
/// `None` for Debezium's.
type Dialect = Option<AwsDialect>;

const ENVELOPES: [(&str, Envelope); 6] = [
    ("sns", Envelope::Sns),
    ("eventbridge", Envelope::EventBridge),
    ("records", Envelope::Records),
    ("cloudwatch-logs", Envelope::CloudWatchLogs),
    ("keyed", Envelope::Keyed),
    ("connect", Envelope::Connect),
];

const FORMATS: [(&str, Format); 5] = [
    ("json", Format::Json),
    ("csv", Format::Csv),
    ("parquet", Format::Parquet),
    ("avro", Format::Avro),
    ("raw", Format::Raw),
];

const CHANGES: [(&str, Option<AwsDialect>); 3] =
    [("debezium", None), ("dms", Some(AwsDialect::Dms)), ("dynamodb", Some(AwsDialect::DynamoDb))];

const SCHEMA_CHANGES: [(&str, SchemaChanges); 4] = [
    ("follow", SchemaChanges::Follow),
    ("add", SchemaChanges::Add),
    ("ignore", SchemaChanges::Ignore),
    ("reject", SchemaChanges::Reject),
];

pub const DATE_ORDERS: [(&str, DateOrder); 2] = [("dmy", DateOrder::Dmy), ("mdy", DateOrder::Mdy)];

#[derive(Args)]
pub struct PipelineOptions {
    #[command(flatten)]
    pub written: Written,

    /// The pipeline's identity in the table. Positions are kept for each name
    #[arg(long, default_value = "default", value_parser = NonEmptyStringValueParser::new())]
    pub name: String,

    /// raw keeps each message's bytes in the column `value`. gzip and zstd need no option [default:
    /// by a file's suffix, else json]
    #[arg(long, help_heading = "Decoding", value_parser = choice(&FORMATS))]
    format: Option<Format>,

    /// What stands between CSV's cells, such as ';' or tab [default: from the header]
    #[arg(long, help_heading = "Decoding", value_name = "SIGN", value_parser = delimiter)]
    delimiter: Option<u8>,

    /// How CSV's 1,234 is read [default: by the file's other numbers]
    #[arg(long, help_heading = "Decoding", value_name = "MARK", value_parser = choice(&[("point", DecimalMark::Point), ("comma", DecimalMark::Comma)]))]
    decimal_mark: Option<DecimalMark>,

    /// Of JSON and CSV, such as windows-1252 [default: the byte order mark's, else UTF-8]
    #[arg(long, help_heading = "Decoding", value_name = "LABEL", value_parser = encoding)]
    encoding: Option<&'static Encoding>,

    /// What to unwrap, from the outside in: sns, eventbridge, records (each item of `Records`),
    /// cloudwatch-logs, keyed ({"topic","key","value"}), connect ({"schema","payload"}), or none
    #[arg(long, help_heading = "Decoding", value_name = "KINDS", value_parser = envelopes)]
    envelope: Option<Envelopes>,

    /// Send each record to the table that this names, as {route} in the path
    #[arg(long, help_heading = "Decoding", value_name = "JMESPATH", value_parser = Expression::parse)]
    route: Option<Expression>,

    /// Types for the named columns, such as 'id long, total decimal(12,2)'. The rest are inferred
    #[arg(long, help_heading = "Decoding", value_name = "COLUMNS", value_parser = ddl::columns)]
    schema: Option<Columns>,

    /// The unit of a bare number in a timestamp column [default: auto, which each column settles once]
    #[arg(long, help_heading = "Decoding", value_name = "UNIT", value_parser = choice(&TimeUnit::NAMED))]
    time_unit: Option<TimeUnit>,

    /// How 01/02/2024 is read [default: each column settles it once]
    #[arg(long, help_heading = "Decoding", value_name = "ORDER", value_parser = choice(&DATE_ORDERS))]
    date_order: Option<DateOrder>,

    /// What to do with new fields and values that do not fit [default: follow, or ignore on a table
    /// made by another engine]
    #[arg(long, help_heading = "Decoding", value_name = "MODE", value_parser = choice(&SCHEMA_CHANGES))]
    schema_changes: Option<SchemaChanges>,

    /// The source has renamed this column: carry its values over. Repeatable
    #[arg(long, help_heading = "Decoding", value_name = "OLD=NEW", value_delimiter = ',', value_parser = Rename::parse)]
    rename: Vec<Rename>,

    /// Accept options that the table's remembered ones would refuse, and names that no record has
    #[arg(long, help_heading = "Decoding")]
    pub reconfigure: bool,

    /// For a new table, such as 'region, day=date(ts)'
    #[arg(long, help_heading = "Decoding", value_name = "COLUMNS", value_parser = ddl::partitions)]
    partition_by: Option<Partitions>,

    /// Set a column from an expression, such as 'day: substr(ts, `0`, `10`)'. Repeatable
    #[arg(long, help_heading = "Decoding", value_name = "COLUMN: JMESPATH", value_delimiter = '\n', value_parser = Transform::parse)]
    transform: Vec<Transform>,

    /// Keep only the messages that match
    #[arg(long = "where", id = "where", help_heading = "Decoding", value_name = "JMESPATH", value_parser = Expression::parse)]
    filter: Option<Expression>,

    /// Land only the tables that match, such as 'shop.*'
    #[arg(long, help_heading = "Decoding", value_name = "PATTERNS", value_delimiter = ',')]
    include: Vec<String>,

    /// Leave out the tables that match, such as '*.audit_*'
    #[arg(long, help_heading = "Decoding", value_name = "PATTERNS", value_delimiter = ',')]
    exclude: Vec<String>,

    /// Where Avro messages' schemas are: https://USER:PASSWORD@HOST:PORT
    #[arg(long, help_heading = "Decoding", value_name = "URL")]
    pub schema_registry: Option<String>,

    /// Fields that are stored nowhere, such as card,customer.email
    #[arg(long, help_heading = "Decoding", value_name = "FIELDS", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    drop: Vec<String>,

    /// Fields to store only a keyed hash of, such as email. The key is in ALLUVIUM_HASH_KEY
    #[arg(long, help_heading = "Decoding", value_name = "FIELDS", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    hash: Vec<String>,

    /// Add each message's source, position and arrival time as the column _source
    #[arg(long, help_heading = "Decoding")]
    metadata: bool,

    /// Apply change events, in place of appending
    #[arg(long, help_heading = "Upserts", value_name = "KIND", value_parser = choice(&CHANGES))]
    cdc: Option<Dialect>,

    /// The columns that identify a row. Without --cdc, the last message for a key wins [default:
    /// with --cdc, the message key's fields]
    #[arg(long, help_heading = "Upserts", value_name = "COLUMNS", value_delimiter = ',')]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    key: Vec<String>,

    /// With --key, the record with the greatest number, date or time in this column wins
    #[arg(long, help_heading = "Upserts", value_name = "COLUMN", value_parser = NonEmptyStringValueParser::new())]
    order_by: Option<String>,

    /// replace has a finished snapshot remove the rows that it lacks. merge only reports them
    #[arg(long, help_heading = "Upserts", default_value = "merge", value_name = "MODE")]
    #[arg(value_parser = choice(&[("merge", Snapshots::Merge), ("replace", Snapshots::Replace)]))]
    snapshots: Snapshots,

    /// off rewrites the files that hold changed rows, for readers that lack deletion vectors
    /// [default: on for a new table, else as the table has it]
    #[arg(long, help_heading = "Upserts", value_name = "SWITCH")]
    #[arg(value_parser = choice(&[("on", DeletionVectors::On), ("off", DeletionVectors::Off)]))]
    deletion_vectors: Option<DeletionVectors>,

    /// How decimals are spelled in events with no schema block. Needed only for a value such as
    /// "1234", when no other in its flush tells
    #[arg(long, help_heading = "Upserts", value_name = "MODE")]
    #[arg(value_parser = choice(&[("base64", Decimals::Base64), ("text", Decimals::Text)]))]
    decimals: Option<Decimals>,

    /// mark keeps a deleted row's last values, with _deleted true
    #[arg(long, help_heading = "Upserts", default_value = "remove", value_name = "MODE", action = ArgAction::Set)]
    #[arg(value_parser = choice(&[("remove", false), ("mark", true)]))]
    deletes: bool,

    /// Write Delta's change data feed [default: as the table has it]
    #[arg(long, help_heading = "Downstream", value_name = "SWITCH", value_parser = choice(&[("on", true), ("off", false)]))]
    change_feed: Option<bool>,

    /// Also append every change to this table. For many tables, a folder or a path with placeholders
    #[arg(long, help_heading = "Downstream", value_name = "TABLE")]
    history: Option<Address>,

    /// Register each table in this database, and keep its columns true
    #[arg(long, help_heading = "Downstream", value_name = "glue://DATABASE", value_parser = glue_database)]
    pub catalog: Option<String>,

    /// How long a deleted key is remembered, so that a late change cannot bring its row back
    #[arg(long, help_heading = "Upserts", default_value = "4d", value_name = "DURATION", value_parser = duration)]
    delete_retention: Duration,

    /// A MongoDB to fetch a document from, when a partial update cannot be applied
    #[arg(long, help_heading = "Upserts", value_name = "URL")]
    pub lookup: Option<String>,

    /// What to do when what exactly-once relies on is gone: stored positions, message ids, delete
    /// markers, dead letters or one of many tables
    #[arg(long, help_heading = "Bad records", default_value = "fail", value_name = "ACTION")]
    #[arg(value_parser = choice(&[("fail", OnDataLoss::Fail), ("continue", OnDataLoss::Continue)]))]
    on_data_loss: OnDataLoss,

    /// Keep a bad record as a dead letter, or stop before it
    #[arg(long, help_heading = "Bad records", default_value = "keep", value_name = "ACTION")]
    #[arg(value_parser = choice(&[("keep", OnBadRecord::Keep), ("fail", OnBadRecord::Fail)]))]
    on_bad_record: OnBadRecord,

    /// Where dead letters are kept [default: TABLE/_dead_letters]
    #[arg(long, help_heading = "Bad records", value_name = "TABLE")]
    pub dead_letters: Option<Location>,

    /// Commit when the oldest message has waited this long
    #[arg(long, help_heading = "Commits", default_value = "60s", value_name = "DURATION", value_parser = duration)]
    flush_interval: Duration,

    /// ... or when this much Parquet is ready
    #[arg(long, help_heading = "Commits", default_value = "128MiB", value_name = "SIZE", value_parser = flush_size)]
    flush_size: usize,

    /// ... or after this many messages
    #[arg(long, help_heading = "Commits", value_name = "N")]
    flush_messages: Option<NonZeroUsize>,

    /// The bound on the whole process
    #[arg(long, help_heading = "Commits", default_value_t = Memory::DEFAULT, value_name = "SIZE", value_parser = memory)]
    pub memory: Memory,

    /// A file that overrides the built-in prices
    #[arg(long, value_name = "FILE", value_parser = prices)]
    pub prices: Option<Prices>,
}

#[derive(Args)]
#[command(next_help_heading = "Upkeep")]
pub struct UpkeepOptions {
    /// How often small files are packed, or off [default: 1h, or off on a table made by another engine]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    optimize_every: Option<Period>,

    /// How often expired files are deleted, or off [default: 24h, or off on a table made by another engine]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    vacuum_every: Option<Period>,

    /// Have a vacuum remove dead letters that are older than this [default: keep them]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    dead_letter_retention: Option<Duration>,
}

fn envelopes(text: &str) -> Result<Envelopes, String> {
    let kind =
        |name: &str| ENVELOPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())).map(|(_, kind)| *kind);
    let kinds = text.split(',').filter(|_| !text.eq_ignore_ascii_case("none")).map(kind).collect::<Option<Vec<_>>>();
    let kinds =
        kinds.ok_or_else(|| format!("write none, or some of {}", ENVELOPES.map(|(name, _)| name).join(", ")))?;
    match kinds.iter().rev().skip(1).any(|kind| *kind == Envelope::Connect) {
        true => Err("connect holds the record itself, so it comes last".to_owned()),
        false => Ok(kinds),
    }
}

fn delimiter(text: &str) -> Result<u8, String> {
    match (text, text.as_bytes()) {
        ("tab" | "\\t", _) => Ok(b'\t'),
        (_, [sign]) if !matches!(sign, b'"' | b'\r' | b'\n') => Ok(*sign),
        _ => Err("write one ASCII sign, or tab".to_owned()),
    }
}

fn encoding(label: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or_else(|| "write a label such as windows-1252, shift_jis or utf-16le".to_owned())
}

fn glue_database(text: &str) -> Result<String, String> {
    let is_name = |name: &&str| {
        (1..256).contains(&name.len()) && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it))
    };
    let name = text.strip_prefix("glue://").map(|rest| rest.trim_end_matches('/')).filter(is_name);
    name.map(str::to_lowercase)
        .ok_or_else(|| "write glue://DATABASE, with letters, digits and _ in its name".to_owned())
}

pub const NO_HASH_KEY: &str = "--hash needs a secret of at least 32 bytes in ALLUVIUM_HASH_KEY; make one with `openssl rand -hex 32`, and keep it";

pub fn hashing(fields: &[String]) -> Hashing {
    Hashing { fields: DropList::new(fields), key: HashKey::from_variable() }
}

fn period(text: &str) -> Result<Period, String> {
    if text == "off" {
        return Ok(Period::Off);
    }
    duration(text)
        .ok()
        .filter(|period| !period.is_zero())
        .map(Period::Every)
        .ok_or_else(|| "write off, or a period such as 30m or 24h".to_owned())
}

impl UpkeepOptions {
    pub fn schedule(&self) -> Schedule {
        Schedule {
            optimize: self.optimize_every.unwrap_or_default(),
            vacuum: self.vacuum_every.unwrap_or_default(),
            dead_letter_retention: self.dead_letter_retention,
        }
    }
}

impl PipelineOptions {
    /// For sqs-ingest's `UNWRAP_SNS_ENVELOPE`.
    pub fn unwrap_records_in_sns(&mut self) {
        self.envelope = Some(vec![Envelope::Sns, Envelope::Records]);
        self.written.0.options.insert("envelope".to_owned(), vec!["sns,records".to_owned()]);
    }

    /// For a database as the source. Its dead letters are spelled as Debezium's events, so a redrive reads them as
    /// such.
    pub fn take_changes(&mut self) {
        self.cdc = Some(None);
        self.written.0.options.insert("cdc".to_owned(), vec!["debezium".to_owned()]);
    }

    /// What a database as the source has no use for, and would seem to have obeyed.
    pub fn conflict_with_database(&self) -> Option<&'static str> {
        let decodes = self.format.is_some_and(|format| format != Format::Json)
            || self.has_envelopes()
            || self.schema_registry.is_some();
        decodes.then_some("a database gives typed rows; leave out --format, --envelope and --schema-registry")
    }

    fn has_envelopes(&self) -> bool {
        self.envelope.as_ref().is_some_and(|kinds| !kinds.is_empty())
    }

    /// How files and objects are read.
    pub fn reading(&self) -> Reading {
        let texts = self
            .schema
            .iter()
            .flatten()
            .filter(|column| column.kind == Type::String)
            .map(|column| fold_name(&column.name));
        let csv = Hints {
            delimiter: self.delimiter,
            date_order: self.date_order,
            decimal_mark: self.decimal_mark,
            texts: texts.collect(),
        };
        let is_csv = self.delimiter.is_some().then_some(Format::Csv);
        Reading { format: self.format.or(is_csv), encoding: self.encoding.filter(|it| *it != encoding_rs::UTF_8), csv }
    }

    /// These, with what decides the rows taken from a recipe.
    pub fn with_recipe(&self, recipe: &Recipe) -> anyhow::Result<Self> {
        Ok(Self {
            name: self.name.clone(),
            reconfigure: self.reconfigure,
            schema_registry: self.schema_registry.clone(),
            lookup: self.lookup.clone(),
            catalog: self.catalog.clone(),
            on_data_loss: self.on_data_loss,
            on_bad_record: self.on_bad_record,
            dead_letters: self.dead_letters.clone(),
            flush_interval: self.flush_interval,
            flush_size: self.flush_size,
            flush_messages: self.flush_messages,
            memory: self.memory,
            prices: self.prices.clone(),
            ..recipe::parse(recipe)?
        })
    }

    /// What a redrive needs in place of an option that caused this error.
    pub fn cure_for(&self, error: &str) -> &'static str {
        if self.schema_changes == Some(SchemaChanges::Ignore) && error.contains("--schema-changes add") {
            " --schema-changes follow"
        } else if self.has_envelopes() && error.contains("--envelope") {
            " --envelope none"
        } else {
            ""
        }
    }

    /// Options that cannot be used together, if any were.
    pub fn conflict(&self, table: &Address) -> Option<&'static str> {
        let (hashed, rules) =
            (DropList::new(&self.hash), Rules { filter: self.filter.clone(), transforms: self.transform.clone() });
        let is_written = |path: &String| rules.writes(path.split('.').next().unwrap_or_default());
        let derives = |it: &Partition| it.derivation.as_ref().is_some_and(|from| hashed.touches(&from.of[0]));
        let is_keyed = self.cdc.is_some() || !self.key.is_empty() || table.template.is_some();
        let tells_apart = |history: &Address| match (&table.template, &history.template) {
            (Some(tables), Some(histories)) => tables.is_within(histories) && histories.is_within(tables),
            (None, Some(_)) => false,
            (_, None) => true,
        };
        let needs_json = !self.drop.is_empty()
            || !self.hash.is_empty()
            || self.route.is_some()
            || self.has_envelopes()
            || self.cdc.is_some()
            || !self.key.is_empty()
            || !self.transform.is_empty()
            || self.filter.is_some();
        let conflicts = [
            (
                self.format == Some(Format::Raw) && needs_json,
                "--format raw keeps the bytes as they are, so it cannot be used with --drop, --hash, --envelope, --cdc, --key, --transform or --where",
            ),
            (
                self.cdc.is_none() && table.template.as_ref().is_some_and(|template| template.needs_events()),
                "{db}, {schema} and {table} come from change events; pass --cdc debezium, or use {topic}",
            ),
            (
                self.route.is_some() != table.template.as_ref().is_some_and(|template| template.needs_routes())
                    || (self.route.is_some() && self.cdc.is_some()),
                "--route and {route} in the table's path go together, and without --cdc",
            ),
            (
                self.route.iter().any(|route| !route.reads(&hashed.union(&DropList::new(&self.drop))).is_empty()),
                "--route reads a field of --drop or --hash, whose value would be stored in a table's path",
            ),
            (
                self.order_by.is_some() && (self.key.is_empty() || self.cdc.is_some()),
                "--order-by is for --key without --cdc",
            ),
            (!self.hash.is_empty() && HashKey::from_variable().is_none(), NO_HASH_KEY),
            (
                !rules.reads(&hashed).is_empty() || self.hash.iter().any(is_written),
                "--where and --transform can neither read nor set a field of --hash, since a stored row has only its hash",
            ),
            (self.partition_by.iter().flatten().any(derives), "a partition cannot be derived from a field of --hash"),
            (
                !is_keyed && (self.history.is_some() || self.deletes),
                "--history and --deletes are for a keyed table; pass --key or --cdc",
            ),
            (
                !self.history.iter().all(tells_apart),
                "--history takes the placeholders that the table's path has, or none",
            ),
            (self.catalog.is_some() && !table.location.is_s3(), "--catalog is for tables on S3"),
            (
                self.key.iter().any(|key| self.drop.iter().any(|dropped| fold_name(dropped) == fold_name(key))),
                "a column cannot be in both --key and --drop",
            ),
            (
                self.key.iter().map(|key| fold_name(key)).collect::<std::collections::BTreeSet<_>>().len()
                    < self.key.len(),
                "--key names a column twice",
            ),
        ];
        conflicts.into_iter().find_map(|(holds, words)| holds.then_some(words))
    }

    /// `stream` is for a queue or a stream.
    pub fn config(&self, stream: Option<&SourceOptions>) -> Config {
        let mut envelopes = self.envelope.clone().unwrap_or_default();
        // Change events are known with and without their schema.
        envelopes.pop_if(|kind| *kind == Envelope::Connect && self.cdc.is_some());
        let format = self.format.filter(|format| matches!(format, Format::Avro | Format::Raw)).unwrap_or_default();
        let decode = format::Options {
            format,
            envelope: envelopes.pop(),
            outer_envelopes: envelopes,
            encoding: self.reading().encoding.filter(|_| format == Format::Json),
            route: self.route.clone(),
            order_by: self.order_by.as_deref().map(column_name),
            dialect: self.cdc.flatten(),
            renames: self.rename.clone(),
            date_order: self.date_order,
            snapshots: self.snapshots,
            schema: self.schema.clone().unwrap_or_default(),
            time_unit: self.time_unit,
            drop: DropList::new(&self.drop),
            hash: hashing(&self.hash),
            marks_deletes: self.deletes,
            keeps_history: self.history.is_some(),
            table_drops: Vec::new(),
            metadata: self.metadata,
            on_bad_record: self.on_bad_record,
            cdc: if self.cdc.is_some() { Cdc::Debezium } else { Cdc::Off },
            decimals: self.decimals,
            has_own_key: false,
            is_forced: false,
            schemas: Arc::default(),
            rules: Rules { filter: self.filter.clone(), transforms: self.transform.clone() },
            key: self.key.iter().map(|name| column_name(name)).collect(),
        };
        let patterns = |texts: &[String]| texts.iter().map(|text| Pattern::new(text.trim())).collect();
        Config {
            table: TableOptions {
                name: self.name.clone(),
                decode: Arc::new(decode),
                schema_changes: self.schema_changes,
                partition_by: self.partition_by.clone().unwrap_or_default(),
                keys: KeySettings {
                    deletion_vectors: self.deletion_vectors,
                    delete_retention: self.delete_retention,
                    is_visiting: false,
                    on_data_loss: self.on_data_loss,
                },
                change_feed: self.change_feed,
                history: self.history.clone(),
                upkeep: Schedule::OFF,
                max_bad_share: stream.map(|stream| stream.max_bad_share),
                recipe: self.written.0.clone(),
                is_passing: false,
                reconfigures: self.reconfigure,
                rewrites: true,
                on_data_loss: self.on_data_loss,
            },
            selection: Selection {
                include: patterns(&self.include),
                exclude: patterns(&self.exclude),
                options: Vec::new(),
            },
            flush: FlushPolicy {
                interval: self.flush_interval,
                parquet_bytes: self.flush_size,
                messages: self.flush_messages.map(usize::from),
                cadence: Cadence::Continuous,
            },
            memory: self.memory,
        }
    }
}
