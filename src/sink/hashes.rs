//! What a table remembers of `--hash`, so that a column never has both values and hashes, or the hashes of two keys.

use anyhow::{Result, bail, ensure};

use super::writer::{Role, TableWriter};
use crate::delta::Definition;
use crate::format::{DropList, HashKey};
use crate::model::{Column, Hashed, Style, Type, shell_word};

impl TableWriter {
    /// What the table is to remember. Fails unless its rows and this run's are hashed alike.
    pub(super) fn hashed(&self, table: &Definition) -> Result<Hashed> {
        let (options, known) = (&self.options.decode, &table.hashed);
        let lacking = DropList::new(&known.fields).without(&options.hidden()).spelled();
        if !lacking.is_empty() && self.role != Role::Root {
            bail!(
                "it holds only the hashes of {lacking:?}; pass --hash {}, with its key",
                shell_word(&known.fields.join(","))
            );
        }
        let Some(key) = options.hash.key.as_ref().filter(|_| !options.hash.is_empty()) else {
            return Ok(known.clone());
        };
        ensure!(
            known.fields.is_empty() || known.fingerprint == key.fingerprint(),
            "its hashes were made with another {}, and would not match this run's; set that one",
            HashKey::VARIABLE
        );
        let added = options.hash.fields.without(&DropList::new(&known.fields)).spelled();
        let is_stored = |path: &&String| {
            let steps = Vec::from_iter(path.split('.').map(str::to_owned));
            let is_in_text = (1..steps.len())
                .filter_map(|it| Column::at(&table.columns, &steps[..it]))
                .any(|it| it.kind == Type::String);
            // A document holds the fields that have no column too.
            is_in_text || Column::at(&table.columns, &steps).is_some() || table.keying.style == Some(Style::Documents)
        };
        if let Some(path) =
            added.iter().filter(|path| !table.holds_hashes(path)).find(is_stored).filter(|_| !table.is_blank())
        {
            bail!(
                "it may hold the values of {path:?}; hash them first: alluvium rewrite {} --hash {}",
                shell_word(self.table.name()),
                shell_word(path)
            );
        }
        Ok(Hashed { fields: [&known.fields[..], &added].concat(), fingerprint: key.fingerprint() })
    }

    /// A definition with the change feed and the hashed fields that the options ask for. `None` if it has those.
    pub(super) fn with_settings(&self, definition: &Definition) -> Result<Option<Definition>> {
        let blank = || Definition::or_blank(None, &[], self.table.world());
        let hashed = match self.options.decode.hash.is_empty() {
            true => definition.hashed.clone(),
            false => self.hashed(&*self.table.definition().cloned().map_or_else(blank, Ok)?)?,
        };
        let feed =
            self.options.change_feed.filter(|is_on| *is_on != definition.has_change_feed() && self.role != Role::Root);
        let mut changed = feed.map(|is_on| definition.clone().with_change_feed(is_on));
        if hashed != definition.hashed {
            changed = Some(changed.unwrap_or_else(|| definition.clone()).with_hashed(hashed)?);
        }
        changed.as_ref().unwrap_or(definition).check_change_feed().map(|()| changed)
    }
}
