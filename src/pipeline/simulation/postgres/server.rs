//! The model database as a mirror reaches it: slowly, and over connections that break.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::BufMut;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::watch;

use super::model::{BLOCKS, Heap, Model};
use crate::pipeline::simulation::store;
use crate::source::database::{Hold, Outage, Rows};
use crate::source::postgres::catalog::{Catalog, Found, Leaf, Publication, Table};
use crate::source::postgres::failure::Changed;
use crate::source::postgres::server::{Choice, Connection, Facts, Frame, Identity, Server, Slot, Snapshot, Stream};

#[derive(Clone)]
pub struct Host {
    model: Arc<Mutex<Model>>,
    network: store::Connection,
}

/// With what holds the lock for as long as it lasts.
struct Session(Host, Arc<()>);

struct Frozen(Host, i64, BTreeMap<u32, Heap>);

struct Sender {
    host: Host,
    from: i64,
    stored: watch::Receiver<i64>,
    described: BTreeMap<u32, Vec<u8>>,
    waiting: VecDeque<Frame>,
    arrived: usize,
}

struct Confirmer(Host, watch::Receiver<i64>);

impl Host {
    pub fn new(model: &Arc<Mutex<Model>>, network: &store::Connection) -> Self {
        Self { model: model.clone(), network: network.clone() }
    }

    async fn ask(&self) -> Result<MutexGuard<'_, Model>> {
        self.network.travel().await;
        if self.network.fault() {
            return Err(Outage::error("the connection was lost"));
        }
        Ok(self.model.lock().unwrap())
    }
}

#[async_trait]
impl Server for Host {
    async fn connect(&self) -> Result<Arc<dyn Connection>> {
        self.ask().await.map(|_| Arc::new(Session(self.clone(), Arc::default())) as _)
    }
}

#[async_trait]
impl Connection for Session {
    async fn facts(&self) -> Result<Facts> {
        let facts = r#"{"version": 180000, "user": "u", "wal_level": "logical", "is_rds": false, "may_replicate": true,
                        "may_create": true, "is_standby": false, "free_slots": 9, "senders": 9}"#;
        Ok(serde_json::from_str(facts)?)
    }

    async fn identity(&self) -> Result<Identity> {
        Ok(Identity { system: "model".to_owned(), timeline: 1, end: self.end().await? })
    }

    async fn fork(&self, _: u32, _: u32) -> Result<Option<i64>> {
        Ok(None)
    }

    async fn try_lock(&self, _: &str) -> Result<bool> {
        let mut model = self.0.ask().await?;
        // The server may have lost the holder's connection long before its process knows.
        let is_free = model.lock.strong_count() == 0 || self.0.network.chance(self.0.network.fault_rate / 5);
        Ok(is_free.then(|| model.lock = Arc::downgrade(&self.1)).is_some())
    }

    async fn flushed(&self) -> Result<i64> {
        self.end().await
    }

    async fn end(&self) -> Result<i64> {
        Ok(self.0.ask().await?.end)
    }

    async fn slot(&self, _: &str) -> Result<Option<Slot>> {
        let confirmed = self.0.ask().await?.confirmed;
        let (is_usable, is_lost, is_active) = (true, false, false);
        Ok(confirmed.map(|_| Slot { is_usable, is_lost, is_active, confirmed, retained_bytes: None, safe_bytes: None }))
    }

    async fn create_slot(&self, _: &str) -> Result<()> {
        let mut model = self.0.ask().await?;
        assert!(model.has_publication);
        model.confirmed = model.confirmed.or(Some(model.end));
        Ok(())
    }

    async fn drop_slot(&self, _: &str) -> Result<()> {
        panic!("no slot is ever lost")
    }

    async fn catalog(&self, _: &str) -> Result<Catalog> {
        let model = self.0.ask().await?;
        let publication =
            Publication { id: 1, is_owned: true, uses_roots: true, is_complete: true, has_generated: true };
        let found = |heap: &Heap| Found {
            table: heap.table.clone(),
            other_owner: None,
            obstacle: None,
            missing_right: None,
            absent: Vec::new(),
        };
        Ok(Catalog {
            publication: model.has_publication.then_some(publication),
            tables: model.tables.values().map(found).collect(),
            unseen: (model.last_id + 1, Vec::new()),
            end: model.end,
        })
    }

    async fn create_publication(&self, _: &str) -> Result<()> {
        self.0.ask().await.map(|mut model| model.has_publication = true)
    }

    async fn drop_publication(&self, _: &str) -> Result<()> {
        panic!("nothing is detached")
    }

    async fn publish(&self, _: &str, table: &Table, is_wanted: bool) -> Result<bool> {
        let mut model = self.0.ask().await?;
        let id = model.new_id();
        let heap = model.tables.get_mut(&table.id).map(|heap| &mut heap.table.membership);
        Ok(heap.map(|membership| *membership = membership.or(Some(id)).filter(|_| is_wanted)).is_some())
    }

    async fn came_empty(&self, _: &Leaf) -> Result<bool> {
        Ok(false)
    }

    async fn snapshot(&self, _: bool) -> Result<Box<dyn Snapshot>> {
        let mut model = self.0.ask().await?;
        model.end += 8;
        Ok(Box::new(Frozen(self.0.clone(), model.end, model.tables.clone())))
    }

    async fn stream(
        &self,
        _: (&str, &str),
        from: i64,
        stored: watch::Receiver<i64>,
    ) -> Result<(Box<dyn Stream>, Box<dyn Hold>)> {
        let (from, host) = (from.max(self.0.ask().await?.confirmed.unwrap()), self.0.clone());
        let (described, waiting) = Default::default();
        let sender = Sender { host: host.clone(), from, stored: stored.clone(), described, waiting, arrived: 0 };
        Ok((Box::new(sender), Box::new(Confirmer(host, stored))))
    }
}

