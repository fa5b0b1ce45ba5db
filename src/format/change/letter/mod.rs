//! A change as a dead letter, and the changes that `--drop` makes into one.

mod naming;

use anyhow::{Result, ensure};
use bytes::Bytes;

use super::{Body, ChangeEvent, mongo};
use crate::format::rules::Lost;
use crate::format::scrub::Layout;
use crate::format::unpack::Rejected;
use crate::format::{Cdc, DropList, Options};
use crate::model::{DeadLetter, Rank, Style};

impl ChangeEvent {
    pub(super) fn letter(&self, rank: Rank, error: String, options: &Options) -> DeadLetter {
        if let spelled @ Self { body: Body::Row(..) | Body::Delete(_) | Body::Replace(..) | Body::Document(_), .. } =
            &self.spelled(true)
            && matches!(self.body, Body::Direct(_))
        {
            return spelled.letter(rank, error, options);
        }
        let sent = &self.sent;
        let layout = if self.style == Some(Style::Rows) { Layout::Record } else { Layout::Unknown };
        let (readied, key) = self.readied(options).unzip();
        let rejected =
            Rejected { bytes: readied.as_deref().unwrap_or(&sent.bytes), size: sent.size, why: error, layout };
        let place = self.place();
        let mut letter =
            options.letter(&place.with_address(key.flatten().as_deref(), None), rejected, &self.dropped(options));
        // A document's key is its `_id`, which is never dropped. It is called `id` there, as a dropped field may be.
        let has_id = self.style == Some(Style::Documents) && !sent.bytes.is_empty() && !options.drop.touches(mongo::ID);
        if let Some((fields, _)) = self.key_fields.as_ref().filter(|_| has_id) {
            letter.key = match options.hash.touches(mongo::ID) {
                true => mongo::tagged_key(fields, &options.hash),
                false => sent.key.as_deref().map(<[u8]>::to_vec),
            };
        }
        DeadLetter { arrival: Some(rank.arrival), ..letter }
    }

    /// Its bytes and its key, with the fields to be hashed as their columns would have held them.
    fn readied(&self, options: &Options) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
        let shape = &**self.shape.as_ref().filter(|_| !options.hash.is_empty() && self.style != Some(Style::Rows))?;
        let mut rows = match &self.body {
            Body::Row(row, _) | Body::Delete(Some(row)) => vec![(&row[..], shape)],
            Body::Replace(after, before) => vec![(&before[..], shape), (&after[..], shape)],
            _ => Vec::new(),
        };
        rows.sort_by_key(|(row, _)| row.as_ptr());
        let key = self.sent.key.as_ref().zip(self.key_fields.as_ref());
        let key =
            key.map(|(key, (fields, own))| options.hash.readied(key, &[(fields, own.as_deref().unwrap_or(shape))]));
        Some((options.hash.readied(&self.sent.bytes, &rows), key))
    }

    /// The fields that are dropped from any table that it may be of.
    fn dropped(&self, options: &Options) -> DropList {
        let mut drop = options.drop.clone();
        for naming in if options.table_drops.is_empty() { Vec::new() } else { self.namings(options) } {
            for (pattern, fields) in &options.table_drops {
                match pattern.judge(&naming) {
                    Some(false) => {}
                    None => drop = drop.union(fields),
                    Some(true) => {
                        drop = drop.union(fields);
                        break;
                    }
                }
            }
        }
        drop
    }

    /// Should it become a dead letter, that will have no bytes.
    pub fn withhold(&mut self) {
        self.sent.bytes = Bytes::new();
    }

    /// Refuses a change whose row would hold a dropped field, or lack what was to be computed from one.
    pub fn screen(&mut self, options: &Options) -> Result<()> {
        let row = match &self.body {
            Body::Row(row, _) | Body::Replace(row, _) | Body::Delete(Some(row)) => row.clone(),
            Body::Document(event) => {
                ensure!(
                    !options.drop.touches(mongo::ID),
                    "--drop names _id, which is the key of {}, and no change could find its row without that; \
                     leave it out of --drop, or leave the collection out with --exclude",
                    self.route.full_name().unwrap_or_else(|| "MongoDB's documents".to_owned())
                );
                event.clone()
            }
            _ => return Ok(()),
        };
        // Rules look for the note themselves.
        let lost = Lost::split(&row).filter(|_| options.rules.is_empty() || options.cdc != Cdc::Off);
        if let Some(why) = options.drop.try_apply(&row).err().or(lost.map(|(lost, _)| lost.to_string())) {
            self.refuse(why);
        }
        Ok(())
    }
}
