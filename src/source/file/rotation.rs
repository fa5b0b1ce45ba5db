//! The names that a file may have had before it was rotated or compressed. No I/O.

const COMPRESSED: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];
const SEPARATORS: [char; 3] = ['.', '-', '_'];

pub fn uncompressed(name: &str) -> &str {
    COMPRESSED.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

/// A name cut around what a rotation put in it: `app` `.` `1` `.log`.
struct Rotated<'a> {
    stem: &'a str,
    separator: &'a str,
    label: &'a str,
    extension: &'a str,
}

impl Rotated<'_> {
    fn original(&self) -> String {
        format!("{}{}", self.stem, self.extension)
    }
}

/// A counter, a date or a time.
fn is_label(text: &str) -> bool {
    let is_part = |character: char| character.is_ascii_digit() || "-_.:+TZ".contains(character);
    matches!(text, "old" | "bak")
        || (text.starts_with(|first: char| first.is_ascii_digit()) && text.chars().all(is_part))
}

fn readings(name: &str) -> impl Iterator<Item = Rotated<'_>> {
    let name = uncompressed(name);
    [(name, "")].into_iter().chain(name.rfind('.').map(|dot| name.split_at(dot))).flat_map(|(start, extension)| {
        start
            .match_indices(SEPARATORS)
            .map(move |(at, separator)| Rotated { stem: &start[..at], separator, label: &start[at + 1..], extension })
            .filter(|rotated| is_label(rotated.label))
    })
}

/// The names that `name` is a rotation of: `app.log` for `app.log.1` or `app-2026-01-01.log.gz`.
pub fn originals(name: &str) -> Vec<String> {
    readings(name).map(|rotated| rotated.original()).collect()
}

/// The names from which later rotations lead to `name`: `app.log.1` for `app.log.2`. A date never changes.
///
/// A numbered series looks the same, so this takes a sign of rotation: a file with the original name, or
/// a compression that came with the last step.
pub fn lower_numbers(name: &str, is_known: impl Fn(&str) -> bool) -> Vec<(String, Sign)> {
    let mut names = Vec::new();
    for rotated in readings(name).filter(|rotated| rotated.label.len() <= 3 && !rotated.label.starts_with('0')) {
        let (Ok(number), Rotated { stem, separator, extension, .. }) = (rotated.label.parse::<u16>(), &rotated) else {
            continue;
        };
        let numbered = |number| format!("{stem}{separator}{number}{extension}");
        if is_known(&rotated.original()) {
            names.extend((0..number).map(|lower| (numbered(lower), Sign::Original)));
        } else if uncompressed(name) != name {
            names.push((numbered(number - 1), Sign::Compression));
        }
    }
    names
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Original,
    /// It holds only if the file with the lower number was not compressed.
    Compression,
}
