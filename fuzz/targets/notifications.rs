//! Messages that announce objects.

use serde_json::json;

use crate::source::file::Reading;
use crate::source::file::objects::notification::parse;

/// An object's dead letter must name that object again, and its folders must give JSON.
pub fn run(input: &[u8]) {
    for named in parse(input).unwrap_or_default() {
        let again = parse(&named.notification()).unwrap();
        assert_eq!(Vec::from_iter(again.iter().map(|it| it.url())), [named.url()]);
        let folders = Reading::default().folders(&named.key);
        serde_json::from_slice::<serde::de::IgnoredAny>(&[b"{", &folders[..], b"\"\":0}"].concat()).unwrap();
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let object = json!({"key": "day%3D01/a+b%C3%A9.json", "size": 5, "eTag": "\"e\"", "versionId": "null"});
    let detail = json!({"bucket": {"name": "input"}, "object": object});
    let events = [
        json!({"Records": [{"eventName": "ObjectCreated:Put", "s3": detail}, {"eventName": "ObjectRemoved:Delete", "s3": {}}]}),
        json!({"source": "aws.s3", "detail-type": "Object Created", "detail": detail}),
        json!({"Event": "s3:TestEvent"}),
    ];
    let both = |event: serde_json::Value| [json!({"Type": "Notification", "Message": event.to_string()}), event];
    events.into_iter().flat_map(both).map(|event| event.to_string().into_bytes()).collect()
}
