//! Avro: container files, and messages in Confluent's framing.
//!
//! All of a message's records are measured before any is decoded, so a damaged or a huge one is one dead letter.

mod block;
pub mod container;
mod datum;
mod schema;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use self::container::Header;
pub use self::datum::{Datum, Token, for_each_item, token};
pub use self::schema::Node;
use self::schema::Tree;
use super::change::Shape;
use super::{Cdc, Options};
use crate::json::{member, members};
use crate::model::{Batch, MAX_DEPTH, Provenance, RECORD_OVERHEAD};

/// The most that a key may take once it is decoded.
const KEY_BYTES: isize = 64 << 10;
/// Confluent's framing: a zero, and the schema's id.
const PREFIX_BYTES: usize = 5;

/// A writer's schema.
pub struct Schema {
    text: String,
    tree: Tree,
    pub shape: Arc<Shape>,
}

/// The registry's schemas by their ids. One that it does not have comes with the reason.
#[derive(Default)]
pub struct Schemas(Mutex<HashMap<u32, Result<Arc<Schema>, String>>>);

/// A message's records.
pub struct Records<'a> {
    pub schema: Arc<Schema>,
    pub data: Cow<'a, [u8]>,
    ends: Vec<usize>,
}

/// Reads one batch's messages.
pub struct Reader<'a> {
    options: &'a Options,
    /// The last message's, with its id if it has one.
    last: Option<(Option<u32>, Arc<Schema>)>,
    /// What the message may still take. The parts of an aggregate share it.
    pub room: isize,
}

impl Schema {
    pub fn new(text: String, cdc: Cdc) -> Result<Arc<Self>, String> {
        let parsed = serde_json::from_str(&text).map_err(|error| format!("its schema is not Avro ({error})"))?;
        let tree = Tree::parse(&parsed)
            .ok_or("its schema is not Avro, refers to another, or is too large; write it with a plain schema")?;
        Ok(Arc::new(Self { text, shape: Shape::of_avro(&tree.connect_block(), cdc), tree }))
    }

    /// Gives the record's length.
    fn measure(&self, bytes: &[u8], room: &mut isize) -> Result<usize> {
        let mut rest = bytes;
        let (tree, fixed) = (&self.tree, RECORD_OVERHEAD + self.tree.root.bytes);
        let mut measure = datum::Measure { tree, room: *room - fixed as isize, depth: 0 };
        let measured = measure.value(&tree.root, &mut rest);
        *room = measure.room;
        match measured {
            None if measure.depth > MAX_DEPTH => bail!("it is nested deeper than {MAX_DEPTH} levels"),
            Some(()) => Ok(bytes.len() - rest.len()),
            None if *room < 0 => bail!("it would take more than 64 MiB once decoded"),
            None => bail!("it is damaged or cut short"),
        }
    }
}

impl Schemas {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, Result<Arc<Schema>, String>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, id: u32, schema: Result<Arc<Schema>, String>) {
        self.lock().insert(id, schema);
    }

    /// The ids that a batch needs, and that have no schema yet.
    pub fn missing(&self, batch: &Batch, options: &Options) -> BTreeSet<u32> {
        let ids = |message| {
            let Provenance { header, key, .. } = batch.provenance(message);
            [Some(batch.bytes(message)).filter(|_| header.is_none()), key.filter(|_| options.is_keyed())]
        };
        let mut ids: BTreeSet<_> = batch.messages.iter().flat_map(ids).flatten().filter_map(schema_id).collect();
        ids.retain(|id| self.lock().get(id).is_none_or(Result::is_err));
        ids
    }

    fn get(&self, id: u32) -> Result<Arc<Schema>, String> {
        self.lock().get(&id).ok_or("it needs a schema; pass --schema-registry")?.clone()
    }
}

impl std::fmt::Debug for Schemas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.lock().keys()).finish()
    }
}

fn schema_id(bytes: &[u8]) -> Option<u32> {
    bytes.strip_prefix(&[0])?.first_chunk().copied().map(u32::from_be_bytes)
}

/// How many records each message claims to hold, if the messages are a file's blocks.
pub fn block_counts(batch: &Batch) -> Option<impl Iterator<Item = usize>> {
    batch.provenance(batch.messages.first()?).header?;
    let count = |message| container::long(&mut batch.bytes(message)).and_then(|count| u32::try_from(count).ok());
    Some(batch.messages.iter().map(move |message| count(message).map_or(1, |count| count.max(1) as usize)))
}

