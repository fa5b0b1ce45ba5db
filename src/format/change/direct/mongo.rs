//! A change whose message holds MongoDB's own documents.

use bson::{RawBsonRef, RawDocument};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::format::bson::{DAMAGED, canonical, hex, parts};
use crate::format::change::mongo::{self, ID, Patch, id_text, plain};
use crate::format::change::{Action, Body, ChangeEvent, Destination, Sent};
use crate::format::rows::{Extras, Refusal, Rows};
use crate::json::{Object, quote};
use crate::model::{Column, Engine, Operation, Type};

const TWIN: &str = "another live document has its _id, as one on another shard can, and the table holds that one; \
    give either a new _id in MongoDB, and then redrive with --discard";

fn value_of(value: RawBsonRef) -> Value {
    serde_json::from_slice(&canonical(value).unwrap_or_else(|mended| mended)).unwrap_or_default()
}

/// The text of a document's `_id` in a table.
pub fn id_of_document(document: &RawDocument) -> Option<String> {
    Some(match document.get(ID).ok()?? {
        RawBsonRef::ObjectId(id) => String::from_utf8(hex(id.bytes()).to_vec()).ok()?,
        RawBsonRef::Int32(number) => number.to_string(),
        RawBsonRef::Int64(number) => number.to_string(),
        RawBsonRef::String(text) => String::from_utf8(quote(text)).ok()?,
        other => id_text(&serde_json::from_slice(&canonical(other).ok()?).ok()?, true),
    })
}

/// A whole document's row as JSON.
pub fn spell_document(message: &[u8]) -> Result<Bytes, String> {
    let (document, _) = parts(message).ok_or(DAMAGED)?;
    mongo::row(&id_of_document(document).ok_or(DAMAGED)?, &canonical(document.into()).map_err(|_| DAMAGED)?)
}

/// `ours` are the [columns](Rows::document_columns) of the key and the text.
pub fn push_document(
    rows: &mut Rows,
    message: &[u8],
    ours: Option<[usize; 2]>,
    extras: &Extras,
) -> Result<(), Refusal> {
    let fits = |((document, _), ours)| {
        id_of_document(document).is_some_and(|id| rows.push_document(document, id.as_bytes(), ours, extras))
    };
    if parts(message).zip(ours).is_some_and(fits) {
        return Ok(());
    }
    rows.push(&spell_document(message).map_err(Refusal::Bad)?, extras)
}

/// As [`mongo::columns`].
pub fn special_columns(message: &[u8]) -> impl Iterator<Item = Column> {
    let fields = parts(message).into_iter().flat_map(|(document, _)| document.iter_elements().map_while(Result::ok));
    fields.filter_map(|field| {
        let kind = match field.element_type() {
            bson::spec::ElementType::Binary => Type::Binary,
            bson::spec::ElementType::Double if !field.value().ok()?.as_f64()?.is_finite() => Type::Double,
            _ => return None,
        };
        Some(Column::of_field(field.key().as_str(), kind))
    })
}

impl ChangeEvent {
    #[inline]
    pub(in crate::format::change) fn is_bson(&self) -> bool {
        self.relation().is_some_and(|relation| relation.engine == Engine::Mongo)
    }

    #[inline]
    pub(in crate::format::change) fn bson(&self) -> &[u8] {
        self.batch.bytes(self.message())
    }

    pub(in crate::format::change) fn document_id(&self, table: &Destination) -> Result<String, String> {
        let first = parts(self.bson()).ok_or(DAMAGED)?.0;
        match table.options.hash.touches(ID) {
            true => mongo::key_text(&value_of(first.get(ID).ok().flatten().ok_or(DAMAGED)?), table),
            false => Ok(id_of_document(first).ok_or(DAMAGED)?),
        }
    }

    /// What it does, unless it is spelled as text and that says.
    pub(in crate::format::change) fn document_action(&self) -> Option<Action> {
        let is_spelled = matches!(self.body, Body::Document(_));
        Some(match self.entry()?.operation {
            Operation::Twin => Action::Refuse(TWIN.to_owned()),
            Operation::Delete => Action::Delete,
            Operation::Update | Operation::EarlyUpdate => Action::Patch,
            _ if is_spelled && canonical(parts(self.bson())?.0.into()).is_err() => Action::Refuse(DAMAGED.to_owned()),
            _ if is_spelled => return None,
            _ => Action::Direct(Box::default()),
        })
    }

    /// `None` if the database must be asked what the update did.
    pub(in crate::format::change) fn patch(&self) -> Option<Patch> {
        Patch::of_bson(parts(self.bson())?.1?)
    }

    /// Its `_id` in a document of its own.
    pub(super) fn id_alone(&self) -> Vec<u8> {
        let mut alone = bson::RawDocumentBuf::new();
        if let Some(id) = parts(self.bson()).and_then(|(first, _)| first.get(ID).ok()?) {
            alone.append(bson::raw::cstr!("_id"), id);
        }
        alone.into_bytes()
    }

    /// The paths of its document's shard key, with their values.
    pub(in crate::format::change) fn shard_key(&self) -> Vec<(&str, Value)> {
        let key = self.entry().zip(parts(self.bson())).and_then(|(entry, (first, second))| match entry.operation {
            Operation::Update | Operation::EarlyUpdate | Operation::Delete => Some(first),
            _ => second,
        });
        let fields = key.into_iter().flatten().map_while(Result::ok).map(|(path, value)| (path.as_str(), value));
        fields.filter(|(path, _)| *path != ID).map(|(path, value)| (path, value_of(value))).collect()
    }

    /// Whether a stored document has its shard key.
    pub(in crate::format::change) fn has_shard_key_of(&self, stored: &str) -> bool {
        let stored: Value = serde_json::from_str(stored).unwrap_or_default();
        let at = |path: &str| path.split('.').fold(&stored, |parent, step| &parent[step]);
        self.shard_key().iter().all(|(path, value)| id_text(at(path), true) == id_text(value, true))
    }

    /// The event that Debezium would have sent.
    pub(super) fn spelled_document(&self, operation: Operation) -> Self {
        let (Some((first, second)), Some(relation)) = (parts(self.bson()), self.relation()) else {
            return self.clone();
        };
        let source =
            json!({"connector": "mongodb", "db": relation.db, "collection": relation.table, "lsn": self.rank.position});
        let mut event = json!({"after": null, "source": source, "ts_ms": self.logged.time.map(|time| time.millis())});
        event["op"] = match operation {
            Operation::Delete => "d",
            Operation::Copied | Operation::Twin => "r",
            Operation::Insert => "c",
            _ => "u",
        }
        .into();
        match (operation, second.map(|description| value_of(description.into()))) {
            (Operation::Delete, _) => {}
            (Operation::Update | Operation::EarlyUpdate, Some(description)) => {
                event["updateDescription"] = plain(&description);
                event["updateDescription"]["updatedFields"] = description["updatedFields"].to_string().into();
            }
            (Operation::Update | Operation::EarlyUpdate, None) => {}
            _ => event["after"] = value_of(first.into()).to_string().into(),
        }
        let (id, mut key) = (first.get(ID).ok().flatten().map(value_of).unwrap_or_default(), Object::default());
        key.push(b"\"id\"", &quote(&id.to_string()));
        let (bytes, key) = (Bytes::from(event.to_string()), key.finish());
        let sent = Sent { size: bytes.len() as u64, bytes: bytes.clone(), key: Some(key.clone()), ..self.sent.clone() };
        Self { body: Body::Document(bytes), key_fields: Some((key, None)), sent, ..self.clone() }
    }
}
