//! A value is hashed as its column would have held it, and not as its connector spells it.

use super::Shape;
use super::logical::Logical;
use super::mongo::{canonical, plain};
use crate::format::Hashing;
use crate::json::{Number, members};

/// The JSON for a converted value's hash. A decimal has been put in quotes, and is a number all the same.
pub(super) fn unquoted_number(converted: &[u8]) -> &[u8] {
    let inside = converted.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
    inside.filter(|text| Number::scan(text).is_some_and(|it| it.text.len() == text.len())).unwrap_or(converted)
}

/// The plain JSON for an object that stands for one of MongoDB's values.
pub fn plain_value(json: &[u8]) -> Option<Vec<u8>> {
    Some(plain(&canonical(serde_json::from_slice(json).ok()?)))
        .filter(|it| !it.is_object())
        .map(|it| it.to_string().into())
}

impl Hashing {
    /// The text with the hashed fields of these rows converted. They are slices of it, and in its order.
    pub(in crate::format) fn readied(&self, text: &[u8], rows: &[(&[u8], &Shape)]) -> Vec<u8> {
        let (mut out, mut end) = (Vec::new(), 0);
        for (row, shape) in rows.iter().filter(|(row, _)| text.as_ptr_range().contains(&row.as_ptr())) {
            for field in members(row).unwrap_or_default().iter().filter(|field| self.touches(&field.name)) {
                let logical = shape.logical.get(&*field.name).copied().unwrap_or(Logical::Plain);
                let start = field.value.as_ptr().addr() - text.as_ptr().addr();
                if let Some(converted) = logical.convert(field.value).ok().flatten().filter(|_| start >= end) {
                    out.extend([&text[end..start], unquoted_number(&converted)].concat());
                    end = start + field.value.len();
                }
            }
        }
        [&out, &text[end..]].concat()
    }
}
