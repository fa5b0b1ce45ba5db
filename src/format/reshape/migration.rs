//! Gives stored rows the columns that their database table now has. Types stay as they are.

use anyhow::{Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray, UInt32Array, new_null_array};
use arrow_select::take::take;

use super::batch;
use crate::format::postgres::{Datum, column_of};
use crate::format::rows::{Certainty, Extras, Rows};
use crate::json::{Object, members, quote};
use crate::model::{Column, Field, Keying, Partition, ROW_HASH, Relation, Type, fold_name};
use crate::schema::{RESCUED, SchemaChanges, SchemaSettings, Target, free_name};

#[derive(Clone)]
enum Values {
    /// Those of the old column with this index.
    Kept(usize),
    /// This one for all rows.
    Filled(ArrayRef),
}

#[derive(Clone)]
pub struct Migration {
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    pub keying: Keying,
    /// In words. If there are none, no file need change.
    pub changes: Vec<String>,
    /// Columns go, and nothing else changes.
    pub only_drops: bool,
    values: Vec<Values>,
    /// The old name of each column that does not keep its own, with the new one if its values stay.
    renamed: Vec<(String, Option<String>)>,
    /// The members of `_rescued_data` for the defaults that their columns cannot hold.
    rescued: Vec<(String, Vec<u8>)>,
}

/// A column's default as one row, and as rescued JSON if it does not fit.
fn default_of(field: &Field, column: &Column) -> Result<(ArrayRef, Option<String>)> {
    let settings = SchemaSettings { changes: SchemaChanges::Add, ..SchemaSettings::default() };
    let target = Target::new(settings, &[column.clone(), Column::new(RESCUED, Type::String)], Vec::new())?;
    let (mut rows, fields) = (Rows::new(&target, Certainty::Inferred, 1), std::slice::from_ref(field));
    let datum = field.default.as_ref().map_or(Datum::Null, |text| Datum::Text(text.as_bytes()));
    rows.push_tuple(fields, &[Some(0)], [datum].into_iter(), &Extras::default())
        .map_err(|why| anyhow!("the default of {:?} cannot be stored: {why:?}", field.name))?;
    let row = rows.finish()?.0;
    Ok((row.column(0).clone(), row.column(1).as_string::<i32>().iter().next().flatten().map(str::to_owned)))
}

impl Migration {
    /// From a table's columns and keying to those of the relation, whose `key` is given. A new field that has no
    /// default gets its column with its first rows, and one that `is_left_out` gets none. One that `is_hashed` is only
    /// renamed or dropped.
    pub fn new(
        (stored, partitions, keying): (&[Column], &[Partition], &Keying),
        (relation, key): (&Relation, &[String]),
        is_left_out: impl Fn(&str) -> bool,
        is_hashed: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let is_same_table = keying.relation == Some(relation.id);
        let successor = |name: &str, number: i16| {
            relation.fields.iter().find(|field| if is_same_table { field.number == number } else { field.name == name })
        };
        let mut this = Self {
            columns: Vec::new(),
            partitions: partitions.to_vec(),
            keying: Keying {
                key: key.to_vec(),
                relation: Some(relation.id),
                seen: Some(relation.seen),
                ..keying.clone()
            },
            changes: Vec::new(),
            only_drops: true,
            values: Vec::new(),
            renamed: Vec::new(),
            rescued: Vec::new(),
        };
        this.keying.numbers = relation.fields.iter().map(|field| (field.name.clone(), field.number)).collect();
        let (mut moving, mut cleared) = (Vec::new(), Vec::new());
        for (index, column) in stored.iter().enumerate() {
            let known = keying.numbers.get_key_value(column.field()).filter(|_| !is_left_out(column.field()));
            let is_stale_hash = column.name == ROW_HASH && keying.is_keyless() && key != [ROW_HASH];
            let is_partitioning = |it: &Partition| {
                it.column == column.name || it.derivation.as_ref().is_some_and(|from| from.of[0] == column.name)
            };
            match known.map(|(name, number)| (name, successor(name, *number))) {
                Some((name, Some(field))) if field.name != *name => moving.push((this.columns.len(), field)),
                Some((_, None)) if partitions.iter().any(is_partitioning) => cleared.push(this.columns.len()),
                gone if is_stale_hash || matches!(gone, Some((_, None))) => {
                    this.changes.push(format!("drop {}", column.name));
                    this.renamed.push((column.name.clone(), None));
                    continue;
                }
                _ => {}
            }
            this.columns.push(column.clone());
            this.values.push(Values::Kept(index));
        }
        this.rename(&moving);
        for index in cleared {
            let column = &this.columns[index];
            this.values[index] = Values::Filled(new_null_array(column.arrow_field().data_type(), 1));
            this.changes.push(format!("clear {}", column.name));
            this.renamed.push((column.name.clone(), None));
        }
        let is_new = |field: &&Field| is_same_table && keying.numbers.values().all(|number| *number != field.number);
        for field in relation.fields.iter().filter(|field| !is_left_out(&field.name) && !is_hashed(&field.name)) {
            let has_default = is_new(&field) && field.default.is_some();
            if has_default || (key.contains(&field.name) && Column::find(&this.columns, &field.name).is_none()) {
                this.fill(field, has_default)?;
            }
        }
        if key == [ROW_HASH] && Column::find(&this.columns, ROW_HASH).is_none() {
            this.add_empty(Column::new(ROW_HASH, Type::String));
        }
        if !this.rescued.is_empty() && Column::find(&this.columns, RESCUED).is_none() {
            this.add_empty(Column::new(RESCUED, Type::String));
        }
        let is_in_use = |name: &String| relation.fields.iter().any(|field| fold_name(&field.name) == fold_name(name));
        for column in this.columns.iter_mut().filter(|it| it.notes.former_names.iter().any(is_in_use)) {
            column.notes_mut().former_names.retain(|name| !is_in_use(name));
        }
        Ok(this)
    }

