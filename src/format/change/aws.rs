//! The change records of AWS DMS and of DynamoDB, as the events that Debezium would have sent.
//!
//! Neither has a position that holds across shards, so a change is ranked by its time in microseconds.

use bytes::Bytes;
use serde_json::json;

use super::connect::Shape;
use crate::json::{Member, Number, Object, integer, items, member, members, quote, string};
use crate::model::{MAX_DEPTH, TimeUnit};
use crate::schema::time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AwsDialect {
    Dms,
    DynamoDb,
}

pub enum Translated {
    /// With its key, if it has one.
    Event(Bytes, Option<Bytes>),
    /// It is an event already, as a dead letter is.
    AsItIs,
    /// It changes no row.
    Nothing,
}

#[derive(Default)]
struct Event<'a> {
    op: &'a str,
    before: Option<&'a [u8]>,
    after: Option<&'a [u8]>,
    db: Option<String>,
    table: Option<String>,
    micros: Option<i64>,
}

impl Event<'_> {
    fn spell(&self) -> Bytes {
        let millis = self.micros.filter(|micros| *micros >= 1000).map(|micros| micros / 1000);
        let source =
            json!({"connector": "aws", "db": self.db, "table": self.table, "lsn": self.micros, "ts_ms": millis});
        let mut event = Object::default();
        event.push(b"\"before\"", self.before.unwrap_or(b"null"));
        event.push(b"\"after\"", self.after.unwrap_or(b"null"));
        event.push(b"\"source\"", source.to_string().as_bytes());
        event.push(b"\"op\"", &quote(self.op));
        event.finish()
    }
}

fn text(fields: &[Member], name: &str) -> Option<String> {
    Some(string(member(fields, name)?)?.into_owned()).filter(|text| !text.is_empty())
}

fn inside<'a>(fields: &[Member<'a>], name: &str) -> Option<Vec<Member<'a>>> {
    members(member(fields, name)?).ok()
}

impl AwsDialect {
    /// `source` names the record's file or stream. Fails with the words for a dead letter.
    pub fn translate(self, record: &[u8], source: &str) -> Result<Translated, String> {
        let fields = members(record)?;
        let is_event = member(&fields, "op").is_some()
            && inside(&fields, "source").is_some_and(|it| member(&it, "connector").is_some());
        match self {
            _ if is_event => Ok(Translated::AsItIs),
            Self::Dms => dms(&fields, source),
            Self::DynamoDb => dynamodb(&fields),
        }
    }
}

fn dms(fields: &[Member], source: &str) -> Result<Translated, String> {
    let Some(metadata) = inside(fields, "metadata").filter(|it| member(it, "record-type").is_some()) else {
        return dms_row(fields, source.rsplit('/').next().unwrap_or_default());
    };
    let (operation, table) = (text(&metadata, "operation").unwrap_or_default(), text(&metadata, "table-name"));
    let data = member(fields, "data").filter(|data| data.starts_with(b"{"));
    let (op, before, after) =
        match (&*operation, data) {
            _ if table.as_ref().is_some_and(|table| table.starts_with("awsdms_")) => return Ok(Translated::Nothing),
            // A table that is loaded again is dropped or truncated first.
            ("drop-table" | "truncate-table", _) => ("t", None, None),
            _ if text(&metadata, "record-type").as_deref() == Some("control") => return Ok(Translated::Nothing),
            ("load", Some(_)) => ("r", None, data),
            ("insert", Some(_)) => ("c", None, data),
            ("update", Some(_)) => (
                "u",
                fields
                    .iter()
                    .find(|it| it.name != "data" && it.name != "metadata" && it.value.starts_with(b"{"))
                    .map(|it| it.value),
                data,
            ),
            ("delete", Some(_)) => ("d", data, None),
            _ => return Err(
                "it is a DMS record with no \"data\", or with an unknown operation; check the task's endpoint settings"
                    .to_owned(),
            ),
        };
    let micros = text(&metadata, "timestamp").and_then(|time| time::timestamp(time.as_bytes(), None));
    Ok(Translated::Event(Event { op, before, after, db: text(&metadata, "schema-name"), table, micros }.spell(), None))
}

/// What DMS writes to S3: the row itself, with `Op` if it is a change, and perhaps in the full load too.
fn dms_row(fields: &[Member], file: &str) -> Result<Translated, String> {
    let mut row = Object::default();
    fields.iter().filter(|field| field.name != "Op").for_each(|field| row.push(field.quoted, field.value));
    let row = row.finish();
    let (op, before, after) = match text(fields, "Op").as_deref() {
        None => ("r", None, Some(&row[..])),
        Some("I") if file.starts_with("LOAD") => ("r", None, Some(&row[..])),
        Some("I") => ("c", None, Some(&row[..])),
        Some("U") => ("u", None, Some(&row[..])),
        Some("D") => ("d", Some(&row[..]), None),
        Some(_) => return Err("its \"Op\" is none of DMS's I, U and D; check --cdc".to_owned()),
    };
    // The files of the full load sort after those of the changes, and must lose to them all the same.
    let micros = Some(if op == "r" { 0 } else { time_in_name(file).unwrap_or(1) });
    Ok(Translated::Event(Event { op, before, after, micros, ..Event::default() }.spell(), None))
}

