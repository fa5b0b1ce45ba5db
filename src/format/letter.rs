//! Makes a dead letter of a record that could not land. Every letter is made here.

use super::avro::with_block;
use super::rules::Subject;
use super::scrub::{Layout, WITHHELD, hash_letter, prune_schema, scrub_letter};
use super::unpack::{Place, Rejected};
use super::{DropList, Options};
use crate::model::DeadLetter;

impl Options {
    /// `drop` has the fields that the record's table must not store.
    pub(super) fn letter(&self, place: &Place, rejected: Rejected, drop: &DropList) -> DeadLetter {
        let provenance = &place.provenance;
        let mut letter = DeadLetter {
            bytes: rejected.bytes.to_vec(),
            size: rejected.size,
            key: provenance.key.map(<[u8]>::to_vec),
            topic: provenance.topic.map(str::to_owned),
            arrival: None,
            wrapping: place.wrapping,
            source: provenance.source.to_owned(),
            position: place.position(place.lines),
            attributes: provenance.attributes().map(String::from),
            arrived: provenance.arrived,
            time_unit: self.time_unit_of(place),
            error: rejected.why,
            rejected: provenance.letter.and_then(|letter| letter.rejected),
        };
        // A letter that fails again stays whole, since the redrive's options may be the mistake.
        let is_new = provenance.letter.is_none();
        // A table's own hashed fields are among those that are dropped for a record of an unknown table.
        let drop = &drop.without(&self.hash.fields.without(&self.drop));
        let scrubs = is_new && !drop.is_empty();
        if is_new && letter.is_withheld() {
            (letter.key, letter.attributes) = (None, None);
        } else if scrubs && rejected.layout == Layout::Record && !self.rules.is_empty() {
            self.scrub_after_rules(&mut letter, &Subject::new(rejected.bytes, place), drop);
        } else if scrubs {
            scrub_letter(&mut letter, drop, rejected.layout);
        }
        if !self.hash.is_empty() && !letter.is_withheld() {
            if let Some(shape) = place.shape.filter(|_| rejected.layout == Layout::Record) {
                letter.bytes = self.hash.readied(&letter.bytes, &[(&letter.bytes, shape)]);
            }
            hash_letter(&mut letter, &self.hash, rejected.layout);
        }
        if letter.is_withheld() {
            letter.error += &if is_new { format!("; {WITHHELD}") } else { String::new() };
        } else if let Some(block) = place.shape.and_then(|shape| shape.block.as_ref()) {
            let gone = if scrubs { drop.union(&self.hash.fields) } else { self.hash.fields.clone() };
            let pruned = (!gone.is_empty()).then(|| prune_schema(block.as_bytes(), &gone)).flatten();
            letter.bytes = with_block(pruned.as_deref().unwrap_or(block.as_bytes()), &letter.bytes);
        }
        letter
    }

    /// What the rules take from dropped fields goes with the letter, since no redrive can work it out.
    fn scrub_after_rules(&self, letter: &mut DeadLetter, subject: &Subject, drop: &DropList) {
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
