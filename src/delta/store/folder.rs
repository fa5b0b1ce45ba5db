//! What only a table in a folder needs.

use std::path::Path;

use anyhow::{Context, Result};

use super::{Store, StoredObject};
use crate::model::Timestamp;

impl StoredObject {
    /// The name that a staging file was to get. A write that is killed leaves one, as `NAME#1`.
    pub fn staged_as(&self) -> Option<&str> {
        let (name, number) = self.path.rsplit_once('#')?;
        number.parse::<u32>().is_ok().then_some(name)
    }
}

impl Store {
    fn folder(&self) -> Option<&Path> {
        Some(Path::new(self.identity())).filter(|root| root.is_absolute())
    }

    /// False for what a folder only links to.
    pub fn contains(&self, relative: &str) -> bool {
        self.folder()
            .is_none_or(|root| root.join(relative).canonicalize().is_ok_and(|real| real == root.join(relative)))
    }

    /// The staging files, which no listing shows.
    pub(super) fn staged(&self) -> Vec<StoredObject> {
        let Some(root) = self.folder() else { return Vec::new() };
        let object = |entry: walkdir::DirEntry| {
            let path = entry.path().strip_prefix(root).ok()?.to_str().filter(|path| path.contains('#'))?.to_owned();
            let file = entry.metadata().ok().filter(std::fs::Metadata::is_file)?;
            let modified = chrono::DateTime::<chrono::Utc>::from(file.modified().ok()?).timestamp_micros();
            Some(StoredObject { path, size: file.len(), modified: Timestamp(modified), tag: None })
        };
        let walk = walkdir::WalkDir::new(root).into_iter().flatten();
        walk.filter_map(object).filter(|object| object.staged_as().is_some()).collect()
    }

    /// False if it is no staging file.
    pub(super) fn delete_if_staged(&self, object: &StoredObject) -> Result<bool> {
        let Some(root) = self.folder().filter(|_| object.staged_as().is_some()) else { return Ok(false) };
        match std::fs::remove_file(root.join(&object.path)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(true),
            outcome => outcome.map(|()| true).with_context(|| format!("cannot delete {}/{}", self.name, object.path)),
        }
    }

    /// A partition's folder has its value in its name.
    pub fn remove_empty_folders(&self) {
        let walk =
            self.folder().into_iter().flat_map(|root| walkdir::WalkDir::new(root).min_depth(1).contents_first(true));
        for entry in
            walk.flatten().filter(|it| it.file_type().is_dir() && it.file_name().as_encoded_bytes().contains(&b'='))
        {
            // It fails unless the folder is empty.
            let _ = std::fs::remove_dir(entry.path());
        }
    }

    /// A folder inside the table may have permissions of its own.
    pub fn check_folder(&self, relative: &str) -> Result<()> {
        let Some(folder) = self.folder().map(|root| root.join(relative)).filter(|folder| folder.is_dir()) else {
            return Ok(());
        };
        tempfile::tempfile_in(folder)
            .map(drop)
            .with_context(|| format!("cannot write in {}/{relative}; check its permissions", self.name))
    }
}