/// A file's blocks count as their records.
pub fn count_messages(batch: &Batch) -> usize {
    block_counts(batch).map_or(batch.messages.len(), Iterator::sum)
}

/// The record and the types of a dead letter that had been decoded already.
pub fn open_letter(text: &[u8], cdc: Cdc) -> Option<(&[u8], Arc<Shape>)> {
    let fields = members(text).ok()?;
    let block = serde_json::from_slice(member(&fields, "schema")?).ok()?;
    Some((member(&fields, "payload")?, Shape::of_avro(&block, cdc)))
}

impl Records<'_> {
    pub fn iter(&self) -> impl Iterator<Item = Datum<'_>> {
        let spans = [&0].into_iter().chain(&self.ends).zip(&self.ends);
        spans.map(|(start, end)| Datum { tree: &self.schema.tree, bytes: &self.data[*start..*end] })
    }
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, last: None, room: 0 }
    }

    /// `header` is that of the file which the bytes are a block of. Fails with the words for a dead letter.
    pub fn read<'b>(&mut self, bytes: &'b [u8], header: Option<&[u8]>) -> Result<Records<'b>, String> {
        if let (None, Some(id)) = (header, schema_id(bytes)) {
            let last = self.last.take().filter(|(last, _)| *last == Some(id));
            let schema = last.map_or_else(|| self.options.schemas.get(id), |(_, schema)| Ok(schema))?;
            self.last = Some((Some(id), schema.clone()));
            return framed(schema, bytes, &mut self.room)
                .map_err(|error| format!("it is not Avro of schema {id} ({error}); check its producer"));
        }
        if header.is_none() && !bytes.starts_with(container::MAGIC) {
            return Err("it is neither Confluent-framed Avro nor an Avro container; check --format".to_owned());
        }
        let parsed =
            container::header(header.unwrap_or(bytes)).ok_or("its Avro header is cut short; check its producer")?;
        let schema = match self.last.take().filter(|(_, last)| last.text.as_bytes() == parsed.schema) {
            Some((_, schema)) => schema,
            None => Schema::new(String::from_utf8_lossy(parsed.schema).into_owned(), self.options.cdc)?,
        };
        self.last = Some((None, schema.clone()));
        let cure = "write it in smaller blocks, with deflate, snappy or zstandard";
        self.blocks(schema, &parsed, if header.is_some() { bytes } else { &bytes[parsed.length..] })
            .map_err(|error| format!("it is not a readable Avro container ({error}); {cure}"))
    }

    fn blocks<'b>(&mut self, schema: Arc<Schema>, header: &Header, mut blocks: &'b [u8]) -> Result<Records<'b>> {
        let (mut data, mut ends) = (Cow::default(), Vec::new());
        while !blocks.is_empty() {
            let ((count, block), mut end) = (block::next(&mut blocks, header)?, 0);
            for _ in 0..count {
                end += schema.measure(&block[end..], &mut self.room)?;
                ends.push(<[u8]>::len(&data) + end);
            }
            ensure!(end == block.len(), "a block holds more than its count says");
            if data.is_empty() { data = block } else { data.to_mut().extend_from_slice(&block) }
        }
        Ok(Records { schema, data, ends })
    }

    /// A message's key as JSON, if it is Avro. Keys are read only where they identify rows.
    pub fn key(&self, key: &[u8]) -> Option<Vec<u8>> {
        let schema = self.options.schemas.get(schema_id(key).filter(|_| self.options.is_keyed())?).ok()?;
        let records = framed(schema, key, &mut { KEY_BYTES }).ok()?;
        let json = records.iter().next()?.to_json();
        // Debezium's types need their schema block.
        let block =
            records.schema.shape.block.as_ref().filter(|_| self.options.cdc == Cdc::Debezium && json.starts_with(b"{"));
        Some(block.map(|block| with_block(block.as_bytes(), &json)).unwrap_or(json))
    }
}

fn framed<'b>(schema: Arc<Schema>, message: &'b [u8], room: &mut isize) -> Result<Records<'b>> {
    let data = &message[PREFIX_BYTES..];
    let end =
        Some(schema.measure(data, room)?).filter(|end| *end == data.len()).context("it is not exactly one record")?;
    Ok(Records { schema, data: data.into(), ends: vec![end] })
}

/// A record's JSON with its schema block, which is how a dead letter keeps its types.
pub fn with_block(block: &[u8], record: &[u8]) -> Vec<u8> {
    [b"{\"schema\":", block, b",\"payload\":", record, b"}"].concat()
}
