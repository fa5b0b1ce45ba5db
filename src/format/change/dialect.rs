//! What the fold asks of Debezium's events.
//!
//! A row is spelled as JSON again only where that is what is worked on: for the rules, for rescued values, and
//! for MongoDB's documents.

use std::borrow::Cow;

use bytes::Bytes;
use foldhash::HashSet;
use serde_json::Value;

use super::decoder::ReadEvents;
use super::keys::{has_only_key, lost_key};
use super::rescued::restored;
use super::rows::Decoding;
use super::{Action, Body, mongo, toast};
use crate::format::{Certainty, Hashing};
use crate::json::{self, members};
use crate::merge::{Dialect, Lookup, Made, Row, TypedRow};
use crate::model::{Column, fold_name};
use crate::schema::{RESCUED, SOURCE};

impl ReadEvents {
    /// The row as it was sent, or only these of its columns.
    pub fn text(&self, row: &Row, columns: Option<&[String]>) -> Bytes {
        let spell = |row: &TypedRow| {
            let is_wanted = |name: &str| match columns {
                Some(columns) => name == RESCUED || columns.iter().any(|column| fold_name(column) == fold_name(name)),
                None => name != SOURCE || !self.table.options.metadata,
            };
            json::lines(&row.to_batch(is_wanted)?)
        };
        match row {
            Row::Typed(row) => restored(&spell(row).unwrap_or_default().into()),
            Row::Encoded(text) => restored(text),
        }
    }

    /// The `stored` columns came from the table, and so have been transformed already.
    fn made(&self, index: usize, text: Bytes, stored: &[String]) -> Made {
        let event = &self.events[index];
        let Some(text) = event.shaped(text, stored, &self.table.options)? else { return Ok(None) };
        if self.is_strict
            && let Ok(Ok((rows, _))) =
                (Decoding { nulls: None, ..self.decoding(Certainty::Tentative) }).rows(&[(event, Some(&text))])
        {
            rows.into_iter().try_for_each(|row| row.map(drop))?;
        }
        Ok(Some(Row::Encoded(text)))
    }

    fn missing(&self, index: usize) -> &[String] {
        if let Action::Complete(_, missing) | Action::Direct(missing) = &self.actions[index] { missing } else { &[] }
    }

    fn sent(&self, index: usize) -> Bytes {
        match &self.actions[index] {
            action if let Some(row) = self.events[index].spelled_whole(action) => row,
            Action::Direct(_) => self.events[index].spelled_row(),
            action => action.row().cloned().unwrap_or_default(),
        }
    }

    /// `None` if the row has none, as one that another engine wrote does not.
    fn document<'r>(&self, row: &'r Row) -> Option<Cow<'r, str>> {
        match row {
            Row::Typed(row) => row.text(mongo::DOCUMENT).map(Cow::Borrowed),
            Row::Encoded(text) => mongo::document_in(text),
        }
    }

    fn document_event(&self, index: usize) -> Result<mongo::Event, String> {
        let event = &self.events[index];
        let payload = if let Body::Document(payload) = &event.body { &payload[..] } else { &[] };
        mongo::read(payload, event.key_fields.as_ref().map(|(fields, _)| &fields[..]))
    }
}

impl Dialect for ReadEvents {
    fn sent_columns(&self, index: usize) -> Vec<String> {
        members(&self.sent(index)).unwrap_or_default().into_iter().map(|member| member.name.into_owned()).collect()
    }

    fn null_arrays(&self, index: usize) -> Vec<String> {
        let arrays = &self.arrays;
        let text = (!arrays.is_empty() && self.events[index].may_omit_arrays()).then(|| self.sent(index));
        let row = text.as_ref().map(|text| members(text).ok());
        let nulls = row.into_iter().flatten().flatten().filter(|member| member.value == b"null");
        nulls.filter_map(|member| Some(arrays[Column::find(arrays, &member.name)?].name.clone())).collect()
    }

    fn nulled_array(&self, index: usize, earlier: &Row) -> Option<String> {
        let arrays = self.null_arrays(index);
        if matches!(earlier, Row::Typed(row) if !row.has_value(RESCUED) && !arrays.iter().any(|name| row.has_value(name)))
        {
            return None;
        }
        toast::nulled_array(&self.sent(index), &self.text(earlier, Some(&arrays)))
    }

    fn has_only_key(&self, index: usize) -> bool {
        matches!(&self.events[index].body, Body::Delete(Some(before)) if has_only_key(before, &self.table.keying.key))
    }

