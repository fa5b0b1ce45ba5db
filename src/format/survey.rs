//! Catches a misspelt field in an option, before the flush that it would spoil has landed.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::change::{EVENT_FIELDS, Shapes};
use super::rows::Refusal;
use super::rules::KAFKA;
use super::unpack::{Place, Rejected, Sink, Unpacker};
use super::{Cdc, DropList, Options, Parser};
use crate::json::{items, member, members, string};
use crate::model::{Batch, Column, Partition, Recipe, fold_name, is_near_miss};
use crate::schema::{DS, SOURCE};

/// Bounds what is remembered of input whose field names never repeat.
const MOST_PATHS: usize = 5000;
const MOST_DEPTH: usize = 12;

type Path = Vec<String>;

/// A field that an option names.
#[derive(Clone)]
struct Mention {
    option: &'static str,
    path: Path,
    /// The field that it is compared with.
    opposite: Option<Path>,
    /// It is compared, and written as other languages write text. An object of that name is then not what was meant.
    looks_like_text: bool,
}

/// The fields that options name, and that no record has had so far.
#[derive(Clone, Default)]
pub struct Survey {
    unseen: Vec<Mention>,
    named: BTreeSet<Path>,
    /// The records' own. Empty until there has been one.
    paths: BTreeSet<Path>,
}

impl Mention {
    /// An expression goes by the exact name, and the other options as columns do.
    fn is(&self, written: &str, found: &str) -> bool {
        written == found
            || (!matches!(self.option, "where" | "transform" | "route") && fold_name(written) == fold_name(found))
    }

    fn is_in(&self, json: &[u8], path: &[String]) -> bool {
        let Some((name, rest)) = path.split_first() else { return !self.looks_like_text || !json.starts_with(b"{") };
        match json.first() {
            Some(b'{') => (members(json).unwrap_or_default().iter()).any(|field| {
                (self.is(name, &field.name) && self.is_in(field.value, rest))
                    || (!rest.is_empty() && self.is(&path.join("."), &field.name))
            }),
            Some(b'[') => items(json).unwrap_or_default().iter().any(|item| self.is_in(item, path)),
            _ => false,
        }
    }

    fn is_near(&self, found: &Path) -> bool {
        let same = |a: &[String], b: &[String]| a.iter().zip(b).all(|(a, b)| fold_name(a) == fold_name(b));
        let (short, long) = if found.len() < self.path.len() { (found, &self.path) } else { (&self.path, found) };
        match long.len() - short.len() {
            0 => (self.path.iter().zip(found))
                .all(|(a, b)| self.is(a, b) || is_near_miss(a, b) || a.split('[').next() == Some(b)),
            extra => short.concat().len() >= 4 && same(short, &long[extra..]),
        }
    }
}

