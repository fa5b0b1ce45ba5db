//! A real server: its catalog, slots and publications.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use postgres_protocol::escape::escape_identifier;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_postgres::Client;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};
use xxhash_rust::xxh3::xxh3_64;

use super::address::Target;
use super::catalog::{Catalog, Leaf, Table, qualified};
use super::connect::{Connector, Iam};
use super::failure::{has_code, of_client};
use super::server::{Connection, Facts, Identity, Server, Slot, Snapshot, Stream};
use super::snapshot::Reading;
use super::wire::Wire;
use super::{replication, tls};
use crate::source::database::{Hold, Outage};

/// How far the log has been flushed, and written. A standby's has been replayed.
const ENDS: &str = "select (flushed - '0/0')::int8, (written - '0/0')::int8,
        (select setting::int8 from pg_catalog.pg_settings where name = 'wal_writer_delay')
    from (select case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_flush_lsn() end as flushed,
        case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_insert_lsn() end as written) ends";

const FACTS: &str = "select json_build_object(
    'version', current_setting('server_version_num')::int, 'user', current_user, 'wal_level', current_setting('wal_level'),
    'is_rds', exists (select from pg_catalog.pg_roles where rolname = 'rds_replication'),
    'uses_iam_for_replication', current_setting('rds.iam_auth_for_replication', true)::bool,
    'may_replicate', exists (select from pg_catalog.pg_roles where (rolname = current_user and (rolreplication or rolsuper))
        or (rolname = 'rds_replication' and pg_has_role(oid, 'usage'))),
    'may_create', has_database_privilege(current_database(), 'create'), 'is_standby', pg_is_in_recovery(),
    'free_slots', current_setting('max_replication_slots')::int
        - (select count(*) from pg_catalog.pg_replication_slots where not temporary),
    'senders', current_setting('max_wal_senders')::int)::text";

const SLOT: &str = "select (select json_build_object(
    'is_usable', coalesce(plugin = 'pgoutput' and database = current_database(), false),
    'is_lost', coalesce(wal_status = 'lost', false) or to_jsonb(s) ->> 'invalidation_reason' is not null,
    'is_active', active, 'confirmed', (confirmed_flush_lsn - '0/0')::int8, 'safe_bytes', safe_wal_size,
    'retained_bytes',
        (case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_lsn() end - restart_lsn)::int8)
    from pg_catalog.pg_replication_slots s where slot_name = $1)::text";

/// A table, a column or a member of a publication that is not there, or is there already.
pub const GONE: [&str; 5] = ["42P01", "42703", "3F000", "42704", "42710"];

/// One for each of an address's hosts.
pub struct Hosts(Vec<Connector>);

impl Hosts {
    pub fn new(target: Target, iam: Option<Iam>) -> Result<Self> {
        let (tls, target) = (Arc::new(tls::config(&target)?), Arc::new(target));
        let connector = |host| Connector { target: target.clone(), host, tls: tls.clone(), iam: iam.clone() };
        Ok(Self(target.hosts.iter().cloned().map(connector).collect()))
    }
}

#[async_trait]
impl Server for Hosts {
    /// Of several hosts, the primary.
    async fn connect(&self) -> Result<Arc<dyn Connection>> {
        let mut failure = None;
        for connector in &self.0 {
            let open = async {
                let client = connector.client().await?;
                let facts: Facts = serde_json::from_str(&value::<String>(&client, FACTS, &[]).await?)?;
                anyhow::Ok(Session { connector: connector.clone(), client, facts })
            };
            match open.await {
                Ok(session) if self.0.len() == 1 || !session.facts.is_standby => return Ok(Arc::new(session)),
                Ok(_) => failure = Some(Outage::error("none of the hosts is a primary")),
                Err(error) if error.is::<Outage>() => failure = failure.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        Err(failure.context("the URL names no host")?)
    }
}

/// The one value of a query whose parameters are text.
async fn value<T: FromSqlOwned>(client: &Client, query: &str, parameters: &[&str]) -> Result<T> {
    let parameters = Vec::from_iter(parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)));
    let rows = client.query_typed(query, &parameters).await.map_err(of_client)?;
    Ok(rows.first().context("PostgreSQL gave no answer")?.try_get(0)?)
}

pub fn position(text: &str) -> Option<i64> {
    let (high, low) = text.split_once('/')?;
    Some(i64::from(i32::from_str_radix(high, 16).ok()?) << 32 | i64::from(u32::from_str_radix(low, 16).ok()?))
}

struct Session {
    connector: Connector,
    client: Client,
    facts: Facts,
}

impl Session {
    async fn json<T: DeserializeOwned>(&self, query: &str, parameters: &[&str]) -> Result<Option<T>> {
        let json: Option<String> = value(&self.client, query, parameters).await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    async fn execute(&self, statements: &str) -> Result<()> {
        self.client.batch_execute(statements).await.map_err(of_client)
    }

    async fn ends(&self) -> Result<[i64; 3]> {
        let rows = self.client.query_typed(ENDS, &[]).await.map_err(of_client)?;
        let row = rows.first().context("PostgreSQL gave no answer")?;
        Ok([row.try_get(0)?, row.try_get(1)?, row.try_get(2)?])
    }
}

/// Says why it takes long, if it does.
pub async fn making_slot<T>(making: impl Future<Output = T>) -> T {
    let mut making = std::pin::pin!(making);
    if let Ok(made) = tokio::time::timeout(Duration::from_secs(10), &mut making).await {
        return made;
    }
    tracing::warn!(
        "PostgreSQL makes a slot only once the transactions that were writing have ended; to see them, run: \
         SELECT pid, xact_start, state FROM pg_stat_activity WHERE backend_xid IS NOT NULL ORDER BY xact_start"
    );
    making.await
}

#[async_trait]
impl Connection for Session {
    async fn facts(&self) -> Result<Facts> {
        let uses_iam_for_replication = self.facts.uses_iam_for_replication.filter(|_| self.connector.iam.is_some());
        Ok(Facts { uses_iam_for_replication, ..self.facts.clone() })
    }

