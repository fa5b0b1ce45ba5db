//! A database's tables as its catalog shows them, and what stands in the way of mirroring each. No I/O.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use postgres_protocol::escape::escape_identifier;
use serde::{Deserialize, Serialize};

use super::types::{TypeRow, Types};
use crate::model::Field;

/// What is remembered of a table. A stored format; see docs/internals/format.md.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    pub id: u32,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    /// The id of what puts it in the publication.
    pub membership: Option<u32>,
    pub filter: Option<String>,
    /// By their numbers. Empty if equal rows may be there many times.
    pub key: Vec<i16>,
    pub has_old_rows: bool,
    /// The greatest number that a column has had.
    pub last_number: i16,
    /// Those that are published.
    pub columns: Vec<Attribute>,
    /// Its partitions, or itself.
    pub leaves: Vec<Leaf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attribute {
    #[serde(flatten)]
    pub field: Field,
    pub type_id: u32,
    /// The transaction that last altered it.
    pub version: u32,
    /// An enum's, hashed, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub id: u32,
    pub schema: String,
    pub name: String,
    /// A rewrite or a truncate gives it another.
    pub file: u32,
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", escape_identifier(schema), escape_identifier(name))
}

impl Table {
    pub fn sql_name(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    /// As users write it.
    pub fn short_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }
}

#[derive(Clone, Deserialize)]
pub struct Publication {
    pub id: u32,
    pub is_owned: bool,
    pub uses_roots: bool,
    /// It has every kind of change.
    pub is_complete: bool,
    pub has_generated: bool,
}

#[derive(Clone)]
pub struct Found {
    pub table: Table,
    /// If the user does not own it: who does, and the user, both quoted.
    pub other_owner: Option<(String, String)>,
    /// Why it cannot be mirrored, with the cure.
    pub obstacle: Option<String>,
    /// As that, for a right that the user lacks.
    pub missing_right: Option<String>,
    /// Its generated columns that the log does not have.
    pub absent: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Catalog {
    pub publication: Option<Publication>,
    pub tables: Vec<Found>,
    /// The first transaction that had not begun when it was read, and those that were open.
    pub unseen: (u32, Vec<u32>),
    /// A position that every commit which it shows is before.
    pub end: i64,
}

#[derive(Deserialize)]
struct Answer {
    snapshot: String,
    money_scale: u8,
    version: u32,
    publication: Option<Publication>,
    types: Option<BTreeMap<u32, TypeRow>>,
    tables: Option<Vec<TableRow>>,
}

#[derive(Deserialize)]
struct TableRow {
    id: u32,
    schema: String,
    name: String,
    is_partitioned: bool,
    is_partition: bool,
    last_number: i16,
    identity: char,
    membership: Option<u32>,
    listed_columns: Option<Vec<i16>>,
    filter: Option<String>,
    other_owner: Option<String>,
    is_readable: Option<bool>,
    hides_rows: bool,
    keys: Vec<KeyRow>,
    leaves: Vec<LeafRow>,
    columns: Vec<ColumnRow>,
}

#[derive(Deserialize)]
struct LeafRow {
    #[serde(flatten)]
    leaf: Leaf,
    identity: char,
    keys: Vec<KeyRow>,
    is_logged: bool,
    is_readable: Option<bool>,
    hides_rows: bool,
}

#[derive(Deserialize)]
struct KeyRow {
    is_primary: bool,
    is_identity: bool,
    columns: Vec<String>,
}

#[derive(Deserialize)]
struct ColumnRow {
    number: i16,
    name: String,
    type_id: u32,
    modifier: i32,
    /// Empty, or `s` for stored and `v` for virtual.
    generated: String,
    version: u32,
    missing: Option<String>,
}

const FULL: char = 'f';

/// The columns that a delete carries, unless it carries all or none.
fn identity_of(identity: char, keys: &[KeyRow]) -> Option<&[String]> {
    let is_it = |key: &&KeyRow| (identity == 'd' && key.is_primary) || (identity == 'i' && key.is_identity);
    keys.iter().find(is_it).map(|key| &key.columns[..])
}

impl Catalog {
    pub fn query(version: u32) -> String {
        let since = |least: u32, new: &'static str, old: &'static str| if version >= least { new } else { old };
        let schema = "(select oid from pg_catalog.pg_publication_namespace \
                      where pnnspid = relnamespace and pnpubid = (select oid from publication))";
        include_str!("catalog.sql")
            .replace("{columns}", since(150_000, "r.prattrs::int2[]", "null::int2[]"))
            .replace("{filter}", since(150_000, "pg_get_expr(r.prqual, r.prrelid)", "null::text"))
            .replace("{schema}", since(150_000, schema, "null"))
            .replace("{generated}", since(180_000, "pubgencols = 's'", "false"))
    }

    /// From the query's answer, for this user.
    pub fn parse(json: &str, user: &str, end: i64) -> Result<Self> {
        let answer: Answer = serde_json::from_str(json).context("PostgreSQL's catalog is not as expected")?;
        let (types, rows) =
            (Types::new(answer.types.unwrap_or_default(), answer.money_scale), answer.tables.unwrap_or_default());
        // A publication that is still to be made will have them where it can.
        let has_generated = answer.publication.as_ref().map_or(answer.version >= 180_000, |it| it.has_generated);
        let published = rows.iter().filter(|row| row.is_partitioned && row.membership.is_some());
        let covered: foldhash::HashSet<_> = published.flat_map(|row| &row.leaves).map(|it| it.leaf.id).collect();
        let own = rows.iter().filter(|row| !row.is_partition || !covered.contains(&row.id));
        let tables = own.map(|row| row.found(&types, has_generated, answer.version, user)).collect();
        let mut numbers =
            answer.snapshot.split([':', ',']).filter_map(|xid| Some(xid.parse::<u64>().ok()? as u32)).skip(1);
        let unseen = (numbers.next().unwrap_or(0), numbers.collect());
        Ok(Self { publication: answer.publication, tables, unseen, end })
    }