impl Survey {
    /// Adds what a table's options name. `known` is what has been accepted, and `columns` are the table's.
    pub fn add(
        &mut self,
        options: &Options,
        partitions: &[Partition],
        known: &Recipe,
        own: &Recipe,
        columns: &[Column],
    ) {
        let mut mentions = Vec::new();
        let is_new = |option: &str| own.values(option) != known.values(option);
        let mut mention = |option, path: &Path, opposite: Option<Path>| {
            let is_quoted = |path: &Path| options.rules.filter.as_ref().is_some_and(|it| it.quotes(&path.concat()));
            let looks_like_text = is_quoted(path) && opposite.as_ref().is_some_and(|other| !is_quoted(other));
            mentions.push(Mention { option, path: path.clone(), opposite, looks_like_text })
        };
        let filter = options.rules.filter.iter().map(|filter| ("where", filter));
        let transforms = options.rules.transforms.iter().map(|transform| ("transform", transform.expression()));
        for (option, expression) in filter.chain(transforms).filter(|(option, _)| is_new(option)) {
            // No record has the field `null`, which so stands for the value.
            for [left, right] in expression.compared.iter().filter(|pair| pair.iter().all(|path| *path != ["null"])) {
                mention(option, right, Some(left.clone()));
                mention(option, left, Some(right.clone()));
            }
            expression.fields.iter().filter(|path| **path != ["null"]).for_each(|path| mention(option, path, None));
        }
        let split = |path: &String| Vec::from_iter(path.split('.').map(|name| name.trim().to_owned()));
        for option in ["drop", "hash"] {
            let accepted = DropList::new(known.values(option));
            let is_new = |path: &&String| !DropList::new(&[(*path).clone()]).without(&accepted).is_empty();
            own.values(option).iter().filter(is_new).for_each(|path| mention(option, &split(path), None));
        }
        options
            .order_by
            .iter()
            .filter(|_| is_new("order-by"))
            .for_each(|name| mention("order-by", &vec![name.clone()], None));
        for path in options.route.iter().flat_map(|route| &route.fields).filter(|_| is_new("route")) {
            mention("route", path, None);
        }
        let declared = Column::paths(&options.schema).into_iter().filter(|_| is_new("schema"));
        declared.for_each(|(path, _)| mention("schema", &split(&path), None));
        for Partition { column, derivation } in partitions.iter().filter(|_| columns.is_empty()) {
            mention("partition-by", &derivation.as_ref().map_or(vec![column.clone()], |from| from.of.clone()), None);
        }
        self.named.extend(mentions.iter().map(|mention| mention.path.clone()));
        let is_computed = |Mention { option, path, .. }: &Mention| match (*option, path.first().map(String::as_str)) {
            (_, None) | ("where" | "transform", Some(KAFKA)) => true,
            ("where" | "transform" | "drop" | "hash", _) => false,
            (_, Some(name)) => {
                let is_derived = |it: &Partition| it.derivation.is_some() && fold_name(&it.column) == fold_name(name);
                options.rules.writes(name) || partitions.iter().any(is_derived) || [DS, SOURCE].contains(&name)
            }
        };
        let is_stored = |mention: &Mention| {
            Column::at(columns, &mention.path).zip(mention.path.last()).is_some_and(|(it, name)| {
                mention.is(name, it.field()) && (!mention.looks_like_text || it.kind.is_primitive())
            })
        };
        self.unseen.extend(mentions.into_iter().filter(|mention| !is_computed(mention) && !is_stored(mention)));
    }

    /// Keeps only the comparisons of two fields, which no pipeline can have relied on if one is missing.
    pub fn accept_names(&mut self) {
        self.unseen.retain(|mention| mention.opposite.is_some());
    }

    pub fn is_done(&self) -> bool {
        self.unseen.is_empty()
    }

    pub fn see(&mut self, batch: &Batch, options: &Options) {
        if batch.origin.database().is_some() {
            return self.see_database(batch, options);
        }
        let (mut unpacker, blocks) = (Unpacker::new(options), Shapes::new(Cdc::Debezium));
        let mut sink = Surveying { survey: self, options, blocks, records: 0 };
        for index in 0..batch.messages.len() {
            if sink.survey.is_done() {
                break;
            }
            // Bad records are for the decoder to tell of.
            let _ = unpacker.message(&Place::of(batch, index), &mut sink);
        }
    }

    /// A table's rows all have the same fields, so a few of a batch's stand for the rest.
    fn see_database(&mut self, batch: &Batch, options: &Options) {
        let sample =
            Batch { messages: batch.messages.iter().take(Surveying::SAMPLE).copied().collect(), ..batch.clone() };
        let Ok(parsed) = Parser::new(Arc::default()).parse(sample, 0) else { return };
        let mut sink = Surveying { survey: self, options, blocks: Shapes::new(Cdc::Debezium), records: 0 };
        for (index, event) in parsed.events.iter().enumerate() {
            let _ = sink.record(&event.sample(), &Place::of(&parsed.batch, index));
        }
    }

