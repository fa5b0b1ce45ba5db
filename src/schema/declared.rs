//! What the user says of a table's columns: `--schema` and `--rename`.

use anyhow::{Result, bail, ensure};

use crate::model::{Column, Type, column_name, fold_name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rename {
    pub old: Vec<String>,
    pub new: String,
}

impl Rename {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (old, new) = text.split_once('=').ok_or("write OLD=NEW, such as price=unit_price or user.mail=email")?;
        let [old, mut new] = [old, new].map(|path| Vec::from_iter(path.split('.').map(|name| name.trim().to_owned())));
        let name = new.pop().unwrap_or_default();
        if name.is_empty() || old.iter().any(String::is_empty) || old.last() == Some(&name) {
            return Err("write OLD=NEW, with two different names".to_owned());
        }
        if !new.is_empty() && new != old[..old.len() - 1] {
            return Err("a field stays in its struct, so write only its new name after the =".to_owned());
        }
        Ok(Self { old, new: column_name(&name) })
    }

    /// Has the column want its new name. False if there is none with either name.
    pub fn apply(&self, columns: &mut [Column]) -> bool {
        let (old, new) = (
            &self.old[self.old.len() - 1],
            [&self.old[..self.old.len() - 1], std::slice::from_ref(&self.new)].concat(),
        );
        let is_old = |name: &String| fold_name(name) == fold_name(old);
        if let Some(renamed) = Column::at(columns, &new)
            && renamed.name == self.new
            && renamed.notes.former_names.iter().any(is_old)
        {
            return true;
        }
        if let Some(column) = Column::at_mut(columns, &self.old) {
            column.notes_mut().wanted_name = Some(self.new.clone()).filter(|new| *new != column.name);
        } else if let Some(column) = Column::at_mut(columns, &new) {
            column.notes_mut().former_names.push(column_name(old));
        } else {
            return false;
        }
        true
    }

    /// The column that is to come, if it is at the top level.
    pub fn expected(&self) -> Option<Column> {
        let [old] = &self.old[..] else { return None };
        let mut column = Column::new(&self.new, Type::Void);
        column.notes_mut().former_names.push(column_name(old));
        Some(column)
    }
}

/// Adds what `--schema` names to the table's columns. If `retypes`, one that has another type wants the given one.
pub fn declare(columns: &mut Vec<Column>, declared: &[Column], path: &str, retypes: bool) -> Result<()> {
    for wanted in declared {
        let path = format!("{path}{}", wanted.name);
        match Column::find(columns, &wanted.name) {
            Some(index) => declare_type(&mut columns[index], wanted, &path, retypes)?,
            None => {
                ensure!(
                    wanted.nullable,
                    "cannot add \"{path}\" as NOT NULL to a table that exists; leave NOT NULL out of --schema"
                );
                columns.push(wanted.clone());
            }
        }
    }
    Ok(())
}

fn declare_type(column: &mut Column, wanted: &Column, path: &str, retypes: bool) -> Result<()> {
    let mut wanted_type = None;
    match (&mut column.kind, &wanted.kind) {
        (Type::Struct(columns), Type::Struct(declared)) => declare(columns, declared, &format!("{path}."), retypes)?,
        (kind @ Type::Array(_), Type::Array(_)) | (kind @ Type::Map(_), Type::Map(_)) => {
            let mut pairs = kind.children_mut().iter_mut().zip(wanted.kind.children());
            pairs.try_for_each(|(column, wanted)| declare_type(column, wanted, path, retypes))?
        }
        (kind, declared) if kind == declared => {}
        (_, declared) if retypes => wanted_type = Some(declared.clone()),
        // A rewrite has changed it since the pipeline was set up.
        (_, declared) if column.notes.former_types.contains(declared) => return Ok(()),
        (kind, declared) => bail!(
            "--schema says \"{path}\" is {declared}, but the table has it as {kind}; match it, or change the type with \
             `alluvium rewrite --schema`"
        ),
    }
    if wanted.notes.is_fixed {
        (column.notes_mut().is_fixed, column.notes_mut().wanted_type) = (true, wanted_type);
    }
    Ok(())
}
