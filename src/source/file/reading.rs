//! How a file is to be read, by the options and by its name.

use std::sync::Arc;

use encoding_rs::Encoding;
use percent_encoding::percent_decode_str;

use super::rotation;
use crate::format::csv::Hints;
use crate::json::{Number, quote};
use crate::model::Format;

/// What Hive and Spark write for a partition's null.
const NO_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// `None` leaves it to each file.
    pub format: Option<Format>,
    pub encoding: Option<&'static Encoding>,
    pub csv: Hints,
}

impl Reading {
    /// `head` is the file's first bytes, since Athena gives its Parquet files no suffix.
    pub fn format_of(&self, name: &str, head: &[u8]) -> Format {
        let name = name.to_lowercase();
        let names = [rotation::uncompressed(&name).to_owned()]
            .into_iter()
            .chain(rotation::originals(name.rsplit('/').next().unwrap_or_default()));
        let is_csv = names.into_iter().any(|name| [".csv", ".tsv"].iter().any(|suffix| name.ends_with(suffix)));
        self.format.unwrap_or(match () {
            () if head.starts_with(b"PAR1") || name.ends_with(".parquet") => Format::Parquet,
            () if is_csv => Format::Csv,
            () => Format::Json,
        })
    }

    /// The columns that the folders of a relative path give, as in a [layout](crate::model::FileLayout).
    pub fn folders(&self, path: &str) -> Arc<[u8]> {
        let folders =
            path.rsplit_once('/').filter(|_| self.format != Some(Format::Raw)).map_or("", |(folders, _)| folders);
        let member = |(name, value): (&str, &str)| {
            let [name, value] = [name, value].map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
            // A month's or an hour's number is padded, so that its folders sort.
            let digits = if let [b'0', last @ b'0'..=b'9'] = value.as_bytes() {
                std::slice::from_ref(last)
            } else {
                value.as_bytes()
            };
            let json = match Number::in_string(digits).filter(Number::is_integer) {
                Some(number) => number.text.to_vec(),
                None if value == NO_VALUE || value.is_empty() => b"null".to_vec(),
                None => quote(&value),
            };
            [&quote(&name)[..], b":", &json, b","].concat()
        };
        folders
            .split('/')
            .filter_map(|folder| folder.split_once('='))
            .filter(|(name, _)| !name.is_empty())
            .flat_map(member)
            .collect()
    }
}

/// Chooses files under a folder: `*` and `?` within a name, and `**` for any folders.
#[derive(Clone, Debug)]
pub struct Glob(Vec<String>);

impl Glob {
    /// The folders before the first wildcard, and the rest if there is one.
    pub fn split(path: &str) -> (&str, Option<Self>) {
        let Some(wildcard) = path.find(['*', '?']) else { return (path, None) };
        let (folder, rest) = path.split_at(path[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        (folder, Some(Self::new(rest)))
    }

    pub fn new(pattern: &str) -> Self {
        Self(pattern.split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }

    /// How many names it has.
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// Whether it names a relative path, or a folder that holds it.
    pub fn matches(&self, path: &str) -> bool {
        let names = Vec::from_iter(path.split('/'));
        let mut reached = vec![0];
        for pattern in &self.0 {
            let takes =
                |at: &usize| names.get(*at).is_some_and(|name| wildmatch::WildMatch::new(pattern).matches(name));
            reached = match (pattern == "**", reached.first()) {
                (true, Some(first)) => (*first..=names.len()).collect(),
                _ => reached.into_iter().filter(takes).map(|at| at + 1).collect(),
            };
        }
        !reached.is_empty()
    }
}