    /// Whether it shows what a committed transaction has done.
    pub fn shows(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.unseen.0) as i32) < 0 && !self.unseen.1.contains(&xid)
    }
}

impl TableRow {
    fn found(&self, types: &Types, has_generated: bool, version: u32, user: &str) -> Found {
        let is_published = |column: &&ColumnRow| match &self.listed_columns {
            Some(listed) => listed.contains(&column.number),
            None => column.generated.is_empty() || (column.generated == "s" && has_generated),
        };
        let attribute = |column: &ColumnRow| {
            let (kind, labels) = types.resolve(column.type_id, column.modifier);
            let (name, number, default) = (column.name.clone(), column.number, column.missing.clone());
            let field = Field { name, number, kind, default, former_names: Vec::new() };
            Attribute { field, type_id: column.type_id, version: column.version, labels }
        };
        let columns = Vec::from_iter(self.columns.iter().filter(is_published).map(attribute));
        let absent = self.columns.iter().filter(|column| !column.generated.is_empty() && !is_published(column));
        let absent = Vec::from_iter(absent.map(|column| column.name.clone()));

        // Partitions that are still to be made will have the primary key.
        let has_old_rows = self.leaves.iter().all(|leaf| leaf.identity == FULL) && !self.leaves.is_empty();
        let is_carried = |key: &&[String]| {
            self.leaves.iter().all(|leaf| {
                let carried = identity_of(leaf.identity, &leaf.keys);
                leaf.identity == FULL || carried.is_some_and(|carried| key.iter().all(|name| carried.contains(name)))
            })
        };
        let numbers = |key: &[String]| {
            let number = |name: &String| Some(columns.iter().find(|it| it.field.name == *name)?.field.number);
            key.iter().map(number).collect::<Option<Vec<_>>>()
        };
        let keys = [identity_of('d', &self.keys), identity_of('i', &self.keys)];
        let key = keys.into_iter().flatten().filter(is_carried).find_map(numbers);

        let name = qualified(&self.schema, &self.name);
        let sql_name = |leaf: &LeafRow| qualified(&leaf.leaf.schema, &leaf.leaf.name);
        let lacks_identity =
            |leaf: &&LeafRow| leaf.identity != FULL && identity_of(leaf.identity, &leaf.keys).is_none();

        let has_absent_identity = |leaf: &LeafRow| {
            let carried = identity_of(leaf.identity, &leaf.keys).unwrap_or_default();
            absent.iter().any(|name| carried.contains(name) || (leaf.identity == FULL && version >= 180_000))
        };
        let obstacle = if let Some(leaf) = self.leaves.iter().find(|leaf| !leaf.is_logged) {
            Some(format!(
                "{0} is unlogged or foreign, so no change of it is in the log; run: ALTER TABLE {0} SET LOGGED",
                sql_name(leaf)
            ))
        } else if let Some(leaf) = self.leaves.iter().find(lacks_identity) {
            Some(format!(
                "{0} has no replica identity, so its updates and deletes would fail if it were published; give it a primary \
                 key that is not deferrable, or run: ALTER TABLE {0} REPLICA IDENTITY FULL",
                sql_name(leaf)
            ))
        } else if self.leaves.iter().any(has_absent_identity) {
            Some(format!(
                "its replica identity has a generated column that is not published, of {absent:?}; give it a primary key of other columns, and run: ALTER TABLE {name} REPLICA IDENTITY DEFAULT"
            ))
        } else if key.is_none() && !has_old_rows && (!self.leaves.is_empty() || self.identity != FULL) {
            Some("it has no key that the deletes of all its partitions carry; give it a primary key, or each partition REPLICA IDENTITY FULL".to_owned())
        } else {
            columns.is_empty().then(|| "it has no columns".to_owned())
        };
        let (user, schema) = (escape_identifier(user), escape_identifier(&self.schema));
        let unreadable = self.leaves.iter().find(|leaf| leaf.is_readable == Some(false)).map(sql_name);
        let missing_right = match unreadable.or((self.is_readable == Some(false)).then_some(name)) {
            Some(table) => Some(format!(
                "it cannot be read; run: GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {table} TO {user}"
            )),
            None => (self.hides_rows || self.leaves.iter().any(|leaf| leaf.hides_rows))
                .then(|| format!("row security would hide rows from its copy; run: ALTER ROLE {user} BYPASSRLS")),
        };
        let table = Table {
            id: self.id,
            schema: self.schema.clone(),
            name: self.name.clone(),
            is_partitioned: self.is_partitioned,
            membership: self.membership,
            filter: self.filter.clone(),
            has_old_rows: has_old_rows || (key.is_none() && self.leaves.is_empty()),
            key: key.unwrap_or_default(),
            last_number: self.last_number,
            columns,
            leaves: self.leaves.iter().map(|leaf| leaf.leaf.clone()).collect(),
        };
        let other_owner = self.other_owner.as_ref().map(|owner| (escape_identifier(owner), user));
        Found { table, other_owner, obstacle, missing_right, absent }
    }
}
