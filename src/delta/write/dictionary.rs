//! Hands the Parquet writer short strings that repeat as dictionaries. It would hash and copy each one,
//! which takes several times as long as looking one up as a number.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, DictionaryArray, ListArray, StringArray, StructArray, UInt8Array};
use arrow_schema::{DataType, Field, FieldRef};

/// Fewer are not worth a dictionary.
const LEAST_VALUES: usize = 512;
const MOST_DISTINCT: u8 = 64;

/// The same values, at any depth.
pub fn with_dictionaries(field: &FieldRef, values: &ArrayRef) -> (FieldRef, ArrayRef) {
    let changed: Option<ArrayRef> = match values.data_type() {
        DataType::Utf8 if values.len() >= LEAST_VALUES => dictionary(values.as_string()),
        DataType::Struct(fields) if !fields.is_empty() => {
            let members = fields.iter().zip(values.as_struct().columns());
            let (fields, members): (Vec<_>, _) =
                members.map(|(field, values)| with_dictionaries(field, values)).unzip();
            StructArray::try_new(fields.into(), members, values.nulls().cloned()).ok().map(|it| Arc::new(it) as _)
        }
        DataType::List(item) => {
            let list = values.as_list::<i32>();
            let (item, items) = with_dictionaries(item, list.values());
            ListArray::try_new(item, list.offsets().clone(), items, list.nulls().cloned())
                .ok()
                .map(|it| Arc::new(it) as _)
        }
        _ => None,
    };
    let Some(changed) = changed else { return (field.clone(), values.clone()) };
    (Arc::new(Field::clone(field).with_data_type(changed.data_type().clone())), changed)
}

/// `None` unless there are a few different strings, of at most 15 bytes.
fn dictionary(strings: &StringArray) -> Option<ArrayRef> {
    let masks: [u128; 16] = std::array::from_fn(|length| (1 << (length * 8)) - 1);
    let (mut words, mut distinct, mut keys) = (Vec::new(), Vec::new(), vec![0; strings.len()]);
    // The last word that had each hash, and its key. No string gives the word that these start with.
    let mut recent = vec![(u128::MAX, 0); 1024];
    for (row, (key, span)) in keys.iter_mut().zip(strings.value_offsets().windows(2)).enumerate() {
        let (rest, length) = (&strings.value_data()[span[0] as usize..], (span[1] - span[0]) as usize);
        let padded = || std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
        let block = u128::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded));
        let word = block & masks.get(length)? | (length as u128) << 120;
        let hash = (word as u64 ^ ((word >> 64) as u64).rotate_left(27)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let recent = &mut recent[(hash >> 54) as usize];
        if recent.0 != word {
            let number = words.iter().position(|known| *known == word).unwrap_or(words.len());
            *recent = (word, u8::try_from(number).ok().filter(|number| *number < MOST_DISTINCT)?);
            if number == words.len() {
                words.push(word);
                distinct.push(strings.value(row));
            }
        }
        *key = recent.1;
    }
    let (keys, distinct) = (UInt8Array::new(keys.into(), strings.nulls().cloned()), StringArray::from(distinct));
    Some(Arc::new(DictionaryArray::try_new(keys, Arc::new(distinct)).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dictionary_has_the_same_strings_or_is_not_made() {
        let words =
            [Some(""), None, Some("\0"), Some("a"), Some("a\0"), Some("a\u{1}"), Some("fifteen letters"), Some("é")];
        let strings: StringArray = words.into_iter().cycle().take(1000).collect();
        let made = dictionary(&strings.slice(3, 997)).unwrap();
        assert_eq!(*arrow_cast::cast(&made, &DataType::Utf8).unwrap().as_string::<i32>(), strings.slice(3, 997));
        assert!(dictionary(&StringArray::from(vec!["sixteen letters!"])).is_none());
        assert!(
            dictionary(&StringArray::from_iter_values((0..=MOST_DISTINCT).map(|number| number.to_string()))).is_none()
        );
    }
}
