//! `--from`: where a stream is read from when the table holds no position.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use crate::model::Timestamp;

#[derive(Clone, Debug, Default)]
pub enum Beginning {
    #[default]
    Earliest,
    Latest,
    Time(Timestamp),
    Landed(Arc<Landed>),
}

/// The last position that another reader has landed, for each shard or partition. Each comes with
/// its stream's or topic's name, unless the file gives none.
#[derive(Debug)]
pub struct Landed(Vec<(Option<String>, String, String)>);

impl Landed {
    pub fn parse(text: &str) -> Result<Self, String> {
        // A sequence number is too long for any type of number.
        fn object(text: &str) -> Result<BTreeMap<String, &RawValue>, String> {
            let cure = r#"write {"SHARD": "POSITION"}, or {"STREAM": {"SHARD": "POSITION"}}"#;
            serde_json::from_str(text)
                .map_err(|error| format!("it is not a JSON object of positions ({error}); {cure}"))
        }
        let plain = |value: &RawValue| value.get().trim_matches('"').trim().to_owned();
        let mut landed = Vec::new();
        for (name, value) in object(text)? {
            match value.get().starts_with('{') {
                true => landed.extend(
                    object(value.get())?.into_iter().map(|(shard, value)| (Some(name.clone()), shard, plain(value))),
                ),
                false => landed.push((None, name, plain(value))),
            }
        }
        Ok(Self(landed))
    }

    pub fn names_its_streams(&self) -> bool {
        self.0.iter().all(|(stream, ..)| stream.is_some())
    }

    /// A stream that it names and that is none of these.
    #[cfg(feature = "kafka")]
    pub fn stranger(&self, streams: &[&str]) -> Option<&str> {
        self.0.iter().filter_map(|(stream, ..)| stream.as_deref()).find(|stream| !streams.contains(stream))
    }

    pub fn of(&self, stream: &str) -> Vec<(&str, &str)> {
        let own = self.0.iter().filter(|(name, ..)| name.as_ref().is_none_or(|name| name == stream));
        own.map(|(_, shard, position)| (shard.as_str(), position.as_str())).collect()
    }
}