#[async_trait]
impl Snapshot for Frozen {
    fn point(&self) -> i64 {
        self.1
    }

    async fn blocks(&self, leaves: &[u32]) -> Result<Vec<u32>> {
        Ok(vec![BLOCKS; leaves.len()])
    }

    fn read<'a>(&'a self, table: &'a Table, choice: Choice) -> BoxStream<'a, Result<Rows>> {
        let read = async move {
            let model = self.0.ask().await?;
            let (then, now) = self.2.get(&table.id).zip(model.tables.get(&table.id)).ok_or(Changed)?;
            let has = |column: &crate::source::postgres::catalog::Attribute| {
                now.table
                    .columns
                    .iter()
                    .any(|it| (it.field.number, &it.field.name) == (column.field.number, &column.field.name))
            };
            ensure!(then.table.leaves == now.table.leaves && then.table.last_number == table.last_number, Changed);
            ensure!(table.columns.iter().all(has), Changed);
            let chosen: Vec<_> = match &choice {
                Choice::Blocks(_, start, end) => then.in_blocks(*start, *end).collect(),
                Choice::Keys(_, keys) => {
                    then.rows.values().filter(|row| keys.contains(&vec![row[&1].clone().into()])).collect()
                }
                Choice::First(_) => panic!("nothing is sampled"),
            };
            let mut rows = Rows::default();
            for row in chosen {
                let mut bytes = (table.columns.len() as u16).to_be_bytes().to_vec();
                for value in table.columns.iter().map(|column| row.get(&column.field.number)) {
                    bytes.put_i32(value.map_or(-1, |text| text.len() as i32));
                    bytes.extend(value.iter().flat_map(|text| text.bytes()));
                }
                rows.push(&bytes);
            }
            Ok(rows)
        };
        stream::once(read).try_filter(|rows| std::future::ready(!rows.ends.is_empty())).boxed()
    }
}

#[async_trait]
impl Stream for Sender {
    fn ready(&mut self) -> Result<Option<Frame>> {
        Ok(self.arrived.checked_sub(1).and_then(|left| (self.arrived = left, self.waiting.pop_front()).1))
    }

    async fn wait(&mut self) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(5)).await;
        let mut model = self.host.ask().await?;
        model.confirmed = model.confirmed.max(Some(*self.stored.borrow()));
        for transaction in model.log.iter().filter(|it| it.commit >= self.from && !it.changes.is_empty()) {
            let mut messages =
                vec![[b"B", &transaction.commit.to_be_bytes()[..], &[0; 8], &transaction.xid.to_be_bytes()].concat()];
            for (id, described, change) in &transaction.changes {
                let known = self.described.insert(*id, described.clone());
                messages.extend((known.as_ref() != Some(described)).then(|| described.clone()));
                messages.push(change.clone());
            }
            messages.push([b"C", &[0; 9][..], &(transaction.commit + 8).to_be_bytes(), &[0; 8]].concat());
            self.waiting.extend(messages.into_iter().map(|message| Frame::Message(message.into())));
        }
        self.from = self.from.max(model.end);
        self.waiting.extend(self.waiting.is_empty().then_some(Frame::Keepalive(model.end)));
        self.arrived = 1 + self.host.network.cloud.world.random() as usize % 20;
        Ok(())
    }
}

#[async_trait]
impl Hold for Confirmer {
    async fn release(self: Box<Self>) {
        if let Ok(mut model) = self.0.ask().await {
            model.confirmed = model.confirmed.max(Some(*self.1.borrow()));
        }
    }
}
