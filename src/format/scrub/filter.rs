//! Takes dropped fields out of valid JSON, and out of the JSON inside its strings. The rest of the
//! text stays as it was written.

use std::borrow::Cow;

use serde_json::Value;

use super::paths::{Naming, Paths, enter, last_names};
use super::removed::Removed;
use super::unparsed::{has_word, is_clean, names_field};
use super::wrappers::{Role, Wrapper};
use super::{DropList, HashKey};
use crate::json::{Member, items, members, quote, string, values};
use crate::model::MAX_DEPTH;

pub(super) const UNCERTAIN: &str = "a string in it names a field of --drop or --hash, and is not plain, valid JSON that the field can be \
                         taken out of; correct it at its producer, or drop the whole string";

/// The text may hold a dropped field that cannot be taken out.
pub struct Uncertain;

/// The new text, or `None` if the old one stands.
type Edited = Result<Option<Vec<u8>>, Uncertain>;

/// Where in some JSON its records are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// It is one record, and is scrubbed exactly as its row would be.
    Record,
    /// They may be at any depth, and in any string.
    Unknown,
}

/// What is looked for in a value.
#[derive(Clone)]
struct Scope<'d> {
    /// The paths that have begun to match.
    paths: Paths<'d>,
    role: Role,
    naming: Naming,
    /// `Unknown` until a change event shows where its rows are.
    layout: Layout,
    depth: usize,
}

pub(super) struct Filter<'d> {
    drop: &'d DropList,
    layout: Layout,
    pub removed: Removed,
    /// Set if the fields are hashed and not dropped, with whether their hashes are tagged.
    key: Option<(&'d HashKey, bool)>,
}

/// What becomes of a member or an item.
#[derive(Clone)]
enum Fate {
    Kept,
    Replaced(Vec<u8>),
    Dropped,
}

impl From<Option<Vec<u8>>> for Fate {
    fn from(edited: Option<Vec<u8>>) -> Self {
        edited.map_or(Self::Kept, Self::Replaced)
    }
}

impl DropList {
    /// The record without the dropped fields. Fails with words for a dead letter, which quote none of it.
    pub fn try_apply<'a>(&self, record: &'a [u8]) -> Result<Cow<'a, [u8]>, String> {
        Filter::new(self, Layout::Record).record(record)
    }

    /// As `try_apply`, for a record that has passed that. Any other gives no text, and so no row.
    pub fn apply<'a>(&self, record: &'a [u8], out: &'a mut Vec<u8>) -> &'a [u8] {
        match self.try_apply(record) {
            Ok(Cow::Borrowed(whole)) => whole,
            filtered => {
                *out = filtered.unwrap_or_default().into_owned();
                out
            }
        }
    }

    /// Whether the record has any of the fields.
    pub fn is_in(&self, record: &[u8]) -> bool {
        !matches!(self.try_apply(record), Ok(Cow::Borrowed(_)))
    }

    /// For a MongoDB document. A string that a field cannot be taken out of becomes null.
    pub fn apply_to_document(&self, document: &mut Value) {
        Filter::new(self, Layout::Record).document(document, &self.paths().collect::<Vec<_>>());
    }
}

impl<'d> Filter<'d> {
    pub fn new(drop: &'d DropList, layout: Layout) -> Self {
        Self { drop, layout, removed: Removed::default(), key: None }
    }

    pub fn hashing(self, key: Option<(&'d HashKey, bool)>) -> Self {
        Self { key, ..self }
    }

    /// One like it that has taken nothing out yet.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self::new(self.drop, layout).hashing(self.key)
    }