    async fn identity(&self) -> Result<Identity> {
        let mut wire = Wire::open(&self.connector).await?;
        let row = wire.query("IDENTIFY_SYSTEM").await?;
        wire.close().await;
        let parse = || {
            Some(Identity {
                system: row.first()?.clone(),
                timeline: row.get(1)?.parse().ok()?,
                end: position(row.get(2)?)?,
            })
        };
        parse().context("the server does not identify itself; connect to PostgreSQL itself, and not to a pooler")
    }

    async fn fork(&self, current: u32, earlier: u32) -> Result<Option<i64>> {
        if current < earlier {
            return Ok(None);
        }
        let row = Wire::open(&self.connector).await?.query(&format!("TIMELINE_HISTORY {current}")).await?;
        let fork = |line: &str| position(line.strip_prefix(&format!("{earlier}\t"))?.split('\t').next()?);
        Ok(row.get(1).and_then(|history| history.lines().find_map(fork)))
    }

    async fn try_lock(&self, name: &str) -> Result<bool> {
        value(&self.client, "select pg_try_advisory_lock($1::int8)", &[&(xxh3_64(name.as_bytes()) as i64).to_string()])
            .await
    }

    async fn flushed(&self) -> Result<i64> {
        Ok(self.ends().await?[0])
    }

    /// A commit that did not wait for its flush has had it within three of the WAL writer's rounds.
    async fn end(&self) -> Result<i64> {
        let [mut flushed, written, delay] = self.ends().await?;
        let deadline = tokio::time::Instant::now() + Duration::from_millis(delay.unsigned_abs() * 7 / 2);
        while flushed < written && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
            flushed = self.ends().await?[0];
        }
        Ok(flushed)
    }

    async fn slot(&self, name: &str) -> Result<Option<Slot>> {
        self.json(SLOT, &[name]).await
    }

    async fn create_slot(&self, name: &str) -> Result<()> {
        let failover = if self.facts.version >= 170_000 && !self.facts.is_standby { ", failover => true" } else { "" };
        let query = format!("select lsn::text from pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
        making_slot(value::<String>(&self.client, &query, &[name])).await.map(drop)
    }

    async fn drop_slot(&self, name: &str) -> Result<()> {
        value::<String>(&self.client, "select pg_drop_replication_slot($1)::text", &[name]).await.map(drop)
    }

    async fn catalog(&self, publication: &str) -> Result<Catalog> {
        let json: String = value(&self.client, &Catalog::query(self.facts.version), &[publication]).await?;
        Catalog::parse(&json, &self.facts.user, self.ends().await?[1])
    }

    async fn create_publication(&self, name: &str) -> Result<()> {
        let generated = if self.facts.version >= 180_000 { ", publish_generated_columns = stored" } else { "" };
        let name = escape_identifier(name);
        self.execute(&format!("create publication {name} with (publish_via_partition_root = true{generated})")).await
    }

    async fn drop_publication(&self, name: &str) -> Result<()> {
        self.execute(&format!("drop publication if exists {}", escape_identifier(name))).await
    }

    async fn publish(&self, publication: &str, table: &Table, is_wanted: bool) -> Result<bool> {
        let (publication, verb) = (escape_identifier(publication), if is_wanted { "add" } else { "drop" });
        let statements = format!(
            "set local lock_timeout = '3s'; alter publication {publication} {verb} table only {}",
            table.sql_name()
        );
        match self.client.batch_execute(&statements).await {
            Err(error) if error.code().is_some_and(|code| code.code() == "55P03" || GONE.contains(&code.code())) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true).map_err(of_client),
        }
    }

    /// It is empty still, or it was made as it was attached and has only later rows.
    async fn came_empty(&self, leaf: &Leaf) -> Result<bool> {
        let query = format!(
            "select coalesce(bool_and(pg_relation_size(c.oid) = 0 or (i.xmin = t.xmin and not exists (
                 select from only {} as rows where age(rows.xmin) >= age(i.xmin)))), false)
             from pg_catalog.pg_class c join pg_catalog.pg_type t on t.oid = c.reltype
             join pg_catalog.pg_inherits i on i.inhrelid = c.oid where c.oid = {}",
            qualified(&leaf.schema, &leaf.name),
            leaf.id
        );
        value(&self.client, &query, &[])
            .await
            .or_else(|error| if has_code(&error, &GONE) { Ok(false) } else { Err(error) })
    }

    async fn snapshot(&self, is_exact: bool) -> Result<Box<dyn Snapshot>> {
        Ok(Box::new(Reading::new(self.connector.clone(), is_exact).await?))
    }

    async fn stream(
        &self,
        names: (&str, &str),
        from: i64,
        stored: watch::Receiver<i64>,
    ) -> Result<(Box<dyn Stream>, Box<dyn Hold>)> {
        replication::start(Wire::open(&self.connector).await?, names, from, stored).await
    }
}
