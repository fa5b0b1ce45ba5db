//! Keeps a Parquet footer to what older readers understand.
//!
//! The `parquet` crate gives float columns the order `IEEE_754_TOTAL_ORDER`, and has no setting for it. Polars up
//! to 1.41 and delta-rs up to 1.2 cannot open such a file. So the footer says `TYPE_ORDER`, and the bounds follow
//! that order's rules.

use anyhow::{Context, Result, bail};
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::statistics::{Statistics, ValueStatistics};

/// A `ColumnOrder` in Thrift's compact protocol: the union's field, and the ends of that empty struct and the union.
const TYPE_ORDER: [u8; 3] = [0x1C, 0, 0];
const TOTAL_ORDER: [u8; 3] = [0x2C, 0, 0];
/// What follows the column orders: the end of the metadata, its length, and `PAR1`.
const TRAILER_BYTES: usize = 1 + 4 + 4;

/// Without this key Spark 3 cannot tell which calendar a file uses, and refuses dates before 1582 and timestamps
/// before 1900. From 3.0 it is the proleptic Gregorian one, as ours is.
pub fn calendar() -> KeyValue {
    KeyValue::new("org.apache.spark.version".to_owned(), "3.0.0".to_owned())
}

/// Gives every column `TYPE_ORDER`, in the last bytes of a file. The orders are the metadata's last field.
pub fn set_type_order(tail: &mut [u8], columns: usize) -> Result<()> {
    let length = columns * TYPE_ORDER.len();
    let start = tail.len().checked_sub(length + TRAILER_BYTES).context("the Parquet footer is too short")?;
    for order in tail[start..start + length].as_chunks_mut().0 {
        match *order {
            TYPE_ORDER | TOTAL_ORDER => *order = TYPE_ORDER,
            _ => bail!("the Parquet footer does not end with its column orders"),
        }
    }
    Ok(())
}

/// Makes a float chunk's bounds right under `TYPE_ORDER`. Pages have none, since only chunks gather statistics.
pub fn set_float_bounds(chunk: &mut ColumnChunkMetaData) -> Result<()> {
    let statistics = match chunk.statistics() {
        Some(Statistics::Float(values)) => Statistics::Float(in_type_order(values, [-0.0, 0.0])),
        Some(Statistics::Double(values)) => Statistics::Double(in_type_order(values, [-0.0, 0.0])),
        _ => return Ok(()),
    };
    *chunk = chunk.clone().into_builder().set_statistics(statistics).build()?;
    Ok(())
}

fn in_type_order<T: Copy + PartialEq>(
    values: &ValueStatistics<T>,
    [low_zero, high_zero]: [T; 2],
) -> ValueStatistics<T> {
    // Bounds leave NaN out, so a reader that pruned by them would miss it.
    let has_no_nan = values.nan_count_opt() == Some(0);
    // The two zeros are equal in this order, so a bound of zero must take in both.
    let bound = |value: Option<&T>, zero: T| {
        value.filter(|_| has_no_nan).map(|value| if *value == zero { zero } else { *value })
    };
    let (min, max) = (bound(values.min_opt(), low_zero), bound(values.max_opt(), high_zero));
    ValueStatistics::new(min, max, None, values.null_count_opt(), false).with_nan_count(values.nan_count_opt())
}
