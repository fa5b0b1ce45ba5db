//! Makes a dead letter of a record that could not land. Every letter is made here.

use super::rules::Subject;
use super::scrub::{Layout, WITHHELD, prune_schema, scrub_letter};
use super::unpack::{Addressed, Rejected};
use super::{DropList, Options};
use crate::record::{Batch, Letter, Message, Types};

impl Options {
    /// `drop` has the fields that the record's table must not store.
    pub(super) fn letter(
        &self,
        (batch, message): (&Batch, &Message),
        addressed: Addressed,
        rejected: Rejected,
        drop: &DropList,
    ) -> Letter {
        let origin = &batch.origin;
        let mut letter = Letter {
            bytes: rejected.bytes.to_vec(),
            size: rejected.size,
            key: addressed.key.map(<[u8]>::to_vec),
            topic: addressed.topic.map(str::to_owned),
            arrival: None,
            wrapping: addressed.wrapping,
            source: origin.source(message).to_owned(),
            position: origin.place(message, addressed.lines),
            attributes: origin.attributes(message).map(str::to_owned),
            arrived: origin.arrived(message),
            time_unit: self.time_unit.unwrap_or_else(|| origin.time_unit(message)),
            error: rejected.why,
            rejected: origin.rejected(message),
        };
        // A letter that fails again stays whole, since the redrive's options may be the mistake.
        let is_new = !batch.is_redriven(message);
        let scrubs = is_new && !drop.is_empty();
        if is_new && letter.is_withheld() {
            (letter.key, letter.attributes) = (None, None);
        } else if scrubs && rejected.layout == Layout::Record && !self.rules.is_empty() {
            self.scrub_after_rules(&mut letter, &Subject::new(rejected.bytes, batch, message), drop);
        } else if scrubs {
            scrub_letter(&mut letter, drop, rejected.layout);
        }
        if letter.is_withheld() {
            letter.error += &if is_new { format!("; {WITHHELD}") } else { String::new() };
        } else if let Some(types) = origin.types(message) {
            let pruned = scrubs.then(|| prune_schema(types.block.as_bytes(), drop)).flatten();
            let pruned =
                pruned.map(|block| Types { columns: Vec::new(), block: String::from_utf8_lossy(&block).into() });
            letter.bytes = pruned.as_ref().unwrap_or(types).wrap(&letter.bytes);
        }
        letter
    }

    /// What the rules take from dropped fields goes with the letter, since no redrive can work it out.
    fn scrub_after_rules(&self, letter: &mut Letter, subject: &Subject, drop: &DropList) {
        let Some((record, lost)) = self.rules.carry(subject, drop) else {
            return scrub_letter(letter, drop, Layout::Record);
        };
        letter.bytes = record.to_vec();
        scrub_letter(letter, drop, Layout::Record);
        if !lost.is_empty() && !letter.is_withheld() {
            letter.bytes = lost.note_in(&letter.bytes);
            (letter.size, letter.error) = (letter.bytes.len() as u64, format!("{}; {lost}", letter.error));
        }
    }
}
