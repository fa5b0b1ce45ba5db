//! Finds the files under a path.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use super::position::{FileKey, Stamp, birth_time, hash};
use super::reading::{Glob, Reading};
use crate::model::FileId;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'#');

pub struct Listed {
    pub shown: String,
    pub path: PathBuf,
    pub key: FileKey,
    pub stamp: Stamp,
    pub size: u64,
    /// Changes with any change to it. A file that has been read to its end is not opened while this stays.
    pub version: i64,
    /// The columns that its folders give.
    pub folders: Arc<[u8]>,
    inode: u64,
    born: Option<i64>,
}

impl Listed {
    pub fn new(path: &Path, pipeline: &Arc<str>) -> io::Result<Self> {
        let (shown, path) = (path.display().to_string(), fs::canonicalize(path)?);
        let metadata = fs::metadata(&path)?;
        let escaped = percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string();
        let key = FileKey { pipeline: pipeline.clone(), file: FileId { path: escaped.into(), displaced: None } };
        let (stamp, size, inode, born) = (Stamp::of(&metadata), metadata.len(), metadata.ino(), birth_time(&metadata));
        let version = hash(&[stamp.identity, stamp.modified, size as i64, metadata.ctime(), metadata.ctime_nsec()]);
        Ok(Self { shown, path, key, stamp, size, version, folders: Arc::default(), inode, born })
    }

    /// The file, unless its path has been given to another since the listing.
    pub fn open(&self) -> io::Result<Option<File>> {
        let Some(file) = open(&self.path)? else { return Ok(None) };
        let metadata = file.metadata()?;
        Ok((metadata.ino() == self.inode && birth_time(&metadata) == self.born).then_some(file))
    }
}

pub fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// A path as it is stored in a position's name.
pub fn unescaped(path: &str) -> PathBuf {
    std::ffi::OsString::from_vec(percent_decode_str(path).collect()).into()
}

/// What a pipeline reads.
#[derive(Clone)]
pub struct Input {
    pub root: PathBuf,
    pub glob: Option<Glob>,
    pub pipeline: Arc<str>,
    pub reading: Reading,
}

/// The files that are `wanted` in order of name, without hidden ones and without Delta tables.
pub fn list(
    Input { root, glob, pipeline, reading }: &Input,
    mut is_wanted: impl FnMut(&Listed) -> Result<bool>,
) -> Result<Vec<Listed>> {
    let wanted = |entry: &walkdir::DirEntry| {
        let hidden = matches!(entry.file_name().as_bytes().first(), Some(b'.' | b'_'));
        entry.depth() == 0 || !(hidden || (entry.file_type().is_dir() && entry.path().join("_delta_log").is_dir()))
    };
    let mut files = Vec::new();

    for entry in walkdir::WalkDir::new(root).follow_links(true).into_iter().filter_entry(wanted) {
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
        let relative = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_string_lossy();
        if !entry.file_type().is_file() || glob.as_ref().is_some_and(|glob| !glob.matches(&relative)) {
            continue;
        }
        let file =
            Listed::new(entry.path(), pipeline).with_context(|| format!("cannot read {}", entry.path().display()))?;
        if is_wanted(&file)? {
            files.push(Listed { folders: reading.folders(&relative), ..file });
        }
    }
    files.sort_by(|a, b| Path::new(&a.shown).cmp(Path::new(&b.shown)));
    let mut seen = std::collections::HashSet::new();
    files.retain(|file| seen.insert(file.key.file.path.clone()));
    Ok(files)
}
