//! Decides where each file continues, by comparing the files with the table's positions.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use super::chunks::Progress;
use super::position::{FileKey, Mark, stored_marks};
use super::sample;
use super::text;
use crate::record::frame::{self, Frame, Tail};
use crate::record::{FileField, FileId, Format, Positions};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'#');
/// How many replaced files are remembered for each path, since they may yet turn up elsewhere.
const GENERATIONS: i64 = 32;

#[derive(Default)]
pub struct Plan {
    /// The files that have something new.
    pub steps: Vec<Step>,
    /// Positions that change because files were renamed or replaced.
    pub moves: Positions,
    /// How much of each file, under its present name, has landed.
    pub reached: Positions,
    pub remarks: Vec<String>,
    pub files: usize,
}

pub struct Step {
    pub shown: String,
    pub key: FileKey,
    pub from: Mark,
    pub size: u64,
    path: PathBuf,
    inode: u64,
}

impl Step {
    /// The file, unless its path has been given to another since the plan was made.
    pub fn open(&self) -> io::Result<Option<File>> {
        let Some(file) = open(&self.path)? else { return Ok(None) };
        Ok((file.metadata()?.ino() == self.inode).then_some(file))
    }
}

fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

impl Plan {
    pub fn new(root: &Path, pipeline: &str, format: Format, positions: &Positions) -> Result<Self> {
        // Marks that no file at hand has been matched with yet.
        let mut unclaimed = stored_marks(pipeline, positions);
        let files = list(root, &pipeline.into())?;
        let mut plan = Plan { files: files.len(), ..Plan::default() };

        let mut found = Vec::new();
        for step in &files {
            let own: Vec<Mark> = unclaimed.get(&step.key).copied().into_iter().collect();
            let matched = find_mark(&step.path, &own, format).with_context(|| format!("cannot read {}", step.shown))?;
            if matched.is_some() {
                unclaimed.remove(&step.key);
            }
            found.push(matched);
        }

        let mut renamed = Positions::new();
        let mut marks: Vec<Mark> = unclaimed.values().copied().collect();
        marks.sort();
        for (step, found) in files.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
            let matched =
                find_mark(&step.path, &marks, format).with_context(|| format!("cannot read {}", step.shown))?;
            let Some((mark, _)) = matched else { continue };
            // A file that is still in its old place has been copied, and a copy is a new file.
            let gone = |(key, stored): &(&FileKey, &Mark)| **stored == mark && !still_holds(&key.file, mark, format);
            if let Some(old) = unclaimed.iter().find(gone).map(|(key, _)| key.clone()) {
                let was = &old.file.path;
                plan.remarks.push(format!("{} starts with what has landed from {was}, and continues it", step.shown));
                unclaimed.remove(&old);
                plan.moves.extend(old.at(Mark::default()));
                renamed.extend(step.key.at(mark));
                *found = matched;
            }
        }

        for (mut step, found) in files.into_iter().zip(found) {
            if let Some(old) = unclaimed.get(&step.key) {
                if found.is_none() {
                    let remark = "no longer starts with what has landed from it, so all of it lands as new";
                    plan.remarks.push(format!("{} {remark}", step.shown));
                }
                let counter = step.key.id(FileField::Replacements);
                let count = positions.get(&counter).copied().unwrap_or(0);
                plan.moves.insert(counter, count + 1);
                plan.moves.extend(step.key.at(Mark::default()));
                let mut displaced = step.key.clone();
                displaced.file.displaced = Some(count.rem_euclid(GENERATIONS) as u8);
                renamed.extend(displaced.at(*old));
            }
            plan.reached.extend(found.iter().flat_map(|(mark, _)| step.key.at(*mark)));
            match found {
                Some((_, Rest::Nothing)) => continue,
                Some((mark, Rest::More)) => step.from = mark,
                None if format != Format::Raw => refuse_other_formats(&step, format)?,
                None => {}
            }
            plan.steps.push(step);
        }
        plan.moves.extend(renamed);
        Ok(plan)
    }
}

