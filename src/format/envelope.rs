//! The wrappers that services and tools put around a producer's records.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::json::{Member, Object, integer, items, member, members, quote, string, unquoted};
use crate::model::{MAX_DECODED_BYTES, RECORD_OVERHEAD, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Envelope {
    Sns,
    Records,
    EventBridge,
    CloudWatchLogs,
    /// A message with its topic and key.
    Keyed,
    /// Kafka Connect's `schema` and `payload`. It is opened with its block, which gives the types.
    Connect,
}

#[derive(Default)]
pub struct Contents<'a> {
    pub texts: Vec<Cow<'a, str>>,
    pub key: Option<Cow<'a, str>>,
    pub topic: Option<Cow<'a, str>>,
    pub hides_key: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Logs<'a> {
    message_type: String,
    owner: Option<String>,
    log_group: Option<String>,
    log_stream: Option<String>,
    #[serde(borrow)]
    log_events: Vec<&'a RawValue>,
}

impl Envelope {
    pub fn open(self, text: &[u8]) -> Result<Contents<'_>, String> {
        let texts = match self {
            Self::Keyed => return keyed(text),
            Self::CloudWatchLogs => logs(text)?,
            Self::Connect => Vec::new(),
            Self::Sns => vec![notified(text).unwrap_or_else(|| String::from_utf8_lossy(text))],
            Self::EventBridge => {
                let fields = members(text)?;
                let detail = member(&fields, "detail").filter(|_| member(&fields, "detail-type").is_some());
                vec![String::from_utf8_lossy(
                    detail.ok_or("it is not an EventBridge event; redrive it with --envelope none")?,
                )]
            }
            Self::Records => {
                let records = member(&members(text)?, "Records").and_then(items);
                let records = records.ok_or("it has no \"Records\" array; redrive it with --envelope none")?;
                check_count(records.len(), 0)?;
                records.into_iter().map(String::from_utf8_lossy).collect()
            }
        };
        Ok(Contents { texts, ..Contents::default() })
    }
}

/// The message inside an SNS notification. `None` for anything else, such as one that was delivered raw.
pub fn notified(text: &[u8]) -> Option<Cow<'_, str>> {
    let fields = members(text).ok()?;
    let kind = member(&fields, "Type").and_then(string);
    let is_sns = fields.len() == 1 || kind.as_deref() == Some("Notification") || member(&fields, "TopicArn").is_some();
    string(member(&fields, "Message").filter(|_| is_sns)?)
}

/// The key and the value are each a message's text, or JSON in its place.
fn keyed(text: &[u8]) -> Result<Contents<'_>, String> {
    let fields = members(text)?;
    let value = ["value", "payload"].into_iter().find(|name| fields.iter().any(|field| field.name == *name));
    let value =
        value.ok_or("it has no \"value\", as a line of {\"topic\",\"key\",\"value\"} must; check --envelope")?;
    let text = |name| member(&fields, name).map(|json| string(json).unwrap_or_else(|| String::from_utf8_lossy(json)));
    let hides_key = fields.iter().all(|field| field.name != "key");
    Ok(Contents { texts: vec![text(value).unwrap_or_default()], key: text("key"), topic: text("topic"), hides_key })
}

fn logs(text: &[u8]) -> Result<Vec<Cow<'static, str>>, String> {
    let logs: Logs = serde_json::from_slice(text).map_err(|error| {
        format!("it is not from a CloudWatch Logs subscription ({}); check --envelope", unquoted(&error))
    })?;
    let origin = [("owner", &logs.owner), ("logGroup", &logs.log_group), ("logStream", &logs.log_stream)];
    let origin = origin.map(|(name, value)| (quote(name), json!(value).to_string()));
    let repeated: usize = origin.iter().map(|(_, value)| value.len()).sum();
    check_count(logs.log_events.len(), repeated)?;
    let row = |event: &RawValue| {
        let mut row = Object::default();
        for Member { name, quoted, value } in members(event.get().as_bytes())? {
            let micros = integer(value).filter(|_| name == "timestamp").and_then(|millis| millis.checked_mul(1000));
            row.push(quoted, micros.map(|micros| quote(&Timestamp(micros).to_string())).as_deref().unwrap_or(value));
        }
        origin.iter().for_each(|(name, value)| row.push(name, value.as_bytes()));
        Ok(String::from_utf8_lossy(&row.finish()).into_owned().into())
    };
    logs.log_events.into_iter().filter(|_| logs.message_type != "CONTROL_MESSAGE").map(row).collect()
}

/// Fails if one message may not hold this many records, each of which repeats some of its bytes.
pub fn check_count(records: usize, repeated: usize) -> Result<(), String> {
    match records.saturating_mul(RECORD_OVERHEAD + repeated) <= MAX_DECODED_BYTES {
        true => Ok(()),
        false => Err("it holds so many records that they would take over 64 MiB; split it at its producer".to_owned()),
    }
}
