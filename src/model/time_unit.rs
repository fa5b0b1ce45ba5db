//! What a time's spelling leaves open: `--time-unit` and `--date-order`.

use serde::{Deserialize, Serialize};

/// How `01/02/2024` is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
}

/// The unit of a bare number in a timestamp column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeUnit {
    /// Each column has its own.
    #[default]
    #[serde(rename = "auto")]
    Auto,
    #[serde(rename = "s")]
    Seconds,
    #[serde(rename = "ms")]
    Millis,
    #[serde(rename = "us")]
    Micros,
    #[serde(rename = "ns")]
    Nanos,
}

impl TimeUnit {
    pub const NAMED: [(&str, Self); 5] =
        [("auto", Self::Auto), ("s", Self::Seconds), ("ms", Self::Millis), ("us", Self::Micros), ("ns", Self::Nanos)];

    /// The one unit that puts a number between 1980 and 2100.
    pub fn shown_by(number: i64) -> Option<Self> {
        const MICROS: std::ops::Range<i64> = 315_532_800_000_000..4_102_444_800_000_000;
        let units = [Self::Seconds, Self::Millis, Self::Micros, Self::Nanos];
        units.into_iter().find(|unit| unit.micros(number).is_some_and(|micros| MICROS.contains(&micros)))
    }

    pub fn name(self) -> &'static str {
        Self::NAMED.iter().find(|(_, unit)| *unit == self).map_or("", |(name, _)| name)
    }

    /// Digits past the microsecond are cut.
    pub fn micros(self, number: i64) -> Option<i64> {
        match self.scale() {
            scale @ 0.. => number.checked_mul(10i64.pow(scale as u32)),
            _ => Some(number.div_euclid(1000)),
        }
    }

    /// The power of ten that turns this unit into microseconds.
    pub fn scale(self) -> i32 {
        match self {
            Self::Seconds => 6,
            Self::Millis => 3,
            Self::Micros | Self::Auto => 0,
            Self::Nanos => -3,
        }
    }
}
