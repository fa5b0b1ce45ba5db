//! Reads a real server's tables as they were at one point, with a binary `COPY`.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::{Client, CopyOutStream, SimpleQueryMessage};

use super::catalog::{Attribute, Table, qualified};
use super::client::{GONE, making_slot, position};
use super::connect::Connector;
use super::failure::{Changed, has_code, of_client};
use super::server::{Choice, Snapshot};
use super::wire::Wire;
use crate::source::database::Rows;

/// A signature, flags and an empty extension come before the first row.
const HEADER_BYTES: usize = 19;
const TRAILER: &[u8] = b"\xFF\xFF";

pub struct Reading {
    connector: Connector,
    point: i64,
    /// The snapshot's name, and the connection whose temporary slot it lasts as long as.
    exported: Option<(String, Mutex<Option<Wire>>)>,
    idle: Mutex<Vec<Client>>,
}

impl Drop for Reading {
    fn drop(&mut self) {
        let wire = self.exported.take().and_then(|(_, wire)| wire.into_inner().ok()?);
        if let Some((wire, runtime)) = wire.zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(wire.close());
        }
    }
}

/// Its binary form, or else what its type's output function gives, which a cast to text may not.
fn expression(column: &Attribute) -> String {
    let name = escape_identifier(&column.field.name);
    match column.field.kind.is_copied_in_binary() {
        true => name,
        false => format!("case when pg_catalog.num_nulls({name}) = 0 then pg_catalog.concat({name}) end"),
    }
}

fn query(table: &Table, choice: &Choice) -> String {
    let whole = format!("{}{}", if table.is_partitioned { "" } else { "only " }, table.sql_name());
    let list = |items: Vec<String>| format!("({})", items.join(", "));
    let (from, condition, limit) = match choice {
        Choice::Blocks(leaf, start, end) => {
            let end = end.map(|end| format!(" and ctid < '({end},0)'")).unwrap_or_default();
            (format!("only {}", qualified(&leaf.schema, &leaf.name)), format!("ctid >= '({start},0)'{end}"), None)
        }
        Choice::Keys(key, keys) => {
            let names = key.iter().map(|index| escape_identifier(&table.columns[*index].field.name));
            let values =
                |key: &Vec<Vec<u8>>| list(key.iter().map(|it| escape_literal(&String::from_utf8_lossy(it))).collect());
            (whole, format!("{} in {}", list(names.collect()), list(keys.iter().map(values).collect())), None)
        }
        Choice::First(rows) => (whole, "true".to_owned(), Some(format!(" limit {rows}"))),
    };
    let columns = Vec::from_iter(table.columns.iter().map(expression)).join(", ");
    let (filter, limit) = (table.filter.as_deref().unwrap_or("true"), limit.unwrap_or_default());
    format!("copy (select {columns} from {from} where {condition} and ({filter}){limit}) to stdout (format binary)")
}

/// A `COPY` under way.
struct Copying {
    client: Client,
    messages: Pin<Box<CopyOutStream>>,
    rows: Rows,
    skips: usize,
}

impl Reading {
    pub async fn new(connector: Connector, is_exact: bool) -> Result<Self> {
        let mut reading = Self { connector, point: 0, exported: None, idle: Mutex::default() };
        if is_exact {
            let (mut wire, name) = (Wire::open(&reading.connector).await?, uuid::Uuid::new_v4().simple());
            let command =
                format!("CREATE_REPLICATION_SLOT alluvium_copy_{name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
            let row = making_slot(wire.query(&command)).await?;
            let (point, name) =
                row.get(1).and_then(|it| position(it)).zip(row.get(2)).context("the slot has no snapshot")?;
            (reading.point, reading.exported) = (point, Some((name.clone(), Mutex::new(Some(wire)))));
        }
        Ok(reading)
    }

    async fn client(&self) -> Result<Client> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        match idle {
            Some(client) => Ok(client),
            None => self.connector.client().await,
        }
    }

