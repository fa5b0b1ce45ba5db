//! Decides what is read from each file, and which of the table's positions move to other names.

use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow, bail};

use super::cutter;
use super::known::Known;
use super::listing::{self, Input, Listed};
use super::matching::{self, Match, Matches, Rest};
use super::members::{Checksums, Verified};
use super::position::{self, FileKey, Mark, Position};
use super::reading::Reading;
use super::{rotation, sample, text};
use crate::delta::Ledger;
use crate::model::{FileField, Format, Positions};

/// How many replaced files are remembered for each path, since they may yet turn up elsewhere.
const GENERATIONS: i64 = 32;

#[derive(Default)]
pub struct Plan {
    /// The files that have something new.
    pub unread: Vec<FileToRead>,
    /// Positions that change because files were renamed or replaced.
    pub moves: Positions,
    pub remarks: Vec<String>,
    pub warnings: Vec<String>,
    pub files: usize,
}

pub struct FileToRead {
    pub file: Listed,
    pub from: Position,
}

impl Plan {
    pub fn new(input: &Input, positions: &Positions, ledger: &Ledger) -> Result<Self> {
        let (known, Input { root, pipeline, reading: format, .. }) = (Known::new(input, positions, ledger)?, input);
        let (mut stored, count) = (position::stored(pipeline, &known.positions), known.count());
        stored.retain(|key, _| !known.is_unchanged(&key.file));
        let Known { files, positions, .. } = known;
        let former = Vec::from_iter(FileKey::all(pipeline, &positions));
        let Matches { found, unclaimed, doubts } = matching::find(&files, stored, &former, format)?;
        let mut plan = Plan { files: count, warnings: doubts, ..Plan::default() };
        // These go over the cleared ones, since one file may take the name that another has left.
        let mut renamed = Positions::new();
        for (file, found) in files.into_iter().zip(found) {
            if let Some(Match { key, position, .. }) = found.as_ref().filter(|found| found.key != file.key) {
                let was = &key.file.path;
                plan.remarks.push(format!("{} starts with what has landed from {was}, and continues it", file.shown));
                plan.moves.extend(key.cleared());
                renamed.extend(file.key.at(*position));
            }
            if let Some(old) = unclaimed.get(&file.key) {
                if found.is_none() {
                    let remark = "no longer starts with what has landed from it, so all of it lands as new";
                    plan.remarks.push(format!("{} {remark}", file.shown));
                }
                if root.is_file() {
                    plan.warnings.extend(left_behind(&file, old, format));
                }
                let counter = file.key.id(FileField::Replacements);
                let count = positions.get(&counter).copied().unwrap_or(0);
                plan.moves.insert(counter, count + 1);
                plan.moves.extend(file.key.cleared());
                let mut displaced = file.key.clone();
                displaced.file.displaced = Some(count.rem_euclid(GENERATIONS) as u8);
                renamed.extend(displaced.at(*old));
            }
            let from = match found {
                Some(Match { rest: Rest::Nothing, position, .. }) => {
                    // It may have been touched, or replaced by a copy, and must be known when it is moved.
                    let mut stamped = file.key.at(position);
                    stamped.insert(file.key.id(FileField::Finished), file.version);
                    if stamped.iter().any(|(id, number)| positions.get(id) != Some(number)) {
                        renamed.extend(stamped);
                    }
                    continue;
                }
                Some(Match { position, .. }) => position,
                None => {
                    refuse_other_formats(&file, format)?;
                    Position { mark: Mark::default(), stamp: file.stamp }
                }
            };
            plan.unread.push(FileToRead { file, from });
        }
        plan.moves.extend(renamed);
        Ok(plan)
    }
}

/// How much of each file, under its present name, one of many tables has beyond what their root has.
pub fn reached(input: &Input, table: &Positions, root: &Positions) -> Result<Positions> {
    let Input { pipeline, reading: format, .. } = input;
    let ahead = position::ahead(pipeline, table, root);
    if ahead.is_empty() {
        return Ok(Positions::new());
    }
    let files = listing::list(input, |_| Ok(true))?;
    let former: Vec<_> = FileKey::all(pipeline, root).chain(FileKey::all(pipeline, table)).collect();
    let found = matching::find(&files, ahead, &former, format)?.found;
    Ok(files.iter().zip(found).filter_map(|(file, found)| Some(file.key.at(found?.position))).flatten().collect())
}

/// A warning, if the file that was at this one's path lies beside it with lines that have not landed.
fn left_behind(file: &Listed, old: &Position, format: &Reading) -> Option<String> {
    let (folder, name) = (file.path.parent()?, matching::split(&file.key).1);
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path()).filter(|path| path.is_file());
    let rotated = paths.filter_map(|path| Listed::new(&path, &file.key.pipeline).ok()).find(|other| {
        let other_name = matching::split(&other.key).1;
        let is_rotation = other.stamp.identity == old.stamp.identity
            || rotation::uncompressed(other_name) == name
            || rotation::originals(other_name).iter().any(|original| original == name);
        is_rotation
            && matching::agreeing(&other.path, &[old.mark], format).is_ok_and(|found| found == [(0, Rest::More)])
    })?;
    Some(format!(
        "{} was rotated to {}, whose last lines have not landed; give their folder in place of the file",
        file.shown, rotated.shown
    ))
}

fn refuse_other_formats(file: &Listed, reading: &Reading) -> Result<()> {
    let head = listing::open(&file.path).and_then(|file| file.map(|mut file| text::head(&mut file)).transpose());
    let format = reading.format_of(
        &file.key.file.path,
        &head.with_context(|| format!("cannot read {}", file.shown))?.unwrap_or_default(),
    );
    if format == Format::Parquet {
        let opened = listing::open(&file.path).and_then(|file| file.as_ref().map(cutter::metadata).transpose());
        return opened.map(drop).map_err(|error| {
            anyhow!("cannot read {}: {error}; put a sound copy in its place, and run again", file.shown)
        });
    }
    if !matches!(format, Format::Json | Format::Avro) {
        return Ok(());
    }
    let wrong_format = |checksums| {
        let mut sample = Vec::new();
        let read = listing::open(&file.path).and_then(|file| {
            let Some(file) = file else { return Ok(()) };
            text::read_some(
                &mut text::of_file(file, None, (format, reading.encoding), checksums)?,
                sample::SAMPLE_BYTES as u64,
                &mut sample,
            )
        });
        match read {
            // Damage is reported when the file is read.
            Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
            _ => Ok(sample::wrong_format(&sample, format)),
        }
        .with_context(|| format!("cannot read {}", file.shown))
    };
    // Damaged text may look like anything, but verifying it is worth its cost only once it looks wrong.
    if wrong_format(Checksums::AfterText)?.is_some()
        && let Some(why) = wrong_format(Checksums::BeforeText(Verified::default()))?
    {
        bail!("{} {why}", file.shown);
    }
    Ok(())
}
