//! JSON numbers, and their conversion to column types where no digit is lost.

/// A number's text, with the parts that reading it found on the way.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub text: &'a [u8],
    /// All digits as one integer. Meaningless when there are more than 19.
    mantissa: u64,
    digits: usize,
    fraction_digits: usize,
    has_exponent: bool,
}

const POWERS_OF_TEN: [f64; 16] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];

const INTEGER_POWERS_OF_TEN: [u64; 9] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];

/// Adds the digits at `from` to the mantissa, and counts them. Eight are read at a time, since a
/// loop over single digits mispredicts its end on nearly every number.
#[inline(always)]
fn scan_digits(text: &[u8], from: usize, mantissa: &mut u64) -> usize {
    const EACH_BYTE: u64 = u64::MAX / 0xFF;
    let mut at = from;
    loop {
        let rest = text.get(at..).unwrap_or_default();
        let block = rest
            .first_chunk::<8>()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0)));
        let values = u64::from_le_bytes(block) ^ (EACH_BYTE * u64::from(b'0'));
        // Adding 0x76 sets a byte's top bit if it is above 9. A carry only reaches later bytes.
        let others = (values.wrapping_add(EACH_BYTE * 0x76) | values) & (EACH_BYTE * 0x80);
        let count = others.trailing_zeros() as usize / 8;
        // With zeros in front, neighbours are joined: into pairs, then fours, then all eight.
        let mut joined = values.checked_shl(64 - 8 * count as u32).unwrap_or(0);
        joined = (joined * 10 + (joined >> 8)) & 0x00FF_00FF_00FF_00FF;
        joined = (joined * 100 + (joined >> 16)) & 0x0000_FFFF_0000_FFFF;
        joined = (joined * 10_000 + (joined >> 32)) & 0xFFFF_FFFF;
        *mantissa = mantissa.wrapping_mul(INTEGER_POWERS_OF_TEN[count]).wrapping_add(joined);
        at += count;
        if count < 8 {
            return at - from;
        }
    }
}

impl<'a> Number<'a> {
    /// The number that `text` starts with.
    #[inline(always)]
    pub fn scan(text: &'a [u8]) -> Option<Self> {
        let sign = usize::from(text.first() == Some(&b'-'));
        let mut mantissa = 0;
        let whole = scan_digits(text, sign, &mut mantissa);
        if whole == 0 || (whole > 1 && text[sign] == b'0') {
            return None;
        }
        let (mut at, mut fraction_digits) = (sign + whole, 0);
        if text.get(at) == Some(&b'.') {
            fraction_digits = Some(scan_digits(text, at + 1, &mut mantissa)).filter(|count| *count > 0)?;
            at += 1 + fraction_digits;
        }
        let has_exponent = matches!(text.get(at), Some(b'e' | b'E'));
        if has_exponent {
            at += 1 + usize::from(matches!(text.get(at + 1), Some(b'+' | b'-')));
            at += Some(scan_digits(text, at, &mut 0)).filter(|count| *count > 0)?;
        }
        Some(Self { text: &text[..at], mantissa, digits: whole + fraction_digits, fraction_digits, has_exponent })
    }

    /// The number that is the whole of a string's text. `007` and `+4930123` are codes, and none.
    pub fn in_string(text: &'a [u8]) -> Option<Self> {
        let text = text.trim_ascii();
        Self::scan(text).filter(|number| number.text.len() == text.len())
    }

    /// Whether it is written with neither a fraction nor an exponent.
    #[inline(always)]
    pub fn is_integer(&self) -> bool {
        self.fraction_digits == 0 && !self.has_exponent
    }

    pub fn has_exponent(&self) -> bool {
        self.has_exponent
    }

    #[inline(always)]
    fn is_negative(&self) -> bool {
        self.text[0] == b'-'
    }

    #[inline(always)]
    pub fn to_long(self) -> Option<i64> {
        if self.is_integer()
            && self.digits <= 19
            && let Ok(magnitude) = i64::try_from(self.mantissa)
        {
            return Some(if self.is_negative() { -magnitude } else { magnitude });
        }
        self.scaled(0)?.try_into().ok()
    }

    /// The nearest double. An integer must be held exactly.
    #[inline(always)]
    pub fn to_double(self) -> Option<f64> {
        // Both operands are exact, so the one division rounds correctly.
        if self.digits <= 15 && !self.has_exponent {
            let magnitude = self.mantissa as f64 / POWERS_OF_TEN[self.fraction_digits];
            return Some(if self.is_negative() { -magnitude } else { magnitude });
        }
        fast_float2::parse(self.text).ok().filter(|value| self.is_held_by(*value))
    }

    pub fn to_float(self) -> Option<f32> {
        fast_float2::parse::<f32, _>(self.text).ok().filter(|value| self.is_held_by(f64::from(*value)))
    }

    fn is_held_by(&self, value: f64) -> bool {
        if self.is_integer() {
            return format!("{value:.0}").as_bytes() == self.text;
        }
        value.is_finite() && (value != 0.0 || self.scaled(0) == Some(0))
    }

    /// The number times ten to the `scale`, if that is a whole number of at most 38 digits.
    pub fn scaled(self, scale: i32) -> Option<i128> {
        self.shifted(scale).filter(|(_, exact)| *exact).map(|(value, _)| value)
    }

    /// The number times ten to the `scale`, cut to a whole number, and whether nothing was cut.
    pub fn shifted(self, scale: i32) -> Option<(i128, bool)> {
        let mut parts = self.text.split(|byte| matches!(byte, b'e' | b'E'));
        let digits = parts.next()?.iter().filter(|byte| byte.is_ascii_digit());
        let exponent = match parts.next() {
            None => 0,
            Some(text) => {
                let digits = text.iter().filter(|byte| byte.is_ascii_digit());
                let size = digits.fold(0i64, |sum, digit| (sum * 10 + i64::from(digit - b'0')).min(1 << 40));
                if text[0] == b'-' { -size } else { size }
            }
        };
        let shift = exponent + i64::from(scale) - self.fraction_digits as i64;
        let kept = self.digits as i64 + shift.min(0);
        let (mut value, mut exact) = (0i128, true);
        for (index, digit) in (0..).zip(digits) {
            if index < kept {
                value = value.checked_mul(10)?.checked_add(i128::from(digit - b'0'))?;
            } else {
                exact &= *digit == b'0';
            }
        }
        if value != 0 && shift > 0 {
            value = value.checked_mul(10i128.checked_pow(shift.try_into().ok()?)?)?;
        }
        (value < 10i128.pow(38)).then_some((if self.is_negative() { -value } else { value }, exact))
    }
}
