//! A change whose message holds PostgreSQL's own rows.

use bytes::Bytes;
use serde_json::json;

use crate::format::change::toast::PLACEHOLDER;
use crate::format::change::{Action, Body, ChangeEvent, Sent, Verb};
use crate::format::postgres::{Datum, Images, Tuple, Value};
use crate::json::{Object, quote};
use crate::model::{Field, KeyValues, Operation};

/// A row as JSON, with Debezium's placeholder for each unchanged value.
pub fn spell_row<'a>(fields: &[Field], row: impl Iterator<Item = Datum<'a>>, has_placeholders: bool) -> Bytes {
    let mut object = Object::default();
    for (field, datum) in fields.iter().zip(row) {
        match datum {
            Datum::Unchanged if has_placeholders => {
                object.push(&quote(&field.name), &[b"\"", PLACEHOLDER, b"\""].concat())
            }
            Datum::Unchanged => {}
            _ => object.push(&quote(&field.name), &Value::of(datum, field.kind).json()),
        }
    }
    object.finish()
}

impl ChangeEvent {
    pub(in crate::format::change) fn fields(&self) -> &[Field] {
        self.relation().map_or(&[], |relation| &relation.fields)
    }

    #[inline]
    pub(in crate::format::change) fn images(&self) -> Images<'_> {
        let bytes = self.batch.bytes(self.message());
        match self.rank.is_snapshot {
            true => Images { old: None, new: Tuple::copied(bytes) },
            false => Images::parse(bytes).unwrap_or_default(),
        }
    }

    /// Whether it is an update that gives these fields other values.
    pub(super) fn moves(&self, key: &[usize]) -> bool {
        if !matches!(self.body, Body::Direct(Operation::Update)) || self.sent.bytes.starts_with(b"N") {
            return false;
        }
        let images = self.images();
        let mut pairs = images.old.into_iter().flatten().zip(images.after()).enumerate();
        pairs.any(|(index, (old, new))| old != new && key.contains(&index))
    }

    /// Its row without the unchanged values, as JSON.
    pub(in crate::format::change) fn spelled_row(&self) -> Bytes {
        spell_row(self.fields(), self.images().after(), false)
    }

    /// Also adds its key, whose fields have these indices and quoted names.
    pub(in crate::format::change) fn tuple_action(
        &self,
        operation: Operation,
        key: &[(usize, Vec<u8>)],
        out: &mut Object,
    ) -> Result<Action, String> {
        let (images, fields, is_delete) = (self.images(), self.fields(), operation == Operation::Delete);
        let mut json = Vec::new();
        for (index, name) in key {
            let datum =
                if is_delete { images.old.and_then(|mut old| old.nth(*index)) } else { images.after().nth(*index) };
            let Some(datum @ (Datum::Text(_) | Datum::Copied(_))) = datum else {
                return Err(format!("its key {:?} is missing or null; check --key", fields[*index].name));
            };
            json.clear();
            Value::of(datum, fields[*index].kind).spell(&mut json);
            out.push(name, &json);
        }
        let unchanged = fields.iter().zip(images.after()).filter(|(_, datum)| *datum == Datum::Unchanged);
        Ok(if is_delete { Action::Delete } else { Action::Direct(unchanged.map(|(it, _)| it.name.clone()).collect()) })
    }

    pub(in crate::format::change) fn key_values(&self, key: &[usize]) -> KeyValues {
        if self.is_bson() {
            return vec![self.id_alone()];
        }
        let text = |index: &usize| match self.images().after().nth(*index) {
            Some(Datum::Text(text)) => text.to_vec(),
            _ => Vec::new(),
        };
        key.iter().map(text).collect()
    }

    /// Text that shows which fields it has.
    pub fn sample(&self) -> Bytes {
        let spelled = self.spelled(false);
        if matches!(spelled.body, Body::Direct(_)) {
            let row = spell_row(self.fields(), std::iter::repeat(Datum::Null), false);
            return [br#"{"op":"r","source":{},"after":"#, &row[..], b"}"].concat().into();
        }
        spelled.sent.bytes
    }

    /// The event that Debezium would have sent. An update keeps its old row only if it `needs_before`.
    pub(in crate::format::change) fn spelled(&self, needs_before: bool) -> Self {
        let (Body::Direct(operation), Some(relation)) = (&self.body, self.relation()) else { return self.clone() };
        if self.is_bson() {
            return Action::of_marker(*operation).map_or_else(|| self.spelled_document(*operation), |_| self.clone());
        }
        let (images, fields) = (self.images(), &relation.fields);
        let before = images.old.filter(|_| *operation != Operation::Insert).map(|old| spell_row(fields, old, true));
        let after =
            images.new.filter(|_| *operation != Operation::Delete).map(|_| spell_row(fields, images.after(), true));
        let (op, body) = match (operation, after.clone(), before.clone()) {
            (Operation::Truncate, ..) => ("t", Body::Truncate),
            (Operation::Delete, _, before) => ("d", Body::Delete(before)),
            (Operation::Copied, Some(row), _) => ("r", Body::Row(row, Verb::Create)),
            (Operation::Insert, Some(row), _) => ("c", Body::Row(row, Verb::Create)),
            (Operation::Update, Some(row), Some(before)) if needs_before => ("u", Body::Replace(row, before)),
            (Operation::Update, Some(row), _) => ("u", Body::Row(row, Verb::Update)),
            _ => return self.clone(),
        };
        let source = json!({
            "connector": "alluvium",
            "db": relation.db,
            "schema": relation.schema,
            "table": relation.table,
            "lsn": self.rank.position,
        });
        let mut event = Object::default();
        event.push(b"\"before\"", before.as_deref().unwrap_or(b"null"));
        event.push(b"\"after\"", after.as_deref().unwrap_or(b"null"));
        event.push(b"\"source\"", source.to_string().as_bytes());
        event.push(b"\"op\"", &quote(op));
        event.push(b"\"ts_ms\"", json!(self.logged.time.map(|time| time.millis())).to_string().as_bytes());
        let bytes = event.finish();
        Self { body, sent: Sent { size: bytes.len() as u64, bytes, ..self.sent.clone() }, ..self.clone() }
    }
}
