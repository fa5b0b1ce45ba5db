//! The values that were taken out of a record, which its message's key or attributes may repeat.

use serde_json::Value;

use crate::json::string;

/// A shorter value is equal to a key by chance, and a value must be twice as long to be sought inside one.
const TELLING_BYTES: usize = 3;
/// Bounds the search. Past it, a text is taken to hold a value.
const MAX_COMPARED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Removed {
    /// Each field's value, as JSON.
    fields: Vec<Vec<u8>>,
    /// The strings and numbers in the first `expanded` of them.
    scalars: Vec<String>,
    expanded: usize,
    compared: usize,
}

impl Removed {
    pub fn add(&mut self, json: &[u8]) {
        self.fields.push(json.to_vec());
    }

    pub fn count(&self) -> usize {
        self.fields.len()
    }

    pub fn is_in(&mut self, text: &[u8]) -> bool {
        for json in &self.fields[self.expanded..] {
            match json.first() {
                // A number is taken as it was written, with every digit.
                Some(b'-' | b'0'..=b'9') => self.scalars.push(String::from_utf8_lossy(json).into_owned()),
                _ => collect(serde_json::from_slice(json).unwrap_or_default(), &mut self.scalars),
            }
        }
        self.expanded = self.fields.len();
        self.compared = self.compared.saturating_add(self.scalars.len().saturating_mul(text.len() + 1));
        let text = string(text).unwrap_or_else(|| String::from_utf8_lossy(text));
        let holds = |value: &String| match value.len() / TELLING_BYTES {
            0 => false,
            1 => text == **value,
            _ => text.contains(value),
        };
        self.compared > MAX_COMPARED_BYTES || self.scalars.iter().any(holds)
    }
}

fn collect(value: Value, scalars: &mut Vec<String>) {
    match value {
        Value::String(text) => scalars.push(text),
        Value::Number(number) => scalars.push(number.to_string()),
        Value::Array(items) => items.into_iter().for_each(|item| collect(item, scalars)),
        Value::Object(fields) => fields.into_iter().for_each(|(_, value)| collect(value, scalars)),
        Value::Null | Value::Bool(_) => {}
    }
}
