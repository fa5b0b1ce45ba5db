//! A database that makes random transactions, and logs them as `pgoutput` would send them.

use std::collections::BTreeMap;
use std::sync::Weak;

use bytes::BufMut;
use serde_json::Value;

use crate::format::postgres::{Datum, Images};
use crate::model::{Field, FieldType, Scalar};
use crate::runtime::World;
use crate::source::postgres::catalog::{Attribute, Leaf, Table};

pub const BLOCKS: u32 = 5;
const SLOTS_A_BLOCK: u32 = 4;
const KEYS: u64 = 14;
const TYPE: u32 = 25;
/// The numbers of the key's column, and of one whose unchanged values are left out.
const KEY: i16 = 1;
const LARGE: i16 = 2;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// By its columns' numbers.
pub type Row = BTreeMap<i16, String>;

#[derive(Clone)]
pub struct Heap {
    pub table: Table,
    /// By their slots. An update moves a row to any other.
    pub rows: BTreeMap<u32, Row>,
}

pub struct Transaction {
    pub commit: i64,
    pub xid: u32,
    /// Each with its table's id, and the message that describes that table then.
    pub changes: Vec<(u32, Vec<u8>, Vec<u8>)>,
}

pub struct Model {
    world: World,
    pub tables: BTreeMap<u32, Heap>,
    pub log: Vec<Transaction>,
    pub end: i64,
    /// Ids of tables, files, transactions and values all come from this.
    pub last_id: u32,
    pub has_publication: bool,
    /// What has been confirmed to the slot, if there is one.
    pub confirmed: Option<i64>,
    pub lock: Weak<()>,
    has_many: bool,
}

fn attribute(name: &str, number: i16, default: Option<String>) -> Attribute {
    let kind = FieldType { scalar: Scalar::Text, delimiter: None };
    let field = Field { name: name.to_owned(), number, kind, default, former_names: Vec::new() };
    Attribute { field, type_id: TYPE, version: 0, labels: Vec::new() }
}

impl Heap {
    pub fn values<'a>(&'a self, row: &'a Row) -> impl ExactSizeIterator<Item = (i16, Option<&'a String>)> {
        self.table.columns.iter().map(|column| (column.field.number, row.get(&column.field.number)))
    }

    pub fn in_blocks(&self, start: u32, end: Option<u32>) -> impl Iterator<Item = &Row> {
        self.rows.range(start * SLOTS_A_BLOCK..end.map_or(u32::MAX, |end| end * SLOTS_A_BLOCK)).map(|(_, row)| row)
    }

    pub fn spelled(&self) -> Vec<String> {
        let spell = |row: &Row| {
            let names = self.table.columns.iter().map(|column| &column.field.name);
            serde_json::to_string(&BTreeMap::from_iter(
                names.zip(self.values(row).map(|(_, it)| Value::from(it.cloned()))),
            ))
        };
        self.rows.values().map(|row| spell(row).unwrap()).collect()
    }

    fn described(&self) -> Vec<u8> {
        // In place of its name, which is not read: a column that is dropped and added again has it sent again too.
        let name = self.table.last_number.to_string();
        let mut message = [b"R", &self.table.id.to_be_bytes()[..], b"\0", name.as_bytes(), b"\0d"].concat();
        message.put_u16(self.table.columns.len() as u16);
        for column in &self.table.columns {
            message.extend([b"\0", column.field.name.as_bytes(), b"\0", &TYPE.to_be_bytes(), &[0xFF; 4]].concat());
        }
        message
    }

    fn logged(&self, old: Option<&Row>, new: Option<&Row>) -> Vec<u8> {
        let tag = if old.is_none() {
            b"I"
        } else if new.is_some() {
            b"U"
        } else {
            b"D"
        };
        let (mut message, is_full) = ([tag, &self.table.id.to_be_bytes()[..]].concat(), self.table.key.is_empty());
        fn datum(value: Option<&String>) -> Datum<'_> {
            value.map_or(Datum::Null, |text| Datum::Text(text.as_bytes()))
        }
        if let Some(old) = old.filter(|old| is_full || new.is_none_or(|new| new[&KEY] != old[&KEY])) {
            let sent = self.values(old).map(|(number, value)| datum(value.filter(|_| is_full || number == KEY)));
            Images::write(false, sent, &mut message);
        }
        if let Some(new) = new {
            let is_unchanged = |number| number == LARGE && old.is_some_and(|old| old[&LARGE] == new[&LARGE]);
            let sent = self
                .values(new)
                .map(|(number, value)| if is_unchanged(number) { Datum::Unchanged } else { datum(value) });
            Images::write(true, sent, &mut message);
        }
        message
    }
}

