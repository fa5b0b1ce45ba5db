//! The objects that a message names: S3's own notification, or EventBridge's, and either inside SNS's.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use crate::format::notified;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Named {
    pub bucket: String,
    pub key: String,
    /// What its key may be instead. EventBridge's is tried as it is, and then as one that is encoded like S3's own.
    pub other_key: Option<String>,
    /// Without its quotes.
    pub tag: Option<String>,
    pub version: Option<String>,
    pub size: Option<u64>,
    /// Tells this listing or announcement from one of a later object with the same bytes.
    pub sighting: u128,
}

impl Named {
    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.key)
    }

    /// For a dead letter, so that a redrive takes whatever has its name by then.
    pub fn notification(&self) -> Vec<u8> {
        let object = json!({"key": utf8_percent_encode(&self.key, NON_ALPHANUMERIC).to_string()});
        json!({"Records": [{"eventName": "ObjectCreated:Put", "s3": {"bucket": {"name": self.bucket}, "object": object}}]}).to_string().into()
    }
}

fn named(detail: &Value, is_encoded: bool) -> Option<Named> {
    let (object, bucket) = (&detail["object"], detail["bucket"]["name"].as_str()?.to_owned());
    let text = |names: [&str; 2]| {
        names.into_iter().find_map(|name| object[name].as_str()).filter(|it| !["", "null"].contains(it))
    };
    let key = object["key"].as_str()?;
    let decoded = percent_decode_str(&key.replace('+', " ")).decode_utf8().ok().map(String::from);
    let (key, other_key) = if is_encoded { (decoded?, None) } else { (key.to_owned(), decoded.filter(|it| it != key)) };
    Some(Named {
        bucket,
        key,
        other_key,
        tag: text(["eTag", "etag"]).map(|tag| tag.trim_matches('"').to_owned()),
        version: text(["versionId", "version-id"]).map(str::to_owned),
        size: object["size"].as_u64(),
        sighting: 0,
    })
}

/// Those that were created. `None` if it is no notification.
pub fn parse(message: &[u8]) -> Option<Vec<Named>> {
    let inner = notified(message);
    let event: Value = serde_json::from_slice(inner.as_deref().map_or(message, str::as_bytes)).ok()?;
    match (event["Records"].as_array(), event["detail-type"].as_str()) {
        _ if event["Event"] == "s3:TestEvent" => Some(Vec::new()),
        (Some(records), _) if records.iter().all(|record| record["s3"].is_object()) => {
            let is_created =
                |record: &&Value| record["eventName"].as_str().is_some_and(|name| name.contains("ObjectCreated"));
            records.iter().filter(is_created).map(|record| named(&record["s3"], true)).collect()
        }
        (_, Some("Object Created")) => Some(vec![named(&event["detail"], false)?]),
        (_, Some(_)) if event["source"] == "aws.s3" => Some(Vec::new()),
        _ => None,
    }
}
