//! Finds the stored position that each file continues.
//!
//! Equal text is never enough, since a daily export may well repeat itself. The file must also be the same
//! file, or bear the former one's name or a rotation of it. In doubt a file is new, which loses nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

use super::chunks::ReadSoFar;
use super::listing::{self, Listed, unescaped};
use super::members::Checksums;
use super::position::{FileKey, Mark, Position, Stamp};
use super::reading::Reading;
use super::rotation::{self, Sign};
use super::text;
use crate::json::frame::{self, Frame, Tail};
use crate::model::Format;

/// What follows a mark in a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rest {
    Nothing,
    More,
}

pub struct Match {
    /// Where the position is stored now.
    pub key: FileKey,
    /// With the stamp of the file that continues it.
    pub position: Position,
    pub rest: Rest,
}

pub struct Matches {
    /// For each file.
    pub found: Vec<Option<Match>>,
    pub unclaimed: BTreeMap<FileKey, Position>,
    /// About the files for which the other answer may be the right one.
    pub doubts: Vec<String>,
}

struct Matcher<'a> {
    files: &'a [Listed],
    format: &'a Reading,
    /// In order of mark, which lets one reading of a file test many.
    stored: &'a [(FileKey, Position)],
    is_claimed: Vec<bool>,
    found: Vec<Option<Match>>,
}

/// `former` are all the files that have ever had a position.
pub fn find(
    files: &[Listed],
    stored: BTreeMap<FileKey, Position>,
    former: &[FileKey],
    format: &Reading,
) -> Result<Matches> {
    let mut stored = Vec::from_iter(stored);
    stored.sort_by_key(|(_, position)| position.mark);
    let (is_claimed, found) = (vec![false; stored.len()], files.iter().map(|_| None).collect());
    let mut matcher = Matcher { files, format, stored: &stored, is_claimed, found };

    // The surest signs go first, so that a file with equal text cannot take another's position.
    let by_key: BTreeMap<_, _> = stored.iter().enumerate().map(|(index, (key, _))| (key, index)).collect();
    let own = |file: &Listed| by_key.get(&file.key).copied().into_iter();
    let is_same = |file: &Listed, index: usize| stored[index].1.stamp.identity == file.stamp.identity;
    matcher.claim(|file| own(file).filter(|index| is_same(file, *index)).collect())?;
    let by_identity = matcher.unclaimed_by(|_, position| position.stamp.identity);
    matcher.claim(|file| {
        let same = by_identity.get(&file.stamp.identity).into_iter().flatten().copied();
        same.filter(|index| stored[*index].0 != file.key).collect()
    })?;
    matcher.claim(|file| own(file).filter(|index| !is_same(file, *index)).collect())?;

    let names = Names {
        stored: &stored,
        unclaimed: matcher.unclaimed_by(|key, _| rotation::uncompressed(split(key).1)),
        known: former.iter().chain(files.iter().map(|file| &file.key)).map(|key| split(key).1).collect(),
    };
    // Dated folders hold files of one name, so in another folder the name needs a second sign.
    matcher.claim(|file| {
        let (mut candidates, folder) = (names.namesakes(file), split(&file.key).0);
        candidates.retain(|index| {
            let (key, position) = &stored[*index];
            split(key).0 == folder || position.stamp.gave_its_time_to(&file.stamp)
        });
        candidates.extend(names.originals(file));
        candidates
    })?;
    let moves: HashSet<_> = matcher.matched().filter_map(|(file, found)| folder_move(&found.key, &file.key)).collect();
    matcher.claim(|file| {
        let has_moved =
            |index: &usize| folder_move(&stored[*index].0, &file.key).is_some_and(|moved| moves.contains(&moved));
        if moves.is_empty() { Vec::new() } else { names.namesakes(file).into_iter().filter(has_moved).collect() }
    })?;

    // A file that was renamed and then compressed keeps nothing else but its time.
    let plain = matcher.unclaimed_by(|key, _| (!is_compressed(key)).then(|| split(key).0));
    let uncompressed = |file: &Listed| {
        plain.get(&Some(split(&file.key).0)).filter(|_| is_compressed(&file.key)).cloned().unwrap_or_default()
    };
    matcher.claim(|file| {
        uncompressed(file).into_iter().filter(|index| stored[*index].1.stamp.gave_its_time_to(&file.stamp)).collect()
    })?;

    let were_new: Vec<_> = matcher.found.iter().map(Option::is_none).collect();
    let in_format_1: Vec<_> = (0..stored.len()).filter(|index| !stored[*index].1.stamp.has_identity()).collect();
    matcher.claim(|_| in_format_1.clone())?;

    let mut doubts = Vec::new();
    for ((file, found), _) in files.iter().zip(&matcher.found).zip(were_new).filter(|(_, was_new)| *was_new) {
        if let Some(Match { key, .. }) = found {
            doubts.push(format!(
                "{} is taken to continue {} by its text alone, since an earlier release stored that position; \
                 if it is another file, land it with a --name of its own",
                file.shown, key.file.path
            ));
        } else if let Some((index, _)) = matcher.furthest(file, names.namesakes(file))? {
            doubts.push(format!(
                "{} starts with what has landed from {}, but is another file in another folder, so all of it lands; \
                 to have a moved file continue, move it with mv, or with cp -p once all of it has landed",
                file.shown, stored[index].0.file.path
            ));
        } else if let Some((index, _)) = matcher.furthest(file, uncompressed(file))? {
            doubts.push(format!(
                "{} starts with what has landed from {}, but has neither its name nor its time, so all of it lands; \
                 to have a compressed file continue, add only a number or a date to its name",
                file.shown, stored[index].0.file.path
            ));
        }
    }
    let unclaimed = stored.iter().zip(matcher.is_claimed).filter(|(_, is_claimed)| !is_claimed);
    Ok(Matches { found: matcher.found, unclaimed: unclaimed.map(|(stored, _)| stored.clone()).collect(), doubts })
}