impl Model {
    pub fn new(world: World, has_many: bool) -> Self {
        let (tables, log, lock) = Default::default();
        let mut model =
            Self { world, tables, log, end: 800, last_id: 0, has_publication: false, confirmed: None, lock, has_many };
        (0..if has_many { 2 } else { 1 }).for_each(|number| model.create(format!("t{number}")));
        (0..8).for_each(|_| model.transact(false));
        model
    }

    pub fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn pick(&self, count: usize) -> usize {
        self.world.random() as usize % count
    }

    fn create(&mut self, name: String) {
        let (id, is_keyed, schema) = (self.new_id(), self.pick(4) > 0, "public".to_owned());
        self.tables.retain(|_, heap| heap.table.name != name);
        let table = Table {
            id,
            leaves: vec![Leaf { id, schema: schema.clone(), name: name.clone(), file: id }],
            schema,
            name,
            is_partitioned: false,
            membership: None,
            filter: None,
            key: Vec::from_iter(is_keyed.then_some(KEY)),
            has_old_rows: !is_keyed,
            last_number: 3,
            columns: vec![attribute("id", KEY, None), attribute("large", LARGE, None), attribute("a", 3, None)],
        };
        self.tables.insert(id, Heap { table, rows: BTreeMap::new() });
    }

    pub fn transact(&mut self, migrates: bool) {
        let mut changes = Vec::new();
        for _ in 0..1 + self.pick(6) {
            let id = *self.tables.keys().nth(self.pick(self.tables.len())).unwrap();
            let mut heap = self.tables.remove(&id).unwrap();
            let message = if migrates && self.pick(12) == 0 { self.migrate(&mut heap) } else { self.change(&mut heap) };
            let message = message.filter(|_| heap.table.membership.is_some());
            changes.extend(message.map(|message| (id, heap.described(), message)));
            self.tables.insert(id, heap);
        }
        if migrates && self.pick(25) == 0 {
            self.create(format!("t{}", if self.has_many { self.pick(3) } else { 0 }));
        }
        // The next commit may start just where this one ends.
        let (commit, xid) = (self.end + 8 * self.pick(2) as i64, self.new_id());
        self.end = commit + 8;
        self.log.push(Transaction { commit, xid, changes });
    }

    fn change(&mut self, heap: &mut Heap) -> Option<Vec<u8>> {
        let (slots, key) = ((BLOCKS * SLOTS_A_BLOCK) as usize, (self.world.random() % KEYS).to_string());
        let is_free = heap.table.key.is_empty() || heap.rows.values().all(|row| row[&KEY] != key);
        let slot = (self.pick(slots) as u32..).find(|slot| !heap.rows.contains_key(slot))?;
        let (value, kind) =
            (if heap.table.key.is_empty() { self.pick(2) as u32 } else { self.new_id() }.to_string(), self.pick(9));
        if kind < 3 || heap.rows.is_empty() {
            let row = heap
                .table
                .columns
                .iter()
                .map(|column| (column.field.number, value.clone()))
                .chain([(KEY, key)])
                .collect();
            return is_free.then(|| (heap.logged(None, Some(&row)), heap.rows.insert(slot, row)).0);
        }
        let taken = *heap.rows.keys().nth(self.pick(heap.rows.len()))?;
        let old = heap.rows.remove(&taken)?;
        let mut new = old.clone();
        match kind {
            3 => return Some(heap.logged(Some(&old), None)),
            4..7 if is_free => new.insert(KEY, key),
            _ => new.insert(heap.table.columns[1 + self.pick(heap.table.columns.len() - 1)].field.number, value),
        };
        Some((heap.logged(Some(&old), Some(&new)), heap.rows.insert(slot, new)).0)
    }

    fn migrate(&mut self, heap: &mut Heap) -> Option<Vec<u8>> {
        let (Heap { table, rows }, id, name) = (heap, self.new_id(), NAMES[self.pick(NAMES.len())]);
        let is_free = table.columns.iter().all(|column| column.field.name != name);
        let some = Some(self.pick(table.columns.len())).filter(|index| *index > 1);
        match (self.pick(8), some) {
            (0..3, _) if is_free => {
                let default = (self.pick(3) > 0).then(|| format!("default {id}"));
                table.last_number += 1;
                rows.values_mut().for_each(|row| row.extend(default.clone().map(|it| (table.last_number, it))));
                table.columns.push(attribute(name, table.last_number, default));
            }
            (3..5, Some(index)) if is_free => table.columns[index].field.name = name.to_owned(),
            (5, Some(index)) => drop(table.columns.remove(index)),
            // A rewrite, which forgets the defaults and packs the rows.
            (6, _) => {
                table.leaves[0].file = id;
                table.columns.iter_mut().for_each(|column| column.field.default = None);
                *rows = (0..).zip(std::mem::take(rows).into_values()).collect();
            }
            (7, _) => {
                table.leaves[0].file = id;
                rows.clear();
                return Some([b"T\0\0\0\x01\0", &table.id.to_be_bytes()[..]].concat());
            }
            _ => {}
        }
        None
    }
}
