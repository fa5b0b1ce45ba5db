//! How far a mirror is behind its database, as of its pipeline's last commit.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::cli::Session;
use crate::delta::Table;
use crate::model::{Engine, Timestamp};

use crate::source::database::{Cursor, load_catalog};

#[derive(Serialize)]
pub struct Database {
    pub position: String,
    /// All that the database had committed by then has landed, but for the tables that are being copied.
    pub complete_as_of: Timestamp,
    pub lag_seconds: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retained_wal_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oplog_left_seconds: Option<u64>,
    pub tables: usize,
    pub tables_to_copy: usize,
    pub left_out: BTreeMap<String, String>,
}

/// What the catalogs of all databases have.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Catalog {
    slot: Option<String>,
    tables: Vec<Mirrored>,
    left_out: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Mirrored {
    copy: serde_json::Value,
}

/// `None` unless the pipeline reads a database.
pub async fn of(table: &Table, pipeline: &str, session: &Session) -> Result<Option<Database>> {
    let (pipeline, now) = (pipeline.into(), session.world.now());
    let own = Cursor::of(table.positions(), &pipeline);
    if own.log == 0 {
        return Ok(None);
    }
    let is_root = table.store().head(&crate::delta::catalog_path(own.catalog)).await?.is_some();
    // One of many tables has only the position of its last change, so the root speaks for it.
    let root = if is_root { None } else { super::root_of(table.store(), session).await.map(|(_, root)| root) };
    let Some(root) = root.as_ref().or(is_root.then_some(table)) else { return Ok(None) };
    let cursor = Cursor::of(root.positions(), &pipeline);
    let Some(Catalog { slot, tables, left_out }) = load_catalog(root.store(), &cursor).await? else { return Ok(None) };
    let (lag_seconds, retained) = (now.since(cursor.time).as_secs(), u64::try_from(cursor.retained).ok());
    Ok(Some(Database {
        position: if slot.is_some() { Engine::Postgres } else { Engine::Mongo }.spell(cursor.place.position),
        complete_as_of: cursor.time,
        lag_seconds,
        retained_wal_bytes: retained.filter(|_| slot.is_some()),
        oplog_left_seconds: retained
            .filter(|window| slot.is_none() && *window > 0)
            .map(|it| it.saturating_sub(lag_seconds)),
        slot,
        tables: tables.len(),
        tables_to_copy: tables.iter().filter(|table| table.copy != "done").count(),
        left_out,
    }))
}