impl<'a> Matcher<'a> {
    fn matched(&self) -> impl Iterator<Item = (&Listed, &Match)> {
        self.files.iter().zip(&self.found).filter_map(|(file, found)| Some((file, found.as_ref()?)))
    }

    fn unclaimed_by<K: Eq + std::hash::Hash>(&self, group: fn(&'a FileKey, &Position) -> K) -> HashMap<K, Vec<usize>> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (index, (key, position)) in self.stored.iter().enumerate().filter(|(index, _)| !self.is_claimed[*index]) {
            groups.entry(group(key, position)).or_default().push(index);
        }
        groups
    }

    /// Gives each file that has no position the furthest of its candidates that it continues.
    fn claim(&mut self, candidates: impl Fn(&Listed) -> Vec<usize>) -> Result<()> {
        for (number, file) in self.files.iter().enumerate() {
            if self.found[number].is_none()
                && let Some((index, rest)) = self.furthest(file, candidates(file))?
            {
                let (key, Position { mark, stamp }) = self.stored[index].clone();
                let position = Position { mark, stamp: Stamp { lineage: stamp.lineage, ..file.stamp } };
                (self.found[number], self.is_claimed[index]) = (Some(Match { key, position, rest }), true);
            }
        }
        Ok(())
    }

    fn furthest(&self, file: &Listed, mut candidates: Vec<usize>) -> Result<Option<(usize, Rest)>> {
        candidates.retain(|index| !self.is_claimed[*index]);
        candidates.sort();
        let marks: Vec<_> = candidates.iter().map(|index| self.stored[*index].1.mark).collect();
        let agreeing =
            agreeing(&file.path, &marks, self.format).with_context(|| format!("cannot read {}", file.shown))?;
        let mut agreeing = agreeing.into_iter().rev().map(|(number, rest)| (candidates[number], rest));
        Ok(agreeing.find(|(index, _)| !self.is_copy(file, &self.stored[*index])))
    }

    /// A file that is still in its old place has been copied or linked, and that makes a new file.
    fn is_copy(&self, file: &Listed, (key, Position { mark, stamp }): &(FileKey, Position)) -> bool {
        if *key == file.key || key.file.displaced.is_some() {
            return false;
        }
        let path = unescaped(&key.file.path);
        match fs::metadata(&path).ok().filter(fs::Metadata::is_file) {
            None => false,
            // Its folder was moved, and a symbolic link left in its place.
            Some(_) if fs::canonicalize(&path).is_ok_and(|target| target == file.path) => false,
            Some(there) if stamp.identity == file.stamp.identity => Stamp::of(&there).identity == stamp.identity,
            Some(_) => agreeing(&path, &[*mark], self.format).is_ok_and(|marks| !marks.is_empty()),
        }
    }
}

