//! Takes a source's events, decompresses their messages, and fetches the Avro schemas that they name.

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::format::{Options, avro, inflate, is_compressed, transcode};
use crate::lookup::Registry;
use crate::model::{Batch, Format};
use crate::runtime::World;
use crate::source::{Event, Source};

#[derive(Clone)]
pub struct Tools {
    pub world: World,
    pub options: Arc<Options>,
    pub registry: Option<Arc<Registry>>,
}

/// A batch's first messages, opened, and the rest of them.
type Opened = (Batch, Option<Batch>);

pub struct Opener {
    tools: Tools,
    running: Option<BoxFuture<'static, Result<Opened>>>,
}

impl Tools {
    async fn open(self, batch: Batch) -> Result<Opened> {
        // A file is decompressed as a whole, before it is cut into records.

        let is_from_text = batch.messages.first().is_some_and(|first| batch.provenance(first).is_from_text);
        let is_packed = !is_from_text
            && batch.origin.database().is_none()
            && batch.messages.iter().any(|message| is_compressed(batch.bytes(message)));
        let (batch, rest) =
            if is_packed { self.world.compute(move || Ok(inflate(batch))).await? } else { (batch, None) };
        let batch = match self.options.encoding.filter(|_| !is_from_text) {
            Some(encoding) => transcode(batch, encoding),
            None => batch,
        };
        if let Some(registry) = self.registry.filter(|_| self.options.format == Format::Avro) {
            for id in self.options.schemas.missing(&batch, &self.options) {
                let schema = registry.schema(id).await?.and_then(|text| avro::Schema::new(text, self.options.cdc));
                self.options.schemas.insert(id, schema);
            }
        }
        Ok((batch, rest))
    }
}

impl Opener {
    pub fn new(tools: Tools) -> Self {
        Self { tools, running: None }
    }

    pub fn clear(&mut self) {
        self.running = None;
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self, source: &mut dyn Source) -> Result<Event> {
        let running = match &mut self.running {
            Some(running) => running,
            None => match source.next().await? {
                Event::Batch(batch) => self.running.insert(self.tools.clone().open(batch).boxed()),
                event => return Ok(event),
            },
        };
        let opened = running.await;
        self.running = None;
        let (batch, rest) = opened?;
        self.running = rest.map(|rest| self.tools.clone().open(rest).boxed());
        Ok(Event::Batch(batch))
    }
}
