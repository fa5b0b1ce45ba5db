//! A source with offsets, or a pipe with none, which trickles out a fixed list of messages.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use crate::model::{AppId, Batch, Message, Origin, PartitionField, Positions, Provenance, SourceId};
use crate::runtime::World;
use crate::source::{Event, Rereading, Source};

pub struct Stream {
    key: Option<AppId>,
    messages: Arc<Vec<String>>,
    next: usize,
    world: World,
}

impl Stream {
    pub fn new(pipeline: Option<&str>, messages: Arc<Vec<String>>, world: World) -> Self {
        let offset = SourceId::Partition("stream".into(), 0, PartitionField::Offset);
        Self { key: pipeline.map(|pipeline| AppId::Source(pipeline.into(), offset)), messages, next: 0, world }
    }
}

#[async_trait]
impl Source for Stream {
    fn rereading(&self) -> Rereading {
        if self.key.is_some() { Rereading::Cheap } else { Rereading::Impossible }
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.next = self.key.as_ref().map_or(self.next, |key| positions.get(key).map_or(0, |offset| *offset as usize));
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        tokio::time::sleep(Duration::from_millis(self.world.random() % 400)).await;
        let (mut data, mut messages) = (Vec::new(), Vec::new());
        for text in self.messages[self.next..].iter().take(1 + self.world.random() as usize % 8) {
            self.next += 1;
            messages.push(Message {
                start: data.len() as u32,
                end: (data.len() + text.len()) as u32,
                tag: self.next as u32,
            });
            data.extend(text.bytes());
        }
        let origin = Offsets(self.key.clone());
        Ok(match messages.last().map(|last| origin.positions_after(last)) {
            Some(positions) => Event::Batch(Batch { data: data.into(), messages, origin: Arc::new(origin), positions }),
            None => Event::End,
        })
    }

    fn stop(&mut self) {
        self.next = self.messages.len();
    }

    async fn check(&mut self, _: &Positions) -> Result<String> {
        Ok(format!("{} messages", self.messages.len()))
    }
}

struct Offsets(Option<AppId>);

impl Origin for Offsets {
    fn provenance(&self, _: &Message) -> Provenance<'_> {
        Provenance { source: "stream", ..Provenance::default() }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        message.tag.to_string()
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        self.0.as_ref().and_then(|key| positions.get(key)).is_some_and(|landed| i64::from(message.tag) <= *landed)
    }

    fn positions_after(&self, message: &Message) -> Positions {
        self.0.iter().map(|key| (key.clone(), message.tag.into())).collect()
    }
}