    fn put_back(&self, client: Client) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(client);
    }

    /// The locks are held for one range, so no migration waits long. A table that has been rewritten since the snapshot
    /// would read as empty, and its columns' names are those of now.
    async fn begin(&self, table: &Table, choice: &Choice) -> Result<Copying> {
        let (client, name) = (self.client().await?, table.sql_name());
        let import =
            self.exported.as_ref().map(|(name, _)| format!("set transaction snapshot {};", escape_literal(name)));
        let (leaves, locked) = match choice {
            Choice::Blocks(leaf, ..) => {
                (vec![leaf.id], format!("only {name}, only {}", qualified(&leaf.schema, &leaf.name)))
            }
            _ if table.is_partitioned => (table.leaves.iter().map(|leaf| leaf.id).collect(), name.clone()),
            _ => (vec![table.id], format!("only {name}")),
        };
        let is_named = match choice {
            Choice::Blocks(leaf, ..) => {
                format!("oid = {}::regclass", escape_literal(&qualified(&leaf.schema, &leaf.name)))
            }
            _ => "true".to_owned(),
        };
        let statements = format!(
            "begin isolation level repeatable read read only; {} lock table {locked} in access share mode;
             select (select count(*) from pg_catalog.pg_class
                     where oid = any ('{{{}}}') and relfilenode = pg_relation_filenode(oid) and {is_named}) = {}
                and (select relnatts from pg_catalog.pg_class where oid = {}) = {}",
            import.unwrap_or_default(),
            Vec::from_iter(leaves.iter().map(u32::to_string)).join(","),
            leaves.len(),
            table.id,
            table.last_number,
        );
        let names = Vec::from_iter(table.columns.iter().map(|column| escape_identifier(&column.field.name)));
        let described = format!("select {} from only {name}", names.join(", "));
        let answers = client.simple_query(&statements).await.map_err(of_client)?;
        let is_whole = answers.iter().any(|it| matches!(it, SimpleQueryMessage::Row(row) if row.get(0) == Some("t")));
        let statement = client.prepare(&described).await.map_err(of_client)?;
        let is_same = statement
            .columns()
            .iter()
            .zip(&table.columns)
            .all(|(now, known)| (now.table_oid(), now.column_id()) == (Some(table.id), Some(known.field.number)));
        ensure!(is_whole && is_same, Changed);
        let messages = Box::pin(client.copy_out(&query(table, choice)).await.map_err(of_client)?);
        Ok(Copying { client, messages, rows: Rows::default(), skips: HEADER_BYTES })
    }

    /// The server sends each row as a message of its own.
    async fn next_rows(&self, mut copying: Copying) -> Result<(Rows, Option<Copying>)> {
        while let Some(message) = copying.messages.try_next().await.map_err(of_client)? {
            match message.get(std::mem::take(&mut copying.skips)..) {
                None | Some([] | TRAILER) => {}
                Some(row) => copying.rows.push(row),
            }
            if copying.rows.is_full() {
                return Ok((copying.rows.take(), Some(copying)));
            }
        }
        let Copying { client, rows, .. } = copying;
        client.batch_execute("commit").await.map_err(of_client)?;
        self.put_back(client);
        Ok((rows, None))
    }
}

#[async_trait]
impl Snapshot for Reading {
    fn point(&self) -> i64 {
        self.point
    }

    async fn blocks(&self, leaves: &[u32]) -> Result<Vec<u32>> {
        const QUERY: &str = "select (coalesce(pg_relation_size(id), 0) / current_setting('block_size')::int8)::oid
                             from unnest($1::oid[]) with ordinality leaf (id, place) order by place";
        let client = self.client().await?;
        let rows = client.query(QUERY, &[&leaves]).await.map_err(of_client)?;
        self.put_back(client);
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    fn read<'a>(&'a self, table: &'a Table, choice: Choice) -> BoxStream<'a, Result<Rows>> {
        let begin = async move {
            // The snapshot is gone too if its connection has been lost.
            let is_changed = |error: &anyhow::Error| has_code(error, &GONE) || has_code(error, &["22023"]);
            self.begin(table, &choice).await.map_err(|error| if is_changed(&error) { Changed.into() } else { error })
        };
        let next = move |copying: Option<Copying>| async move {
            let Some(copying) = copying else { return Ok(None) };
            self.next_rows(copying).await.map(Some)
        };
        let all = stream::once(begin).map_ok(move |copying| stream::try_unfold(Some(copying), next)).try_flatten();
        let place = move |error: anyhow::Error| error.context(format!("cannot copy {}", table.short_name()));
        all.try_filter(|rows| std::future::ready(!rows.ends.is_empty())).map_err(place).boxed()
    }
}
