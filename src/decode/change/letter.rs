//! A change as a dead letter.

use super::{Change, mongo};
use crate::decode::Options;
use crate::record::{Letter, Rank, Style};

impl Change {
    pub(super) fn letter(&self, rank: Rank, error: String, options: &Options) -> Letter {
        let (origin, message) = (&self.batch.origin, self.message());
        let bytes = self.without_dropped(options);
        let bytes = origin.types(message).map_or(bytes.clone(), |types| types.wrap(&bytes));
        let is_whole = self.sent.size == self.sent.bytes.len() as u64;
        Letter {
            size: if is_whole { bytes.len() as u64 } else { self.sent.size },
            bytes: if is_whole || !options.scrubs(&self.batch, message) { bytes } else { Vec::new() },
            key: self.sent.key.as_ref().map(|key| key.to_vec()),
            topic: self.route.topic.clone(),
            arrival: Some(rank.arrival),
            wrapping: self.sent.wrapping,
            source: origin.source(message).to_owned(),
            position: origin.place(message, self.sent.lines),
            attributes: origin.attributes(message).map(str::to_owned),
            arrived: origin.arrived(message),
            time_unit: options.time_unit.unwrap_or_else(|| origin.time_unit(message)),
            error,
            rejected: origin.rejected(message),
        }
    }

    /// The bytes less the dropped columns. An event's own fields stay, whatever the columns' names.
    fn without_dropped(&self, options: &Options) -> Vec<u8> {
        let (bytes, drop, mut out) = (&self.sent.bytes, &options.drop, Vec::new());
        match self.style {
            _ if !options.scrubs(&self.batch, self.message()) => bytes.to_vec(),
            Some(Style::Rows) => options.as_letter(bytes, &self.batch, self.message()),
            Some(Style::Documents) => mongo::scrub(bytes, drop),
            Some(Style::Enveloped) => {
                drop.inside(&["before", "after", "payload.before", "payload.after"]).apply(bytes, &mut out).to_vec()
            }
            _ => drop.apply_at_any_depth(bytes, &mut out).to_vec(),
        }
    }
}
