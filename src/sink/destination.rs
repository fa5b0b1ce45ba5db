//! What decoding must know of a table, and whether the options fit it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::index::KeyIndex;
use super::writer::{Role, TableWriter};
use crate::delta::Definition;
use crate::format::{Cdc, Destination, Options};
use crate::model::{Column, Partition, Style, fold_name, fold_names};
use crate::schema::{SchemaChanges, Target};

impl TableWriter {
    /// The table as it is with this definition. Fails if that and the options cannot go together.
    pub fn destination(&self, basis: Option<&Arc<Definition>>) -> Result<Destination> {
        let (config, layout) = (&self.options, basis.filter(|basis| !basis.is_blank() && self.role != Role::Root));
        basis.map(|table| self.hashed(table)).transpose().with_context(|| self.refusal())?;
        let is_ours = layout.is_none_or(|definition| definition.is_ours());
        let partitions = match layout {
            Some(definition) => self.check_key(definition).and_then(|()| self.partitions(definition)),
            None => Ok(config.partition_by.clone()),
        };
        Ok(Destination {
            options: self.decode_options(basis),
            changes: config.schema_changes.unwrap_or(if is_ours {
                SchemaChanges::Follow
            } else {
                SchemaChanges::Ignore
            }),
            columns: layout.map(|definition| definition.columns.clone()).unwrap_or_default(),
            partitions: partitions.with_context(|| self.refusal())?,
            keying: basis.map(|definition| definition.keying.clone()).unwrap_or_default(),
            is_ours,
            shares_options: self.role != Role::Only,
            latest_arrival: KeyIndex::latest_arrival(&self.table),
        })
    }

    /// A blank table keeps the types that it was given, for a redrive that does not repeat them.
    fn decode_options(&self, basis: Option<&Arc<Definition>>) -> Arc<Options> {
        let mut options = self.options.decode.clone();
        let blank = basis.filter(|basis| basis.is_blank() && basis.keying.relation.is_none());
        for column in blank.iter().flat_map(|blank| &blank.columns).filter(|column| !column.name.starts_with('_')) {
            if Column::find(&options.schema, &column.name).is_none() {
                Arc::make_mut(&mut options).schema.push(column.clone());
            }
        }
        options
    }

    pub fn refusal(&self) -> String {
        format!("cannot write to {}", self.table.name())
    }

    /// The columns to append into, before any record has been seen.
    pub fn target(&self, basis: Option<&Arc<Definition>>) -> Result<Target> {
        self.destination(basis)?.target().with_context(|| self.refusal())
    }

    fn check_key(&self, definition: &Definition) -> Result<()> {
        let (options, keying) = (&self.options.decode, &definition.keying);
        if !options.is_keyed() {
            let option = if keying.style == Some(Style::Rows) { "--key" } else { "--cdc debezium" };
            ensure!(
                keying.key.is_empty(),
                "it has one row for each {:?}, and appending would double them; pass {option}",
                keying.key
            );
            return Ok(());
        }
        ensure!(
            options.cdc != Cdc::Off || matches!(keying.style, None | Some(Style::Rows)),
            "it mirrors a database; pass --cdc debezium"
        );
        definition.check_upsertable()?;
        for rename in &options.renames {
            let [old, new] = [&rename.old.concat(), &rename.new].map(|name| Column::find(&definition.columns, name));
            ensure!(
                old.is_none()
                    || old == new
                    || new.is_none_or(|new| !keying.key.contains(&definition.columns[new].name)),
                "{:?} is in its key, so --rename cannot merge another column into it; choose another name",
                rename.new
            );
        }
        if self.role == Role::Only && !options.key.is_empty() {
            let renamed = |name: &String| {
                let rename = options.renames.iter().find(|rename| fold_name(&rename.new) == fold_name(name));
                match Column::named(&definition.columns, name) {
                    Some(column) => column.name.clone(),
                    None => rename.map_or_else(|| name.clone(), |rename| rename.old.concat()),
                }
            };
            let key = Vec::from_iter(options.key.iter().map(renamed));
            ensure!(
                keying.key.is_empty() || fold_names(&keying.key) == fold_names(&key),
                "its key is {:?}, and --key says otherwise; match it, or use a new table",
                keying.key
            );
            if let Some(name) = key.iter().find(|name| Column::find(&definition.columns, name).is_none()) {
                bail!("the key's column {name:?} is not in the table; check --key");
            }
        }
        Ok(())
    }

    /// An existing table's partitioning, with any derivations that the user gives for it.
    fn partitions(&self, definition: &Definition) -> Result<Vec<Partition>> {
        let (mut partitions, wanted) = (definition.partitions.clone(), &self.options.partition_by);
        let column = |partition: &Partition| Column::find(&definition.columns, &partition.column);
        let agree = |(has, wanted): (&Partition, &Partition)| {
            column(has) == column(wanted)
                && (wanted.derivation.is_none() || has.derivation.is_none() || has.derivation == wanted.derivation)
        };
        if partitions.len() == wanted.len() && partitions.iter().zip(wanted).all(agree) {
            for (partition, wanted) in partitions.iter_mut().zip(wanted) {
                partition.derivation = partition.derivation.take().or_else(|| wanted.derivation.clone());
            }
        } else if !wanted.is_empty() && self.role == Role::Only && !definition.was_partitioned_by(wanted)? {
            let names: Vec<_> = partitions.iter().map(|partition| partition.column.as_str()).collect();
            bail!(
                "its partition columns are {names:?}, and --partition-by says otherwise; leave the option out, or change them with `alluvium rewrite --partition-by`"
            );
        }
        Ok(partitions)
    }
}