/// Finds positions by their files' names.
struct Names<'a> {
    stored: &'a [(FileKey, Position)],
    /// By name, without the ending of a compression.
    unclaimed: HashMap<&'a str, Vec<usize>>,
    known: HashSet<&'a str>,
}

impl Names<'_> {
    fn named(&self, name: &str) -> impl Iterator<Item = usize> {
        self.unclaimed.get(name).into_iter().flatten().copied()
    }

    /// Those that the file is a rotation of. They may be in any folder, as with logrotate's `olddir`.
    fn originals(&self, file: &Listed) -> Vec<usize> {
        rotation::originals(split(&file.key).1).iter().flat_map(|name| self.named(name)).collect()
    }

    /// Those with the file's name, or with an earlier number of the same rotation.
    fn namesakes(&self, file: &Listed) -> Vec<usize> {
        let (folder, name) = split(&file.key);
        let mut found: Vec<_> = self.named(rotation::uncompressed(name)).collect();
        let is_known = |name: &str| self.known.contains(name) || unescaped(&format!("{folder}/{name}")).is_file();
        for (lower, sign) in rotation::lower_numbers(name, is_known) {
            let was_plain = |index: &usize| split(&self.stored[*index].0).1 == lower;
            found.extend(self.named(&lower).filter(|index| sign == Sign::Original || was_plain(index)));
        }
        found
    }
}

pub fn is_compressed(key: &FileKey) -> bool {
    rotation::uncompressed(&key.file.path) != &*key.file.path
}

/// The folder and the name.
pub fn split(key: &FileKey) -> (&str, &str) {
    key.file.path.rsplit_once('/').unwrap_or_default()
}

/// The starts of two paths, in front of all that they have in common, if the files are in different folders.
fn folder_move(from: &FileKey, to: &FileKey) -> Option<(String, String)> {
    let (mut from, mut to) = (split(from).0, split(to).0);
    while let (Some(old), Some(new)) = (from.rsplit_once('/'), to.rsplit_once('/'))
        && old.1 == new.1
    {
        (from, to) = (old.0, new.0);
    }
    (from != to).then(|| (from.to_owned(), to.to_owned()))
}

/// The indexes of those of the sorted `marks` that the file's text agrees with, and what follows each.
pub fn agreeing(path: &Path, marks: &[Mark], reading: &Reading) -> io::Result<Vec<(usize, Rest)>> {
    let mut found = Vec::new();
    let Some(last) = marks.last() else { return Ok(found) };
    let Some(mut file) = listing::open(path)? else { return Ok(found) };
    let format = reading.format_of(&path.to_string_lossy(), &text::head(&mut file)?);
    let (mut text, mut progress) =
        (text::of_file(file, None, (format, reading.encoding), Checksums::AfterText)?, ReadSoFar::default());
    for (index, mark) in marks.iter().enumerate() {
        match progress.read_to(&mut text, mark.offset)? {
            reached if reached == *mark => found.push((index, Rest::More)),
            reached if reached.offset < mark.offset => return Ok(found),
            _ => {}
        }
    }
    let mut tail = Vec::new();
    // A failure is met again, and reported, when the file is read.
    let has_ended = text.take(64).read_to_end(&mut tail).is_ok_and(|count| count < 64);
    let only_separators = match format {
        Format::Json => frame::next(&tail, 0, Tail::Closed) == Frame::Nothing,
        Format::Avro | Format::Parquet => tail.is_empty(),
        Format::Raw | Format::Csv => matches!(&tail[..], b"" | b"\n" | b"\r\n"),
    };
    if has_ended && only_separators {
        found.iter_mut().filter(|(index, _)| marks[*index] == *last).for_each(|(_, rest)| *rest = Rest::Nothing);
    }
    Ok(found)
}
