//! A TOML file's keys and values as text, each with its line, and with `${VAR}` filled in.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// What is wrong, and on which line.
pub type Mistake = (usize, String);

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    /// One value, or an array's. A variable gave a part of those at the `filled` indices, so nothing may repeat them.
    Texts {
        texts: Vec<String>,
        filled: Vec<usize>,
    },
    Table(Vec<Entry>),
}

impl Entry {
    pub fn table(&self) -> Result<&[Entry], Mistake> {
        match &self.value {
            Value::Table(entries) => Ok(entries),
            Value::Texts { .. } => {
                Err((self.line, format!("{:?} must be a table, with a [heading] of its own", self.key)))
            }
        }
    }

    pub fn text(&self) -> Result<&str, Mistake> {
        match &self.value {
            Value::Texts { texts, .. } if texts.len() == 1 => Ok(&texts[0]),
            _ => Err((self.line, format!("{:?} takes one value", self.key))),
        }
    }

    /// This key is none of `known`.
    pub fn unknown<'a>(&self, known: impl IntoIterator<Item = &'a str>, otherwise: &str) -> Mistake {
        let likeness = |name: &&str| (strsim::jaro_winkler(&self.key, name) * 1000.0) as u32;
        let nearest = known.into_iter().max_by_key(likeness).filter(|name| likeness(name) > 800);
        (
            self.line,
            format!(
                "there is no key {:?} here; {}",
                self.key,
                nearest.map_or(otherwise.to_owned(), |name| format!("did you mean {name:?}?"))
            ),
        )
    }
}

pub fn parse(text: &str) -> Result<Vec<Entry>, Mistake> {
    let table = DeTable::parse(text).map_err(|error| {
        (
            line_at(text, error.span().map_or(0, |span| span.start)),
            format!("this is not TOML: {}", error.message().replace('\n', "; ")),
        )
    })?;
    entries(table.get_ref(), text)
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn entries(table: &DeTable, text: &str) -> Result<Vec<Entry>, Mistake> {
    let mut found = Vec::new();
    for (key, value) in table {
        let line = line_at(text, key.span().start);
        let value = match value.get_ref() {
            DeValue::Table(inner) => Value::Table(entries(inner, text)?),
            other => {
                let items: Vec<&Spanned<DeValue>> =
                    other.as_array().map_or(vec![value], |items| items.iter().collect());
                let written = items.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>();
                let written = written.ok_or_else(|| {
                    (line, format!("{:?} takes a value or a list of values, with nothing nested", key.get_ref()))
                })?;
                let texts = written
                    .iter()
                    .map(|text| expand(text))
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(|why| (line, why))?;
                Value::Texts {
                    filled: (0..texts.len()).filter(|index| texts[*index] != written[*index]).collect(),
                    texts,
                }
            }
        };
        found.push(Entry { key: key.get_ref().to_string(), line, value });
    }
    found.sort_by_key(|entry| entry.line);
    Ok(found)
}

fn scalar(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}

/// `$${` stands for `${` itself. What a variable holds is never expanded again.
fn expand(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            (expanded, text) = (expanded + before + "${", rest);
            continue;
        }
        let (name, after) = rest.split_once('}').ok_or("a ${ has no closing }; write $${ for the text itself")?;
        let value = std::env::var(name)
            .map_err(|_| format!("the variable {name:?} is not set; set it, or write the value here"))?;
        (expanded, text) = (expanded + before + &value, after);
    }
    Ok(expanded + text)
}
