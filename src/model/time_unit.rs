//! `--time-unit`, which a dead letter remembers so that a redrive reads it the same way.

/// The unit of a bare number in a timestamp column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds,
    Millis,
    #[default]
    Micros,
    Nanos,
}

impl TimeUnit {
    pub const NAMED: [(&str, Self); 4] =
        [("s", Self::Seconds), ("ms", Self::Millis), ("us", Self::Micros), ("ns", Self::Nanos)];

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
            Self::Micros => 0,
            Self::Nanos => -3,
        }
    }
}