    #[inline]
    pub fn record<'a>(&mut self, record: &'a [u8]) -> Result<Cow<'a, [u8]>, String> {
        if self.drop.is_empty() {
            return Ok(record.into());
        }
        let edited = self.object(record, &members(record)?, &self.scope(Role::Record));
        Ok(edited.map_err(|Uncertain| UNCERTAIN)?.map_or(record.into(), Cow::Owned))
    }

    /// One field of a record. Its name may be a MongoDB path.
    pub fn field(&mut self, name: &str, value: &[u8]) -> Edited {
        let scope = Scope { paths: self.drop.paths().collect(), naming: Naming::Mongo, ..self.scope(Role::Field) };
        Ok(match self.member(&Member { name: name.into(), quoted: &[], value }, Role::Field, None, &scope)? {
            Fate::Kept => None,
            Fate::Replaced(json) => Some(json),
            Fate::Dropped => Some(b"null".to_vec()),
        })
    }

    fn scope(&self, role: Role) -> Scope<'d> {
        Scope { paths: Vec::new(), role, naming: Naming::Plain, layout: self.layout, depth: 0 }
    }

    /// Any bytes at all, less the dropped fields.
    pub fn scrub(&mut self, text: &[u8], role: Role) -> Result<Vec<u8>, Uncertain> {
        Ok(self.text(text, &self.scope(role))?.unwrap_or_else(|| text.to_vec()))
    }

    fn looked_for<'s>(&self, scope: &'s Scope<'d>) -> impl Iterator<Item = &'d [String]> + Clone + use<'s, 'd> {
        let starts_here = scope.role.starts_paths() || scope.layout == Layout::Unknown;
        scope.paths.iter().copied().chain(self.drop.paths().filter(move |_| starts_here))
    }

    /// Whether a record belongs here, so that a value with no name might be any of its fields.
    fn needs_names(&self, scope: &Scope) -> bool {
        match scope.role {
            Role::Record => scope.layout == Layout::Unknown,
            Role::Row | Role::Document | Role::Patch => self.layout == Layout::Unknown,
            _ => false,
        }
    }

    fn value(&mut self, json: &[u8], scope: &Scope<'d>) -> Edited {
        if scope.role == Role::Field && scope.paths.is_empty() && scope.layout == Layout::Record {
            return Ok(None);
        }
        let deeper = || Scope { depth: scope.depth + 1, ..scope.clone() };
        match json.first() {
            _ if scope.depth > MAX_DEPTH => Err(Uncertain),
            Some(b'{') => self.object(json, &members(json).map_err(|_| Uncertain)?, scope),
            Some(b'[') => self.each(json, &items(json).ok_or(Uncertain)?, &deeper()),
            Some(b'"') => {
                let edited = self.text(string(json).ok_or(Uncertain)?.as_bytes(), &deeper())?;
                Ok(edited.map(|text| quote(&String::from_utf8_lossy(&text))))
            }
            _ if json != b"null" && self.needs_names(scope) => Err(Uncertain),
            _ => Ok(None),
        }
    }

    /// `parts` are values inside `text`.
    fn each(&mut self, text: &[u8], parts: &[&[u8]], scope: &Scope<'d>) -> Edited {
        let edit = |part: &&[u8]| self.value(part, scope).map(Fate::from);
        let fates = parts.iter().map(edit).collect::<Result<Vec<_>, _>>()?;
        Ok(rewrite(text, parts.iter().map(|part| (*part, *part)), &fates))
    }

    /// A message's bytes, or what a string holds.
    fn text(&mut self, text: &[u8], scope: &Scope<'d>) -> Edited {
        if let Some(parts) = values(text) {
            return self.each(text, &parts, scope);
        }
        if self.needs_names(scope) {
            return if is_clean(text, &self.drop.names()) { Ok(None) } else { Err(Uncertain) };
        }
        let names = last_names(self.looked_for(scope));
        // A log line has its time and level before its JSON.
        let line = memchr::memchr(b'{', text).and_then(|brace| Some((&text[..brace], values(&text[brace..])?)));
        let (unparsed, parts) = line.unwrap_or((text, Vec::new()));
        if names_field(unparsed, &names) { Err(Uncertain) } else { self.each(text, &parts, scope) }
    }

    fn object(&mut self, json: &[u8], fields: &[Member], scope: &Scope<'d>) -> Edited {
        let may_wrap = scope.role.starts_paths() || scope.layout == Layout::Unknown;
        let wrapper = may_wrap.then(|| Wrapper::recognise(fields)).flatten();
        let role_of = |field: &Member| match scope.role {
            Role::Holder(name, role) if field.name == name => *role,
            Role::Patch if field.name.starts_with('$') && field.name != "$v" => Role::Document,
            _ => wrapper.map_or(Role::Field, |wrapper| wrapper.role(field)),
        };
        // These may repeat what was taken out of the others, and so come after them.
        let is_late = |field: &Member| matches!(role_of(field), Role::Label | Role::Source | Role::Schema);
        let (mut fates, earlier) = (vec![Fate::Kept; fields.len()], self.removed.count());
        for (field, fate) in fields.iter().zip(&mut fates).filter(|(field, _)| !is_late(field)) {
            *fate = self.member(field, role_of(field), wrapper, scope)?;
        }
        let may_repeat = self.layout == Layout::Unknown || self.removed.count() > earlier;
        for (field, fate) in fields.iter().zip(&mut fates).filter(|(field, _)| is_late(field)) {
            *fate = self.member(field, role_of(field), wrapper, scope)?;
            let left = match &*fate {
                Fate::Kept if may_repeat => field.value,
                Fate::Replaced(left) if may_repeat => left,
                _ => continue,
            };
            if let Some(value) = self.without_repeats(left, role_of(field)) {
                *fate = Fate::Replaced(value);
            }
        }
        let edited = rewrite(json, fields.iter().map(|field| (field.quoted, field.value)), &fates);
        // Other operators spell paths in ways of their own, such as `scard` in a `diff`.
        let is_foreign = |field: &Member| !matches!(&*field.name, "$set" | "$unset" | "$v");
        if scope.role == Role::Patch
            && self.layout == Layout::Unknown
            && fields.iter().any(|field| field.name.starts_with('$'))
            && fields.iter().any(is_foreign)
            && has_word(edited.as_deref().unwrap_or(json), &self.drop.names())
        {
            return Err(Uncertain);
        }
        Ok(edited)
    }

    fn member(
        &mut self,
        field: &Member,
        role: Role,
        wrapper: Option<Wrapper>,
        scope: &Scope<'d>,
    ) -> Result<Fate, Uncertain> {
        let is_events = role != Role::Field && (wrapper == Some(Wrapper::ChangeEvent) || role == Role::Schema);
        let is_mongo = matches!(scope.role, Role::Document | Role::Patch) || scope.layout == Layout::Unknown;
        let naming = if is_mongo { Naming::Mongo } else { scope.naming };
        let paths = match enter(self.looked_for(scope), &field.name, naming) {
            Some(paths) => paths,
            // A dead letter's event keeps its own fields, whatever its table's columns are called.
            None if is_events && scope.layout == Layout::Unknown => Vec::new(),
            None => {
                self.removed.add(field.value);
                let Some((key, is_tagged)) = self.key else { return Ok(Fate::Dropped) };
                return key.of_value(field.value, is_tagged, scope.depth).map(Fate::Replaced);
            }
        };
        let layout = if is_events { Layout::Record } else { scope.layout };
        let naming = if is_events { Naming::Plain } else { naming };
        let role = if matches!(role, Role::Source | Role::Schema | Role::Bookkeeping) { Role::Field } else { role };
        self.value(field.value, &Scope { paths, role, naming, layout, depth: scope.depth + 1 }).map(Fate::from)
    }

    fn without_repeats(&mut self, json: &[u8], role: Role) -> Option<Vec<u8>> {
        match role {
            Role::Schema => super::schema::prune(json, self.drop),
            // MySQL's `query` is the statement, with its values.
            Role::Source => {
                let fields = members(json).ok()?;
                let is_statement = |field: &Member| field.name == "query" && field.value != b"null";
                let fates: Vec<_> =
                    fields.iter().map(|field| is_statement(field).then(|| b"null".to_vec()).into()).collect();
                rewrite(json, fields.iter().map(|field| (field.quoted, field.value)), &fates)
            }
            _ => {
                let text = string(json)?;
                (!text.starts_with('{') && self.removed.is_in(text.as_bytes())).then(|| b"null".to_vec())
            }
        }
    }

    fn document(&mut self, value: &mut Value, paths: &[&'d [String]]) {
        match value {
            _ if paths.is_empty() => {}
            Value::Array(items) => items.iter_mut().for_each(|item| self.document(item, paths)),
            Value::Object(fields) => fields.retain(|name, value| {
                enter(paths.iter().copied(), name, Naming::Mongo).map(|inner| self.document(value, &inner)).is_some()
            }),
            Value::String(text) => {
                let scope = Scope { paths: paths.to_vec(), naming: Naming::Mongo, ..self.scope(Role::Field) };
                match self.text(text.as_bytes(), &scope) {
                    Ok(None) => {}
                    Ok(Some(edited)) => *text = String::from_utf8_lossy(&edited).into_owned(),
                    Err(Uncertain) => *value = Value::Null,
                }
            }
            _ => {}
        }
    }
}

/// The text after its parts have met their fates, or `None` if all are kept. Each part is given as
/// its first token and its value, both of them slices of `text`.
fn rewrite<'t>(text: &'t [u8], parts: impl Iterator<Item = (&'t [u8], &'t [u8])>, fates: &[Fate]) -> Option<Vec<u8>> {
    if fates.iter().all(|fate| matches!(fate, Fate::Kept)) {
        return None;
    }
    let offset = |part: &[u8]| part.as_ptr().addr() - text.as_ptr().addr();
    let (mut out, mut end, mut has_kept) = (Vec::with_capacity(text.len()), 0, false);
    for (index, ((first, value), fate)) in parts.zip(fates).enumerate() {
        let is_kept = !matches!(fate, Fate::Dropped);
        // What comes before a part is the opening bracket, or a comma.
        if index == 0 || (is_kept && has_kept) {
            out.extend_from_slice(&text[end..offset(first)]);
        }
        if is_kept {
            out.extend_from_slice(&text[offset(first)..offset(value)]);
            out.extend_from_slice(if let Fate::Replaced(new) = fate { new } else { value });
        }
        (end, has_kept) = (offset(value) + value.len(), has_kept || is_kept);
    }
    out.extend_from_slice(&text[end..]);
    Some(out)
}
