//! Puts a stored row's rescued values back where they were sent, so that a change that builds on it keeps them.

use bytes::Bytes;
use foldhash::HashMap;

use super::toast::without;
use crate::json::{Object, items, member, members, quote, string};
use crate::schema::RESCUED;

/// A value, by what is left of its path.
type Rescued<'a> = (&'a str, &'a [u8]);

/// The row as it was sent, with no `_rescued_data`.
pub fn restored(row: &Bytes) -> Bytes {
    let restore = || {
        let rescued = string(member(&members(row).ok()?, RESCUED)?)?;
        let rescued = members(rescued.as_bytes()).ok()?;
        let row = without(row, &[RESCUED.to_owned()]).ok()?;
        Some(into_object(&row, rescued.iter().map(|member| (&*member.name, member.value)).collect()))
    };
    restore().unwrap_or_else(|| row.clone())
}

fn into_value(json: &[u8], rescued: Vec<Rescued>) -> Bytes {
    if let Some((_, value)) = rescued.iter().find(|(path, _)| path.is_empty()) {
        return Bytes::copy_from_slice(value);
    }
    let Some(items) = items(json).filter(|_| !rescued.is_empty()) else {
        let inside: Vec<_> =
            rescued.into_iter().filter_map(|(path, value)| Some((path.strip_prefix('.')?, value))).collect();
        return if inside.is_empty() { Bytes::copy_from_slice(json) } else { into_object(json, inside) };
    };
    let mut inside = vec![Vec::new(); items.len()];
    for (path, value) in rescued {
        let step = path.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        if let Some((item, rest)) =
            step.and_then(|(index, rest)| Some((inside.get_mut(index.parse::<usize>().ok()?)?, rest)))
        {
            item.push((rest, value));
        }
    }
    let items: Vec<_> = items.into_iter().zip(inside).map(|(item, rescued)| into_value(item, rescued)).collect();
    [b"[", &items.join(&b',')[..], b"]"].concat().into()
}

fn into_object(json: &[u8], rescued: Vec<Rescued>) -> Bytes {
    let (fields, mut object) = (members(json).unwrap_or_default(), Object::default());
    let index: HashMap<_, _> = fields.iter().enumerate().map(|(index, field)| (&*field.name, index)).collect();
    let (mut inside, mut unplaced) = (vec![Vec::new(); fields.len()], Vec::new());
    for (path, value) in rescued {
        // A map's key, or a field that has no column, may have dots of its own.
        let ends = [path.len()].into_iter().chain(path.match_indices(['.', '[']).map(|(end, _)| end).take(64));
        let mut steps = ends.filter_map(|end| Some((*index.get(&path[..end])?, &path[end..])));
        match steps.find(|(field, rest)| rest.is_empty() || matches!(fields[*field].value[0], b'{' | b'[')) {
            Some((field, rest)) => inside[field].push((rest, value)),
            None => unplaced.push((path, value)),
        }
    }
    fields.iter().zip(inside).for_each(|(field, rescued)| object.push(field.quoted, &into_value(field.value, rescued)));
    unplaced.into_iter().for_each(|(name, value)| object.push(&quote(name), value));
    object.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_value_goes_back_to_its_place() {
        let rescued = json!({"n": "x", "items[1].qty": "n/a", "map.a.b": [], "items[0].new": 1, "no.column": 2});
        let stored = json!({"n": null, "items": [{"qty": 1}, {"qty": null}], "map": {"a.b": null}, RESCUED: rescued.to_string()});
        assert_eq!(
            serde_json::from_slice::<Value>(&restored(&stored.to_string().into())).unwrap(),
            json!({"n": "x", "items": [{"qty": 1, "new": 1}, {"qty": "n/a"}], "map": {"a.b": []}, "no.column": 2})
        );
    }
}
