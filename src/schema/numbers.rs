//! The narrowest type that holds all of a column's numbers.

use crate::json::Number;
use crate::model::{Column, Type};

const TYPES: [Type; 4] = [Type::Long, Type::WIDE_INTEGER, Type::Double, Type::WIDE_FRACTION];

/// Which of the types that inference gives to numbers hold some values.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Holders(u8);

impl Holders {
    pub const DOUBLE: Self = Self(1 << 2);

    fn new(holds: [bool; 4]) -> Self {
        Self(holds.into_iter().enumerate().map(|(bit, holds)| u8::from(holds) << bit).sum())
    }

    /// Unless it is `exact`, a double is taken to hold any 64-bit integer, and no decimal a fraction.
    pub fn of_number(number: Number, exact: bool) -> Self {
        let (is_integer, is_short) = (number.is_integer(), number.text.len() <= 15 && !number.has_exponent());
        let is_long = is_integer && number.to_long().is_some();
        Self::new([
            is_long,
            is_long || (is_integer && number.scaled(0).is_some()),
            if exact || !is_integer { number.to_double().is_some() } else { is_long },
            exact && (is_short || number.scaled(18).is_some()),
        ])
    }

    /// Those that a column may be widened to. Only a rewrite finds out whether its stored values fit.
    pub fn of_column(column: &Column) -> Self {
        let kind = column.wanted_kind();
        let first = kind.integer_digits().map(|_| 0).or(TYPES.iter().position(|known| known == kind));
        let is_wider = |bit: usize| first.is_some_and(|first| bit >= first);
        Self::new(std::array::from_fn(|bit| is_wider(bit) && !column.notes.too_narrow.contains(&TYPES[bit])))
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn narrowest(self) -> Option<Type> {
        TYPES.get(self.0.trailing_zeros() as usize).cloned()
    }
}

/// Whether inference knows a wider type for the column.
pub fn may_widen(column: &Column) -> bool {
    column.kind == Type::Date || (column.kind != Type::WIDE_FRACTION && Holders::of_column(column).0 != 0)
}

pub fn holds_integer(kind: &Type, number: Number) -> bool {
    let value = number.to_long().filter(|_| number.is_integer());
    value.is_some_and(|value| match kind {
        Type::Byte => i8::try_from(value).is_ok(),
        Type::Short => i16::try_from(value).is_ok(),
        Type::Integer => i32::try_from(value).is_ok(),
        _ => false,
    })
}
