//! Options' values: durations, sizes, times, shares and choices.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::meter::Prices;
use crate::model::Timestamp;
use crate::pipeline::Memory;

/// One of a few words. The stages' own types stay free of clap this way.
pub fn choice<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let value = move |word: String| {
        choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value).ok_or("it is not a choice")
    };
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).try_map(value)
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "write a number with its unit, such as 500ms, 30s, 5m, 1h or 7d".to_owned())
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text
        .parse::<bytesize::ByteSize>()
        .ok()
        .and_then(|size| usize::try_from(size.0).ok())
        .filter(|bytes| *bytes > 0);
    bytes.ok_or_else(|| "write a size such as 512KiB, 128MiB or 2GiB".to_owned())
}

pub fn flush_size(text: &str) -> Result<usize, String> {
    Some(size(text)?)
        .filter(|bytes| *bytes as u64 <= 4 << 30)
        .ok_or_else(|| "a file is written in one PUT, so the most is 4GiB".to_owned())
}

pub fn memory(text: &str) -> Result<Memory, String> {
    Some(Memory(size(text)?))
        .filter(|memory| memory.0 >= Memory::LEAST)
        .ok_or_else(|| format!("the least is {}MiB", Memory::LEAST >> 20))
}

pub fn time(text: &str) -> Result<Timestamp, String> {
    let ago = || {
        let micros = i64::try_from(duration(text).ok()?.as_micros()).ok()?;
        Some(Timestamp(chrono::Utc::now().timestamp_micros().checked_sub(micros)?))
    };
    crate::schema::time::timestamp(text.as_bytes(), None)
        .map(Timestamp)
        .or_else(ago)
        .ok_or_else(|| "write a time such as 2026-01-31T08:00:00Z, or how long ago, such as 2h".to_owned())
}

pub fn share(text: &str) -> Result<f64, String> {
    let share = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().map(|percent| percent / 100.0),
        None => text.trim().parse(),
    };
    share.ok().filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| "write a share from 0% to 100%".to_owned())
}

/// A settings file's text, in UTF-8 or in UTF-16 with a byte order mark.
pub fn text_file(path: impl AsRef<std::path::Path>) -> Result<String, String> {
    let path = path.as_ref();
    let bytes =
        std::fs::read(path).map_err(|error| format!("cannot read {}: {error}; check the path", path.display()))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(format!("{} is not text; save it as UTF-8", path.display())),
    }
}

pub fn prices(path: &str) -> Result<Prices, String> {
    let text = text_file(path)?;
    let prices: Prices = match text.trim_start().starts_with('{') {
        true => serde_json::from_str(&text).map_err(|error| error.to_string())?,
        false => toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            format!("line {line}: {}", error.message())
        })?,
    };
    let all = serde_json::to_value(&prices).unwrap_or_default();
    let is_wrong = |(name, price): &(&String, &serde_json::Value)| {
        *name != "list" && !price.as_f64().is_some_and(|price| (0.0..1e9).contains(&price))
    };
    match all.as_object().into_iter().flatten().find(is_wrong) {
        Some((name, _)) => Err(format!("{name} is not a price; write dollars, such as 0.4")),
        None if prices.list == Prices::default().list => {
            Ok(Prices { list: format!("{}, and {path}", prices.list), ..prices })
        }
        None => Ok(prices),
    }
}

pub fn socket(text: &str) -> Result<String, String> {
    let is_socket = text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_socket.then(|| text.to_owned()).ok_or_else(|| "write HOST:PORT, such as 127.0.0.1:9464".to_owned())
}