    /// All give up their names first, since two may swap theirs.
    fn rename(&mut self, moving: &[(usize, &Field)]) {
        let old = Vec::from_iter(moving.iter().map(|(index, _)| std::mem::take(&mut self.columns[*index].name)));
        let paths = self.partitions.iter_mut().flat_map(|it| {
            [&mut it.column].into_iter().chain(it.derivation.as_mut().and_then(|from| from.of.first_mut()))
        });
        let mut paths = Vec::from_iter(paths.map(|name| (old.iter().position(|old| old == name), name)));
        for (place, ((index, field), old)) in moving.iter().zip(&old).enumerate() {
            let name = free_name(&field.name, self.columns.iter());
            let column = &mut self.columns[*index];
            column.name.clone_from(&name);
            column.notes_mut().field = Some(field.name.clone()).filter(|field| *field != name);
            column.notes_mut().former_names.push(old.clone());
            paths.iter_mut().filter(|(of, _)| *of == Some(place)).for_each(|(_, path)| path.clone_from(&name));
            self.changes.push(format!("rename {old} to {name}"));
            self.renamed.push((old.clone(), Some(name)));
            self.only_drops = false;
        }
    }

    fn add_empty(&mut self, column: Column) {
        self.values.push(Values::Filled(new_null_array(column.arrow_field().data_type(), 1)));
        self.columns.push(column);
        self.only_drops = false;
    }

    fn fill(&mut self, field: &Field, has_default: bool) -> Result<()> {
        let index = self.columns.iter().position(|column| column.field() == field.name).unwrap_or_else(|| {
            let mut column =
                Column::for_field(&field.name, free_name(&field.name, self.columns.iter()), column_of(field).kind);
            column.visit(&mut |column| column.notes_mut().is_typed = true);
            self.add_empty(column);
            self.columns.len() - 1
        });
        if has_default {
            let (value, rescued) = default_of(field, &self.columns[index])?;
            let rescued = rescued.iter().flat_map(|json| members(json.as_bytes()).unwrap_or_default());
            self.rescued.extend(rescued.map(|member| (member.name.into_owned(), member.value.to_vec())));
            self.changes.push(format!("fill {} with its default", self.columns[index].name));
            (self.values[index], self.only_drops) = (Values::Filled(value), false);
        }
        Ok(())
    }

    pub(super) fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let zeros = UInt32Array::from(vec![0; rows.num_rows()]);
        let values = |(values, column): (&Values, &Column)| {
            let values = match values {
                Values::Kept(index) => rows.column(*index).clone(),
                Values::Filled(value) => take(value, &zeros, None)?,
            };
            anyhow::Ok(match values.as_string_opt::<i32>().filter(|_| column.name == RESCUED) {
                Some(all) => std::sync::Arc::new(StringArray::from_iter(all.iter().map(|json| self.rescued(json)))),
                None => values,
            })
        };
        batch(&self.columns, self.values.iter().zip(&self.columns).map(values).collect::<Result<_>>()?, rows.num_rows())
    }

    /// A row's rescued values, under their columns' new names.
    fn rescued(&self, json: Option<&str>) -> Option<String> {
        let mut object = None::<Object>;
        for member in json.and_then(|json| members(json.as_bytes()).ok()).unwrap_or_default() {
            let (column, rest) = member.name.split_at(member.name.find(['.', '[']).unwrap_or(member.name.len()));
            let name =
                self.renamed.iter().find(|(old, _)| old == column).map_or(Some(column), |(_, new)| new.as_deref());
            if let Some(name) = name {
                object.get_or_insert_default().push(&quote(&format!("{name}{rest}")), member.value);
            }
        }
        self.rescued.iter().for_each(|(path, value)| object.get_or_insert_default().push(&quote(path), value));
        object.map(|object| String::from_utf8_lossy(&object.finish()).into_owned())
    }
}
