//! Finds the table of a message that was not read as an event, from what is legible in it.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::format::change::{ChangeEvent, Route};
use crate::format::pattern::Naming;
use crate::format::{Cdc, Envelope, Options};
use crate::model::{Style, Wrapping};

struct Searches {
    source: Regex,
    name: Regex,
    topic: Regex,
    /// The fields that each event has once.
    part: Regex,
}

/// An event inside a string has backslashes before its quotes.
static SEARCHES: LazyLock<Option<Searches>> = LazyLock::new(|| {
    Some(Searches {
        source: Regex::new(r#""source\\*"\s*:\s*\{[^{}]*"#).ok()?,
        name: Regex::new(r#""(db|schema|table|collection)\\*"\s*:\s*\\*"([^"\\]+)\\*""#).ok()?,
        topic: Regex::new(r#""topic"\s*:\s*"([^"\\]+)""#).ok()?,
        part: Regex::new(r#""(op|before|after|source|topic)\\*"\s*:"#).ok()?,
    })
});

impl ChangeEvent {
    /// Whether its route may not be its table's: it did not parse, or it may be a wrapper around events.
    pub fn is_unidentified(&self) -> bool {
        self.is_bad() || (self.route.table.is_none() && matches!(self.style, Some(Style::Rows | Style::Flattened)))
    }

    /// The table of each event that it seems to hold, or of its topic. It is never empty.
    pub fn namings(&self, options: &Options) -> Vec<Naming> {
        if !self.is_unidentified() {
            return vec![Naming::Full(Route::clone(&self.route))];
        }
        let (text, Some(searches)) = (String::from_utf8_lossy(&self.sent.bytes), &*SEARCHES) else {
            return vec![Naming::Nameless];
        };
        let is_line = options.envelope == Some(Envelope::Keyed) && self.sent.wrapping == Wrapping::AsSent;
        let mut topics: Vec<_> = match Envelope::Keyed.open(&self.sent.bytes) {
            Ok(line) if line.topic.is_some() => line.topic.into_iter().map(String::from).collect(),
            _ if is_line => searches.topic.captures_iter(&text).map(|found| found[1].to_owned()).collect(),
            _ => Vec::new(),
        };
        // The topic of a message that was taken out of its line is certain.
        if topics.is_empty() || (self.route.topic.is_some() && !is_line) {
            topics = self.route.topic.iter().cloned().collect();
        }
        let table = |block: regex_lite::Match| {
            let mut route = Route { topic: topics.first().cloned(), ..Route::default() };
            for found in searches.name.captures_iter(block.as_str()) {
                let name = match &found[1] {
                    "db" => &mut route.db,
                    "schema" => &mut route.schema,
                    _ => &mut route.table,
                };
                name.get_or_insert_with(|| found[2].to_owned());
            }
            (route.db.is_some() && route.table.is_some()).then_some(Naming::Full(route))
        };
        // Without --cdc, a record's table is its topic whatever the record says.
        let reads_events = options.cdc != Cdc::Off || topics.is_empty();
        let tables: Vec<_> = searches.source.find_iter(&text).filter(|_| reads_events).filter_map(table).collect();
        let of_topic = |topic: &String| match Route::of_topic(Some(topic)) {
            // The pipeline has seen where this topic's events go.
            _ if self.route.topic.as_ref() == Some(topic) && self.route.schema.is_some() => {
                Naming::Full(Route::clone(&self.route))
            }
            route if options.cdc == Cdc::Off => Naming::Full(route),
            route => Naming::Topic(route),
        };
        // An event that was cut short may share its line with the next, and have lost its `source`.
        let parts: Vec<_> =
            searches.part.find_iter(&text).filter_map(|part| part.as_str().split(['"', '\\']).nth(1)).collect();
        let count = |name: &str| parts.iter().filter(|part| **part == name).count();
        let events = ["op", "before", "after", "source", "topic"].map(count).into_iter().max().unwrap_or(0);
        let has_all_topics = !topics.is_empty() && (!is_line || topics.len() >= events);
        match (tables.is_empty(), topics.is_empty()) {
            _ if events > tables.len().max(1)
                && reads_events
                && !has_all_topics
                && (is_line || options.cdc != Cdc::Off) =>
            {
                vec![Naming::Nameless]
            }
            (false, _) if events > tables.len() && has_all_topics => {
                tables.into_iter().chain(topics.iter().map(of_topic)).collect()
            }
            (false, _) => tables,
            (_, false) => topics.iter().map(of_topic).collect(),
            // No record of this pipeline has a table's name, so none is left out.
            _ if options.cdc == Cdc::Off && !is_line => vec![Naming::Full(Route::default())],
            _ => vec![Naming::Nameless],
        }
    }
}