    /// Both are compared as the table's columns would hold them.
    fn was_before(&self, index: usize, row: &Row) -> bool {
        let compare = || {
            let event = &self.events[index];
            let (Body::Delete(Some(before)) | Body::Replace(_, before)) = &event.body else { return None };
            let values = self.table.converters().read(before, [event.shape.as_ref(), None], false).ok()?;
            let sent: HashSet<_> = values.members.iter().map(|member| fold_name(&member.name())).collect();
            let is_sent = |name: &str| sent.contains(&fold_name(name)) && self.table.options.keeps_as_sent(name);
            let texts = [values.rewritten().unwrap_or_else(|| before.clone()), self.text(row, None)];
            let mut target = self.target.clone();
            target.infer(texts.iter().map(|text| &text[..]));
            // It fails only if the column is there.
            let _ = target.add_rescue_column();
            let decoding = Decoding { target: &target, nulls: None, ..self.decoding(Certainty::Inferred) };
            let (rows, _) = decoding.rows(&texts.each_ref().map(|text| (event, Some(text)))).ok()?.ok()?;
            let [Ok(before), Ok(row)] = &rows[..] else { return None };
            Some(before.to_batch(is_sent).ok()? == row.to_batch(is_sent).ok()?)
        };
        compare().unwrap_or(false)
    }

    fn doubt_of_delete(&self, index: usize) -> Option<String> {
        let event = &self.events[index];
        (event.key_fields.is_none() && self.table.expects_key(event)).then(|| lost_key(&self.table.keying.key[0]))
    }

    fn copy(&self, row: &Row) -> Row {
        Row::Encoded(self.text(row, None))
    }

    fn complete(&self, index: usize, earlier: &Row) -> Made {
        let (missing, columns) = (self.missing(index), &self.target.columns);
        let stored = missing.iter().filter_map(|field| Some(Column::named(columns, field)?.name.clone()));
        let earlier = self.text(earlier, Some(&Vec::from_iter(stored.chain(missing.iter().cloned()))));
        self.made(index, toast::complete(&self.sent(index), missing, &earlier, columns)?, missing)
    }

    fn patch(&self, index: usize, earlier: &Row) -> Option<Made> {
        let (event, table, stored) = (&self.events[index], &self.table, self.document(earlier)?);
        let patched = match event.is_bson() {
            true => mongo::patched(&event.document_id(table).ok()?, (event.patch()?, true), &stored, &table.options),
            false => self.document_event(index).and_then(|mongo::Event { id, operation }| {
                let mongo::Operation::Patch(patch) = operation else { return Ok(None) };
                mongo::patched(&mongo::key_text(&id, table)?, (patch, false), &stored, &table.options)
            }),
        };
        Some(patched.transpose()?.and_then(|text| self.made(index, text, &[])))
    }

    fn is_about(&self, index: usize, row: &Row) -> bool {
        self.document(row).is_some_and(|stored| self.events[index].has_shard_key_of(&stored))
    }

    fn mend(&self, index: usize, later: &Row, owed: &[String]) -> Made {
        let mut stored = self.sent_columns(index);
        stored.retain(|name| !owed.contains(name));
        let mended = toast::complete(
            &toast::without(&self.text(later, None), owed)?,
            owed,
            &self.sent(index),
            &self.target.columns,
        )?;
        self.made(index, mended, &[&stored[..], self.missing(index)].concat())
    }

    fn lookup(&self, index: usize) -> Result<Lookup, String> {
        let route = &self.events[index].route;
        let is_name = |name: &String, banned: &str| !name.is_empty() && !name.contains(|c| banned.contains(c));
        let db = route.db.clone().filter(|db| db.len() < 64 && is_name(db, "/\\. \"$\0"));
        let names = db.zip(route.table.clone().filter(|name| is_name(name, "$\0")));
        let (db, collection) =
            names.ok_or("it names no database and collection for --lookup; keep the event's \"source\"")?;
        let id = self.document_event(index)?.id;
        match Hashing::is_tagged(&id.to_string()) {
            true => Err("its _id is hashed, so --lookup cannot ask for it; snapshot the collection".to_owned()),
            false => Ok(Lookup { db, collection, id }),
        }
    }

    fn looked_up(&self, index: usize, document: &Value) -> Made {
        self.made(index, mongo::looked_up(document, &self.table)?, &[])
    }
}
