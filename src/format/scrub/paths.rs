//! The paths of `--drop`, and how fields' names match them.

use std::borrow::Cow;

use crate::model::fold_name;

/// What is left of some paths at a place inside a record.
pub(super) type Paths<'d> = Vec<&'d [String]>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DropList {
    /// Each path's folded names.
    paths: Vec<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Naming {
    Plain,
    /// A name may be a dotted path, in which array indices and `$` operators are no steps.
    Mongo,
}

impl DropList {
    pub fn new(paths: &[String]) -> Self {
        Self { paths: paths.iter().map(|path| path.split('.').map(fold_name).collect()).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Whether the whole of a top-level field goes.
    pub fn removes(&self, field: &str) -> bool {
        Self::new(&[field.to_owned()]).without(self).is_empty()
    }

    pub fn union(&self, other: &Self) -> Self {
        let added = other.paths.iter().filter(|path| !self.paths.contains(path));
        Self { paths: self.paths.iter().chain(added).cloned().collect() }
    }

    pub fn without(&self, other: &Self) -> Self {
        Self { paths: self.paths.iter().filter(|path| !other.paths.contains(path)).cloned().collect() }
    }

    /// Whether a top-level field, or anything in it, is dropped.
    pub fn touches(&self, field: &str) -> bool {
        self.paths.iter().any(|path| after(path, &folded(field)).is_some())
    }

    /// Those of the paths that lead into one of these places, or to something that holds one.
    pub fn overlapping(&self, places: &[Vec<String>]) -> Self {
        let overlaps = |path: &[String], place: &Vec<String>| {
            let rest = place.iter().try_fold(path, |rest, name| match rest {
                [] => Some(rest),
                _ => after(rest, &folded(name)),
            });
            rest.is_some()
        };
        let paths = self.paths.iter().filter(|path| places.iter().any(|place| overlaps(path, place)));
        Self { paths: paths.cloned().collect() }
    }

    /// As `new` takes them.
    pub fn spelled(&self) -> Vec<String> {
        self.paths.iter().map(|path| path.join(".")).collect()
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &[String]> + Clone {
        self.paths.iter().map(Vec::as_slice)
    }

    /// The dropped fields' own names.
    pub(super) fn names(&self) -> Vec<&str> {
        last_names(self.paths())
    }
}

pub(super) fn last_names<'d>(paths: impl Iterator<Item = &'d [String]>) -> Vec<&'d str> {
    paths.filter_map(|path| Some(path.last()?.as_str())).collect()
}

/// The paths that go on inside a field, or `None` if the field is dropped.
pub(super) fn enter<'d>(
    paths: impl Iterator<Item = &'d [String]> + Clone,
    name: &str,
    naming: Naming,
) -> Option<Paths<'d>> {
    let whole = folded(name);
    let mut inner: Paths = paths.clone().filter_map(|path| after(path, &whole)).collect();
    if naming == Naming::Mongo {
        let mut rests: Paths = paths.collect();
        for step in name.split('.') {
            let (is_no_step, step) = (step.starts_with('$') || step.parse::<usize>().is_ok(), folded(step));
            let passed = rests.iter().copied().filter(|_| is_no_step);
            rests = distinct(rests.iter().filter_map(|path| after(path, &step)).chain(passed).collect());
            if rests.first().is_some_and(|rest| rest.is_empty()) {
                return None;
            }
        }
        inner.extend(rests);
    }
    inner.iter().all(|rest| !rest.is_empty()).then(|| distinct(inner))
}

/// Repeats would multiply with each level. An empty path comes first.
fn distinct(mut paths: Paths) -> Paths {
    paths.sort_unstable();
    paths.dedup();
    paths
}

/// Most names are folded already, and need no allocation.
pub(super) fn folded(name: &str) -> Cow<'_, str> {
    let is_folded = !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_folded { name.into() } else { fold_name(name).into() }
}

/// What is left of a path once a field has matched its start. The path `a.b` matches `b` inside
/// `a`, and also a field that is itself named `a.b`.
fn after<'p>(path: &'p [String], mut name: &str) -> Option<&'p [String]> {
    for (index, step) in path.iter().enumerate() {
        match name.strip_prefix(step.as_str())? {
            "" => return Some(&path[index + 1..]),
            rest => name = rest.strip_prefix('_')?,
        }
    }
    None
}