    /// Fails if a field that no record has had was likely meant as something else. False if there was no record.
    pub fn judge(&self) -> Result<bool> {
        for mention @ Mention { option, path, opposite, .. } in self.unseen.iter().filter(|_| !self.paths.is_empty()) {
            let (name, cure) =
                (path.join("."), "Nothing was acknowledged; correct it, or pass --reconfigure if it is right");
            if let Some(near) = self.paths.iter().find(|found| !self.named.contains(*found) && mention.is_near(found)) {
                bail!(
                    "--{option} names the field {name:?}, which no record has; did you mean {:?}? {cure}",
                    near.join(".")
                );
            }
            if let Some(other) = opposite.as_ref().filter(|other| path.len() == 1 && self.paths.contains(*other)) {
                let meant = match name.as_str() {
                    "true" | "false" => format!("the value `{name}`, in backticks"),
                    _ => format!("the text '{name}', in single quotes"),
                };
                bail!(
                    "--{option} compares {:?} with the field {name:?}, which no record has a plain value for; did you mean {meant}? {cure}",
                    other.join(".")
                );
            }
        }
        Ok(!self.paths.is_empty() || self.is_done())
    }

    fn add_paths(&mut self, json: &[u8], path: &mut Path) {
        match json.first() {
            _ if path.len() >= MOST_DEPTH || self.paths.len() >= MOST_PATHS => {}
            Some(b'{') => {
                for field in members(json).unwrap_or_default() {
                    path.push(field.name.into_owned());
                    if !self.paths.contains(path) {
                        self.paths.insert(path.clone());
                    }
                    self.add_paths(field.value, path);
                    path.pop();
                }
            }
            Some(b'[') => items(json).unwrap_or_default().iter().for_each(|item| self.add_paths(item, path)),
            _ => {}
        }
    }
}

struct Surveying<'a> {
    survey: &'a mut Survey,
    options: &'a Options,
    blocks: Shapes,
    records: usize,
}

impl Surveying<'_> {
    /// So many of each batch's records are searched for names that are nearly right.
    const SAMPLE: usize = 500;

    fn see_row(&mut self, row: &[u8]) {
        let is_dropped =
            |mention: &Mention| mention.option == "drop" && DropList::new(&[mention.path.join(".")]).is_in(row);
        let is_sampled = self.records <= Self::SAMPLE;
        self.survey
            .unseen
            .retain(|mention| !(mention.is_in(row, &mention.path) || (is_sampled && is_dropped(mention))));
        if is_sampled {
            self.survey.add_paths(row, &mut Vec::new());
        }
    }
}

impl Sink for Surveying<'_> {
    const TAKES_SHAPED: bool = false;

    fn record(&mut self, text: &[u8], _: &Place) -> Result<(), Refusal> {
        let text = if self.options.cdc == Cdc::Off { text } else { self.blocks.unwrap(text).map_err(Refusal::Bad)?.0 };
        let fields = members(text).map_err(Refusal::Bad)?;
        self.records += 1;
        let is_event = ["op", "source"].iter().all(|name| member(&fields, name).is_some());
        if self.options.cdc == Cdc::Off || (!is_event && fields.len() > 1 && member(&fields, "ddl").is_none()) {
            self.see_row(text);
        } else if is_event {
            // `--where` may be about the event as a whole.
            let is_of_event = |it: &Mention| it.option == "where" && EVENT_FIELDS.contains(&it.path[0].as_str());
            self.survey.unseen.retain(|mention| !(is_of_event(mention) && mention.is_in(text, &mention.path)));
            if self.survey.named.iter().any(|path| path.first().is_some_and(|name| EVENT_FIELDS.contains(&&**name)))
                && self.survey.unseen.iter().any(|mention| mention.option == "where")
                && self.records <= Self::SAMPLE
            {
                self.survey.add_paths(text, &mut Vec::new());
            }
            for row in ["after", "before"].into_iter().filter_map(|name| member(&fields, name)) {
                self.see_row(string(row).as_ref().map_or(row, |document| document.as_bytes()));
            }
        }
        Ok(())
    }

    fn reject(&mut self, _: Rejected, _: &Place) {}
}