/// The files under `root` in order of name, without hidden ones and without Delta tables.
fn list(root: &Path, pipeline: &Arc<str>) -> Result<Vec<Step>> {
    let wanted = |entry: &walkdir::DirEntry| {
        let hidden = matches!(entry.file_name().as_bytes().first(), Some(b'.' | b'_'));
        entry.depth() == 0 || !(hidden || entry.path().join("_delta_log").is_dir())
    };
    let mut steps = Vec::new();
    let mut seen = std::collections::BTreeSet::new();
    for entry in walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(wanted) {
        let entry = match entry {
            Ok(entry) => entry,
            // A link that leads nowhere or in a circle, or a file that went away just now.
            Err(error) if error.depth() > 0 && error.io_error().is_none_or(|io| io.kind() == ErrorKind::NotFound) => {
                continue;
            }
            Err(error) => {
                let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                bail!(
                    "cannot read {}: {cause}; check the path and its permissions",
                    error.path().unwrap_or(root).display()
                );
            }
        };
        if !entry.file_type().is_file() {
            continue;
        }
        let shown = entry.path().display().to_string();
        let path = fs::canonicalize(entry.path()).with_context(|| format!("cannot read {shown}"))?;
        let metadata = fs::metadata(&path).with_context(|| format!("cannot read {shown}"))?;
        let escaped = percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string();
        let key = FileKey { pipeline: pipeline.clone(), file: FileId { path: escaped.into(), displaced: None } };
        if seen.insert(key.clone()) {
            steps.push(Step { shown, key, from: Mark::default(), size: metadata.len(), path, inode: metadata.ino() });
        }
    }
    Ok(steps)
}

#[derive(Clone, Copy)]
enum Rest {
    Nothing,
    More,
}

/// The furthest of the sorted `marks` that the file's text agrees with, and what follows it.
fn find_mark(path: &Path, marks: &[Mark], format: Format) -> io::Result<Option<(Mark, Rest)>> {
    let (Some(last), Some(file)) = (marks.last(), open(path)?) else { return Ok(None) };
    let mut text = text::open(file, format)?;
    let (mut progress, mut found) = (Progress::default(), None);
    for mark in marks {
        match progress.read_to(&mut text, mark.offset)? {
            reached if reached == *mark => found = Some((*mark, Rest::More)),
            reached if reached.offset < mark.offset => return Ok(found),
            _ => {}
        }
    }
    if let Some((mark, rest)) = &mut found
        && mark == last
    {
        let mut tail = Vec::new();
        text::read_some(&mut text, 64, &mut tail)?;
        let only_separators = match format {
            Format::Json => frame::next(&tail, 0, Tail::Closed) == Frame::Nothing,
            Format::Avro => tail.is_empty(),
            Format::Raw => matches!(&tail[..], b"" | b"\n" | b"\r\n"),
        };
        if tail.len() < 64 && only_separators {
            *rest = Rest::Nothing;
        }
    }
    Ok(found)
}

fn still_holds(file: &FileId, mark: Mark, format: Format) -> bool {
    let path = PathBuf::from(std::ffi::OsString::from_vec(percent_decode_str(&file.path).collect()));
    file.displaced.is_none() && path.is_file() && matches!(find_mark(&path, &[mark], format), Ok(Some(_)))
}

fn refuse_other_formats(step: &Step, format: Format) -> Result<()> {
    let mut sample = Vec::new();
    let read = open(&step.path).and_then(|file| match file {
        Some(file) => text::read_some(&mut text::open(file, format)?, sample::SAMPLE_BYTES as u64, &mut sample),
        None => Ok(()),
    });
    read.with_context(|| format!("cannot read {}", step.shown))?;
    match sample::wrong_format(&sample, format) {
        Some(why) => bail!("{} {why}", step.shown),
        None => Ok(()),
    }
}
