//! A path with placeholders, and the table that it names for each change.

use anyhow::Result;
use wildmatch::WildMatch;

use crate::delta::{Location, Store};
use crate::format::Route;
use crate::sink::DeadLetters;

pub const ROOT: &str = "_pipelines";
/// A folder's name is at most 255 bytes.
const SEGMENT_BYTES: usize = 240;

/// The part of a path after its fixed prefix.
#[derive(Clone, Debug)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Topic,
    Db,
    Schema,
    Table,
    Route,
}

const PLACEHOLDERS: [(&str, Part); 5] = [
    ("route", Part::Route),
    ("topic", Part::Topic),
    ("db", Part::Db),
    ("schema", Part::Schema),
    ("table", Part::Table),
];

/// Where a pipeline writes: one table, or many under a prefix.
#[derive(Clone, Debug)]
pub struct Address {
    pub location: Location,
    pub template: Option<Template>,
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((first, _)) = placeholder(text) else { return Ok(Self { location: text.parse()?, template: None }) };
        let (prefix, mut rest) = text.split_at(text[..first].rfind('/').map_or(0, |slash| slash + 1));
        rest = rest.trim_end_matches('/');
        if rest.split('/').any(|segment| matches!(segment, "" | "." | "..")) {
            return Err("after a placeholder, each folder in the path needs a name".to_owned());
        }
        let mut parts = Vec::new();
        while let Some((start, name)) = placeholder(rest) {
            let known = PLACEHOLDERS.iter().find(|(known, _)| *known == name);
            let (_, part) = known.ok_or_else(|| {
                format!("{{{name}}} is not a placeholder; use {{topic}}, {{db}}, {{schema}}, {{table}} or {{route}}")
            })?;
            parts.extend([Part::Text(rest[..start].to_owned()), part.clone()]);
            rest = &rest[start + name.len() + 2..];
        }
        parts.push(Part::Text(rest.to_owned()));
        Ok(Self { location: if prefix.is_empty() { "." } else { prefix }.parse()?, template: Some(Template(parts)) })
    }
}

impl Address {
    /// The table that holds the positions, and the dead letters. `place` is the location's store.
    pub fn root(&self, place: &Store, elsewhere: Option<Store>) -> Result<(Store, DeadLetters)> {
        let (root, elsewhere) = match self.template {
            Some(_) => (place.child(ROOT)?, Some(elsewhere.map_or_else(|| place.child(DeadLetters::FOLDER), Ok)?)),
            None => (place.clone(), elsewhere),
        };
        let letters = DeadLetters::new(&root, elsewhere)?;
        Ok((root, letters))
    }

    /// As it is written in any folder.
    pub fn absolute(&self) -> String {
        let Location::Folder(folder) = &self.location else { return self.to_string() };
        Self { location: Location::Folder(std::path::absolute(folder).unwrap_or(folder.clone())), ..self.clone() }
            .to_string()
    }

    /// The folders of the tables that the placeholders could have named.
    pub async fn discover(&self, place: &Store) -> Result<Vec<String>> {
        let Some(pattern) = self.template.as_ref().map(Template::wildcards) else { return Ok(Vec::new()) };
        let mut found = vec![String::new()];
        for segment in pattern.split('/').chain(["_delta_log"]) {
            let is_wanted = |name: &String| {
                WildMatch::new(segment).matches(name) && name.starts_with('_') == segment.starts_with('_')
            };
            for folder in std::mem::take(&mut found) {
                found.extend(
                    place.folders(&folder).await?.into_iter().filter(is_wanted).map(|name| format!("{folder}{name}/")),
                );
            }
        }
        found.sort();
        Ok(found.iter().map(|log| log.trim_end_matches("/_delta_log/").to_owned()).collect())
    }
}

/// The first word in braces, and where its brace is.
fn placeholder(text: &str) -> Option<(usize, &str)> {
    text.match_indices('{').find_map(|(start, _)| {
        let (name, _) = text[start + 1..].split_once('}')?;
        (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic())).then_some((start, name))
    })
}

impl Template {
    /// Whether it has a name that only change events carry.
    pub fn needs_events(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Db | Part::Schema | Part::Table))
    }

    /// With a `*` for each placeholder.
    pub fn wildcards(&self) -> String {
        self.0.iter().map(|part| if let Part::Text(text) = part { text } else { "*" }).collect()
    }

    pub fn needs_routes(&self) -> bool {
        self.0.contains(&Part::Route)
    }

    pub fn needs_topics(&self) -> bool {
        self.0.contains(&Part::Topic)
    }

    /// What the placeholders stand for in a folder that they have named.
    pub fn values(&self, folder: &str) -> Option<Vec<String>> {
        let part =
            |part: &Part| if let Part::Text(text) = part { regex_lite::escape(text) } else { "([^/]+?)".to_owned() };
        let pattern = regex_lite::Regex::new(&format!("^{}$", self.0.iter().map(part).collect::<String>())).ok()?;
        Some(pattern.captures(folder)?.iter().skip(1).flatten().map(|value| value.as_str().to_owned()).collect())
    }

    /// Whether two tables that differ in these placeholders also differ in the other's.
    pub fn is_within(&self, other: &Self) -> bool {
        self.0.iter().all(|part| matches!(part, Part::Text(_)) || other.0.contains(part))
    }

    /// The table's folder under the prefix, or why there is none.
    pub fn fill(&self, route: &Route) -> Result<String, String> {
        let mut path = String::new();
        for part in &self.0 {
            let name = match part {
                Part::Text(text) => {
                    path += text;
                    continue;
                }
                Part::Topic => route.topic.as_ref(),
                Part::Db => route.db.as_ref(),
                Part::Schema => route.schema.as_ref().or(route.db.as_ref()),
                Part::Table | Part::Route => route.table.as_ref(),
            };
            let name = name.filter(|name| !name.is_empty());
            escape(
                name.ok_or_else(|| format!("it has no name for {}; leave that out of the table's path", part))?,
                &mut path,
            );
        }
        match path.split('/').any(|segment| segment.len() > SEGMENT_BYTES) {
            true => {
                Err("its table's name is too long for a folder; shorten it with a topic routing transform".to_owned())
            }
            false => Ok(path),
        }
    }
}

/// A name from the data stays one folder's name, which is neither hidden nor one of ours.
fn escape(name: &str, path: &mut String) {
    for (index, character) in name.chars().enumerate() {
        if character.is_alphanumeric() || character == '-' || (index > 0 && matches!(character, '_' | '.')) {
            path.push(character);
        } else {
            character.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| *path += &format!("~{byte:02X}"));
        }
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            _ => PLACEHOLDERS.iter().filter(|(_, part)| part == self).try_for_each(|(name, _)| write!(f, "{{{name}}}")),
        }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(template) = &self.template else { return self.location.fmt(f) };
        write!(f, "{}/", self.location.to_string().trim_end_matches('/'))?;
        template.0.iter().try_for_each(|part| part.fmt(f))
    }
}
