//! What a table remembers of its pipelines' options, and which runs it refuses because they would store what those kept
//! out.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::options::TableOptions;
use super::tables::Tables;
use super::writer::{Role, TableWriter};
use crate::delta::Definition;
use crate::format::{DropList, Survey};
use crate::model::{Column, Recipe, shell_word};

/// Another engine's table keeps its metadata unless a pipeline has one of these.
const NAMING_FIELDS: [&str; 7] = ["order-by", "drop", "hash", "transform", "where", "history", "deletes"];

/// The values of `--drop` in `wanted` that `own` does not cover.
fn undropped<'r>(wanted: &'r [String], own: &[String]) -> impl Iterator<Item = &'r String> + use<'r> {
    let own = DropList::new(own).spelled();
    wanted.iter().filter(move |path| {
        let path = DropList::new(std::slice::from_ref(path)).spelled().concat();
        !own.iter().any(|own| path.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
    })
}

/// The options of `known` without which a run would store what it kept out, or lose what it kept.
fn lacking(known: &Recipe, own: &Recipe) -> Vec<String> {
    let drops = undropped(known.values("drop"), own.values("drop")).map(|path| format!("--drop {}", shell_word(path)));
    let transforms = known.values("transform").iter().filter(|known| !own.sets(&Recipe::column_of(known)));
    let hashes = undropped(known.values("hash"), &[own.values("hash"), own.values("drop")].concat());
    let order = known.values("order-by").iter().filter(|_| own.values("order-by") != known.values("order-by"));
    let history = known.values("history").iter().filter(|_| own.values("history").is_empty());
    let marks = known.values("deletes").iter().filter(|it| *it == "mark" && own.values("deletes").is_empty());
    let others = [
        ("transform", Vec::from_iter(transforms)),
        ("hash", hashes.collect()),
        ("history", history.collect()),
        ("deletes", marks.collect()),
        ("order-by", order.collect()),
    ];
    let others = others
        .iter()
        .flat_map(|(option, values)| values.iter().map(move |it| format!("--{option} {}", shell_word(it))));
    drops.chain(others).collect()
}

/// The fields that other pipelines drop, and that this one would store.
pub fn dropped_by_others(recipes: &BTreeMap<String, Recipe>, pipeline: &str, own: &Recipe) -> Vec<String> {
    let others = recipes.iter().filter(|(name, _)| *name != pipeline);
    let allowed = [own.values("drop"), &own.keeps].concat();
    let mut fields: Vec<_> = others.flat_map(|(_, other)| undropped(other.values("drop"), &allowed)).cloned().collect();
    fields.sort();
    fields.dedup();
    fields
}

impl TableWriter {
    pub(super) fn known_recipe(&self) -> Option<&Recipe> {
        self.table.definition()?.recipes.get(&self.options.name)
    }

    /// The pipeline's options as this table is to remember them.
    fn recipe(&self) -> Recipe {
        let mut recipe = self.options.recipe.clone();
        recipe.tables.retain(|_| self.role == Role::Root);
        match self.table.definition().filter(|_| self.role != Role::Root) {
            Some(table) if self.options.reconfigures => {
                recipe.keeps = dropped_by_others(&table.recipes, &self.options.name, &recipe)
            }
            _ => recipe.keeps.extend(self.known_recipe().into_iter().flat_map(|known| known.keeps.clone())),
        }
        recipe
    }

    /// The root speaks for a pipeline's own options, and each table for those of the others that write to it.
    pub(super) fn check_recipe(&self) -> Result<()> {
        let is_due = !self.options.reconfigures && !self.is_remembered;
        let Some(table) = self.table.definition().filter(|_| is_due) else { return Ok(()) };
        let (own, mut missing) = (self.recipe(), Vec::new());
        if let Some(known) = self.known_recipe().filter(|_| self.role != Role::Routed) {
            missing = lacking(known, &own);
            for (pattern, known) in &known.tables {
                let own = own.of_tables(pattern).unwrap_or(&own);
                let more = Vec::from_iter(lacking(known, own).into_iter().filter(|option| !missing.contains(option)));
                missing.extend(more.into_iter().map(|option| format!("{option} (for the tables {pattern:?})")));
            }
        }
        if self.role != Role::Root {
            let fields = dropped_by_others(&table.recipes, &self.options.name, &own).into_iter();
            let more = Vec::from_iter(fields.map(|path| format!("--drop {}", shell_word(&path))));
            missing.extend(Vec::from_iter(more.into_iter().filter(|option| !missing.contains(option))));
        }
        ensure!(
            missing.is_empty(),
            "{}: it was written with {}, and this run would store what that kept out, or lose what it kept; add what is missing, or pass \
             --reconfigure once to go on without",
            self.refusal(),
            missing.join(" ")
        );
        Ok(())
    }

    /// Fails if a field that is dropped or masked under one of its names would be stored under another.
    pub(super) fn check_aliases(&self, columns: &[Column]) -> Result<()> {
        let options = &self.options.decode;
        if options.hidden().is_empty() && options.rules.transforms.is_empty() {
            return Ok(());
        }
        let beside =
            |path: &str, name: &str| path.rsplit_once('.').map_or(name.to_owned(), |it| format!("{}.{name}", it.0));
        // With whether the source is the one that has renamed it.
        let renames = options.renames.iter().map(|rename| (rename.old.join("."), &rename.new, true));
        let mut pairs = Vec::from_iter(renames);
        for (path, column) in Column::paths(columns) {
            let is_wanted = |alias| column.notes.wanted_name.as_ref() == Some(alias);
            pairs.extend(column.notes.aliases().map(|alias| (path.clone(), alias, is_wanted(alias))));
        }
        let (dropped, recipe) = (options.hidden().spelled(), &self.options.recipe);
        for (path, alias, is_renamed) in pairs {
            let names = [beside(&path, alias), path].map(|path| DropList::new(&[path]).spelled().concat());
            for [one, other] in [[&names[0], &names[1]], [&names[1], &names[0]]] {
                if recipe.sets(other) {
                    continue;
                }
                let rests = dropped.iter().filter_map(|path| path.strip_prefix(one));
                let rests = rests.filter(|rest| rest.is_empty() || rest.starts_with('.'));
                let mut needed = Vec::from_iter(rests.map(|rest| format!("{other}{rest}")));
                needed.extend((is_renamed && recipe.sets(one)).then(|| other.clone()));
                if let Some(path) = undropped(&needed, &dropped).next() {
                    bail!(
                        "{}: {one:?} and {other:?} are names of one column, and --drop, --hash or --transform has only the first; \
                     add --drop {}, or a transform that sets it",
                        self.refusal(),
                        shell_word(path)
                    );
                }
            }
        }
        Ok(())
    }

    /// Once is enough, or two workers would undo each other's options.
    pub(super) fn note_if_remembered(&mut self) {
        if !self.is_remembered {
            let own = self.recipe();
            let is_theirs = self.table.definition().is_some_and(|table| !table.is_ours() && table.recipes.is_empty());
            let is_plain = NAMING_FIELDS.iter().all(|option| own.values(option).is_empty());
            self.is_remembered = self.known_recipe() == Some(&own) || (is_theirs && is_plain);
        }
    }

    /// Whether the next commit is to record the options.
    pub(super) fn must_remember(&mut self) -> bool {
        self.note_if_remembered();
        !self.is_remembered
    }

    pub(super) fn with_recipe(&self, definition: &Definition) -> Result<Arc<Definition>> {
        definition.clone().with_recipe(&self.options.name, self.recipe()).map(Arc::new)
    }

    /// The options that such a table is opened with have been in use.
    pub(super) fn predates_recipes(&self) -> bool {
        self.table.definition().is_some_and(|table| table.predates_recipes())
    }
}

impl Tables {
    /// The fields that are to be looked for in the first records. `own` are the options of particular tables.
    pub fn survey<'o>(&self, own: impl Iterator<Item = &'o TableOptions>) -> Survey {
        let (mut survey, options, none) = (Survey::default(), self.options(), Recipe::default());
        if options.reconfigures {
            return survey;
        }
        let known = self.root.known_recipe().unwrap_or(&none);
        let columns = self.root().layout().map_or(&[][..], |table| &table.columns);
        survey.add(&options.decode, &options.partition_by, known, &options.recipe, columns);
        for (own, (pattern, _)) in own.zip(&options.recipe.tables) {
            let known = known.of_tables(pattern).unwrap_or(known);
            survey.add(&own.decode, &own.partition_by, known, &own.recipe, columns);
        }
        if self.root.predates_recipes() {
            survey.accept_names();
        }
        survey
    }
}