/// That of the rows in a file of DMS's.
pub fn without_op(shape: &Shape) -> Shape {
    Shape::of_columns(shape.columns.iter().filter(|column| column.field() != "Op").cloned().collect())
}

/// A file of changes is named as `20250301-080000123.csv` is, and may be announced after a later one.
fn time_in_name(file: &str) -> Option<i64> {
    let time = chrono::NaiveDateTime::parse_from_str(file.get(..18)?, "%Y%m%d-%H%M%S%3f").ok()?;
    Some(time.and_utc().timestamp_micros())
}

fn dynamodb(fields: &[Member]) -> Result<Translated, String> {
    let image = |holder: &[Member], name| member(holder, name).map(|item| untyped_item(item, 0)).transpose();
    if let Some(item) = image(fields, "Item")? {
        // An export has no times, and loses to every change.
        return Ok(Translated::Event(
            Event { op: "r", after: Some(&item), micros: Some(0), ..Event::default() }.spell(),
            None,
        ));
    }
    let streamed = inside(fields, "dynamodb");
    let change = streamed.as_deref().unwrap_or(fields);
    let key =
        image(change, "Keys")?.ok_or("it is neither DynamoDB's change record nor a line of its export; check --cdc")?;
    let (after, name) = (image(change, "NewImage")?, text(fields, "eventName"));
    let op = match (name.as_deref(), &after) {
        (Some("REMOVE"), _) | (None, None) => "d",
        (Some("INSERT"), Some(_)) => "c",
        (_, Some(_)) => "u",
        (_, None) => return Err("it has no \"NewImage\"; have the stream send new images".to_owned()),
    };
    let exported =
        inside(fields, "Metadata").and_then(|it| integer(member(&inside(&it, "WriteTimestampMicros")?, "N")?));
    let streamed = member(change, "ApproximateCreationDateTime").and_then(Number::scan).and_then(|time| {
        // Seconds, milliseconds or microseconds, by the kind of stream.
        let whole = time.to_double()? as i64;
        [TimeUnit::Seconds, TimeUnit::Millis, TimeUnit::Micros]
            .into_iter()
            .filter_map(|unit| unit.micros(whole))
            .find(|it| (10i64.pow(15)..10i64.pow(16)).contains(it))
    });
    let table =
        text(fields, "tableName").or_else(|| Some(text(fields, "eventSourceARN")?.split('/').nth(1)?.to_owned()));
    let (before, after) = if op == "d" { (Some(&key[..]), None) } else { (None, after.as_deref()) };
    Ok(Translated::Event(
        Event { op, before, after, db: None, table, micros: exported.or(streamed) }.spell(),
        Some(key),
    ))
}

type Convert<'a> = dyn Fn(&[u8]) -> Result<Vec<u8>, String> + 'a;

const UNTYPED: &str = "one of its values has no DynamoDB type; check --cdc";

fn untyped_item(item: &[u8], depth: usize) -> Result<Bytes, String> {
    let mut plain = Object::default();
    for field in members(item)? {
        plain.push(field.quoted, &untyped(field.value, depth + 1)?);
    }
    Ok(plain.finish())
}

fn untyped(value: &[u8], depth: usize) -> Result<Vec<u8>, String> {
    let fields = members(value).ok().filter(|_| depth <= MAX_DEPTH).ok_or(UNTYPED)?;
    let [Member { name, value, .. }] = &fields[..] else { return Err(UNTYPED.to_owned()) };
    let number = |json: &[u8]| {
        let text = string(json).ok_or(UNTYPED)?;
        let text =
            if text.trim_start_matches('-').starts_with('.') { text.replacen('.', "0.", 1).into() } else { text };
        Ok(Number::in_string(text.as_bytes()).ok_or(UNTYPED)?.text.to_vec())
    };
    let each = |convert: &Convert| {
        let items = items(value).ok_or(UNTYPED)?.into_iter().map(convert).collect::<Result<Vec<_>, _>>()?;
        Ok([b"[", &items.join(&b',')[..], b"]"].concat())
    };
    match &**name {
        "S" | "B" | "BOOL" | "SS" | "BS" => Ok(value.to_vec()),
        "NULL" => Ok(b"null".to_vec()),
        "N" => number(value),
        "NS" => each(&number),
        "L" => each(&|item| untyped(item, depth + 1)),
        "M" => untyped_item(value, depth).map(Vec::from),
        _ => Err(UNTYPED.to_owned()),
    }
}
