//! The statistics of a chunk of strings. Nearly every value is ruled out by its first bytes, read as one number.

use anyhow::Result;
use arrow_array::{Array, StringArray};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};

/// A longer bound is cut.
const BOUND_BYTES: usize = 64;

/// The first sixteen bytes of `length`. These order as their strings do, or are equal.
#[inline(always)]
pub fn prefix(text: &[u8], length: usize) -> u128 {
    const MASKS: [u128; 17] = {
        let (mut masks, mut length) = ([u128::MAX; 17], 0);
        while length < 16 {
            masks[length] = !(u128::MAX >> (8 * length));
            length += 1;
        }
        masks
    };
    let padded = || std::array::from_fn(|at| text.get(at).copied().unwrap_or(0));
    u128::from_be_bytes(text.first_chunk().copied().unwrap_or_else(padded)) & MASKS[length.min(16)]
}

pub fn set<'a>(chunk: &mut ColumnChunkMetaData, arrays: impl Iterator<Item = &'a StringArray> + Clone) -> Result<()> {
    let nulls = arrays.clone().map(|strings| strings.null_count() as u64).sum();
    let bytes = arrays
        .clone()
        .map(|strings| i64::from(strings.value_offsets()[strings.len()] - strings.value_offsets()[0]))
        .sum();
    let (least, greatest) = extremes(arrays).unzip();
    let is_exact = |bound: Option<&str>| bound.is_some_and(|bound| bound.len() <= BOUND_BYTES);
    let (min, max) = (least.map(|least| cut(least).into()), greatest.map(|greatest| above(greatest).as_str().into()));
    let statistics = ValueStatistics::new(min, max, None, Some(nulls), false)
        .with_min_is_exact(is_exact(least))
        .with_max_is_exact(is_exact(greatest));
    let builder = chunk.clone().into_builder().set_statistics(Statistics::ByteArray(statistics));
    *chunk = builder.set_unencoded_byte_array_data_bytes(Some(bytes)).build()?;
    Ok(())
}

fn extremes<'a>(arrays: impl Iterator<Item = &'a StringArray> + Clone) -> Option<(&'a str, &'a str)> {
    let first = arrays.clone().flatten().flatten().next()?;
    let mut least = (prefix(first.as_bytes(), first.len()), first);
    let mut greatest = least;
    for strings in arrays {
        for (row, span) in strings.value_offsets().windows(2).enumerate() {
            let length = (span[1] - span[0]) as usize;
            let own = prefix(&strings.value_data()[span[0] as usize..], length);
            let may_differ = |(bound, text): (u128, &str)| (own == bound) & ((length > 16) | (length != text.len()));
            // With no branch on each, since a value that equals a bound comes at random.
            if ((own < least.0) | (own > greatest.0) | may_differ(least) | may_differ(greatest))
                && strings.is_valid(row)
            {
                (least, greatest) = (least.min((own, strings.value(row))), greatest.max((own, strings.value(row))));
            }
        }
    }
    Some((least.1, greatest.1))
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(BOUND_BYTES)]
}

/// The text if it is short, and otherwise a short one that sorts after it.
fn above(text: &str) -> String {
    let raised = |(at, last): (usize, char)| Some(format!("{}{}", &text[..at], (last..=char::MAX).nth(1)?));
    let short = cut(text).char_indices().rev().filter(|_| text.len() > BOUND_BYTES).find_map(raised);
    short.unwrap_or_else(|| text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bounds_are_the_extremes_or_lie_just_outside_them() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["", "\0", "a", "b", "é", "\u{D7FF}", "\u{10FFFF}", "fifteen letters", &"z".repeat(61)];
        for _ in 0..20_000 {
            let mut value =
                |_| (rng.u8(..5) > 0).then(|| (0..rng.u8(..4)).filter_map(|_| rng.choice(pieces)).collect());
            let values: Vec<Option<String>> = (0..6).map(&mut value).collect();
            let (all, kept) = (StringArray::from(values.clone()), || values[1..].iter().flatten().map(String::as_str));
            let arrays = [all.slice(1, 2), all.slice(3, 3)];
            assert_eq!(extremes(arrays.iter()), kept().min().zip(kept().max()));
            assert!(
                kept().all(|text| cut(text) <= text && *text <= *above(text) && above(text).len() <= BOUND_BYTES + 1)
            );
        }
    }
}
