//! Dates and times as people write them. A time with no zone is in UTC, and digits past the
//! microsecond are cut, since Delta has no finer type.

use std::cell::Cell;
use std::ops::RangeInclusive;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, Timelike};

use crate::model::{DateOrder, TimePart};

pub const DAY_MICROS: i64 = 86_400_000_000;
/// Years 1 to 9999, which every engine can show.
pub const DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
pub const MICROS: RangeInclusive<i64> = *DAYS.start() * DAY_MICROS..=(*DAYS.end() + 1) * DAY_MICROS - 1;

#[inline(always)]
fn number(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |sum, digit| digit.is_ascii_digit().then(|| sum * 10 + u32::from(digit - b'0')))
}

#[inline(always)]
fn epoch_days(date: NaiveDate) -> i64 {
    i64::from(date.num_days_from_ce()) - 719_163
}

/// An RFC 3339 time, in microseconds since the epoch.
#[inline]
pub fn rfc3339(text: &[u8]) -> Option<i64> {
    let (t, rest) = text.split_first_chunk::<19>()?;
    if !matches!((t[4], t[7], t[10], t[13], t[16]), (b'-', b'-', b'T' | b't' | b' ', b':', b':')) {
        return None;
    }
    // Times in a stream are mostly of one day.
    thread_local!(static LAST_DAY: Cell<([u8; 10], i64)> = const { Cell::new((*b"1970-01-01", 0)) });
    let (mut day, mut days) = LAST_DAY.get();
    if day != t[..10] {
        let date = NaiveDate::from_ymd_opt(number(&t[..4])? as i32, number(&t[5..7])?, number(&t[8..10])?)?;
        (day, days) = (*t.first_chunk()?, epoch_days(date));
        LAST_DAY.set((day, days));
    }
    let (hour, minute, second) = (number(&t[11..13])?, number(&t[14..16])?, number(&t[17..])?);
    if hour > 23 || minute > 59 || second > 60 {
        return None;
    }
    let (micros, zone) = match rest {
        [b'.', digits @ ..] => {
            let count = digits.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let kept = Some(count.min(6)).filter(|kept| *kept > 0)?;
            (number(&digits[..kept])? * [0, 100_000, 10_000, 1000, 100, 10, 1][kept], &digits[count..])
        }
        _ => (0, rest),
    };
    let offset = match zone {
        [b'Z' | b'z'] => 0,
        [sign, h1, h2, b':', m1, m2] => offset_seconds(*sign, &[*h1, *h2], &[*m1, *m2])?,
        _ => return None,
    };
    let seconds = days * 86_400 + i64::from(hour * 3600 + minute * 60 + second) - offset;
    Some(seconds * 1_000_000 + i64::from(micros)).filter(|micros| MICROS.contains(micros))
}

fn offset_seconds(sign: u8, hours: &[u8], minutes: &[u8]) -> Option<i64> {
    let (hours, minutes) = (number(hours).filter(|h| *h < 24)?, number(minutes).filter(|m| *m < 60)?);
    let seconds = i64::from(hours * 3600 + minutes * 60);
    match sign {
        b'+' => Some(seconds),
        b'-' => Some(-seconds),
        _ => None,
    }
}

/// A time in any usual spelling. With no `order`, that is one in which day and month cannot be confused.
pub fn timestamp(text: &[u8], order: Option<DateOrder>) -> Option<i64> {
    let (days, time_of_day, offset) = spelled(text, order)?;
    Some(days * DAY_MICROS + time_of_day - offset * 1_000_000).filter(|micros| MICROS.contains(micros))
}

/// Whether the text is a time that has more than zeros past its microseconds.
pub fn is_finer_than_micros(text: &[u8]) -> bool {
    let fraction = text.rsplit(|byte| matches!(byte, b'.' | b',')).next().filter(|rest| rest.len() < text.len());
    let mut digits = fraction.unwrap_or_default().iter().take_while(|byte| byte.is_ascii_digit()).skip(6);
    digits.any(|digit| *digit != b'0') && timestamp(text, None).is_some()
}

/// A date in days since the epoch. It may come with a time, if that is midnight.
pub fn date(text: &[u8], order: Option<DateOrder>) -> Option<i64> {
    spelled(text, order).filter(|(_, time_of_day, _)| *time_of_day == 0).map(|(days, ..)| days)
}

/// Whether the text starts as `01/02` or `1-2` does.
fn may_need_order(text: &[u8]) -> bool {
    matches!(text.trim_ascii_start(), [b'0'..=b'9', b'/' | b'-', ..] | [b'0'..=b'9', b'0'..=b'9', b'/' | b'-', ..])
}

/// The orders in which the text is a time, if it needs one.
pub fn orders(text: &[u8]) -> impl Iterator<Item = DateOrder> {
    let is_time = |order: &DateOrder| may_need_order(text) && timestamp(text, Some(*order)).is_some();
    [DateOrder::Dmy, DateOrder::Mdy].into_iter().filter(is_time)
}

/// The order in which alone the text is a time.
pub fn order_shown(text: &[u8]) -> Option<DateOrder> {
    let mut orders = orders(text);
    orders.next().filter(|_| orders.next().is_none())
}

/// Days, microseconds into the day, and the zone's offset in seconds.
fn spelled(text: &[u8], order: Option<DateOrder>) -> Option<(i64, i64, i64)> {
    let text = std::str::from_utf8(text).ok().filter(|text| text.len() <= 64)?.trim();
    let Some((date, rest)) = leading_date(text, order) else {
        let time = DateTime::parse_from_rfc2822(text).ok()?;
        let micros = i64::from(time.num_seconds_from_midnight()) * 1_000_000;
        return Some((epoch_days(time.date_naive()), micros, i64::from(time.offset().local_minus_utc())));
    };
    let rest = rest.trim_start_matches([' ', ',', 'T', 't', ':', '_']).replace(',', ".");
    if rest.is_empty() {
        return Some((epoch_days(date), 0, 0));
    }

    const TIMES: [&str; 6] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H%M%S%.f", "%H%M"];
    let (time, offset) = TIMES.iter().find_map(|format| {
        let (time, zone) = NaiveTime::parse_and_remainder(&rest, format).ok()?;
        Some((time, zone_offset(zone)?))
    })?;
    let micros = i64::from(time.num_seconds_from_midnight()) * 1_000_000 + i64::from(time.nanosecond() / 1000);
    Some((epoch_days(date), micros, offset))
}

fn leading_date(text: &str, order: Option<DateOrder>) -> Option<(NaiveDate, &str)> {
    let with = |format: &str| {
        // chrono reads "24" as the year 24, where a person means 2024 or 1924.
        let whole_year = |date: &NaiveDate| text.contains(&format!("{:04}", date.year()));
        NaiveDate::parse_and_remainder(text, format)
            .ok()
            .filter(|(date, _)| DAYS.contains(&epoch_days(*date)) && (date.year() >= 1000 || whole_year(date)))
    };
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let formats: &[&str] = match digits {
        0 => &["%B %d, %Y", "%B %d %Y"],
        1 | 2 => &["%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%d/%B/%Y"],
        4 => &["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"],
        8 | 14 => &["%Y%m%d"],
        _ => return None,
    };
    formats.iter().find_map(|format| with(format)).or_else(|| {
        let either = |formats: [&str; 2]| formats.into_iter().find_map(with);
        match (either(["%d/%m/%Y", "%d-%m-%Y"]), either(["%m/%d/%Y", "%m-%d-%Y"])) {
            (day_first, _) if order == Some(DateOrder::Dmy) => day_first,
            (_, month_first) if order == Some(DateOrder::Mdy) => month_first,
            (Some(day_first), Some(month_first)) if day_first != month_first => None,
            (day_first, month_first) => day_first.or(month_first),
        }
    })
}

fn zone_offset(zone: &str) -> Option<i64> {
    let zone = zone.trim().to_ascii_uppercase();
    let zone = zone.trim_start_matches("UTC").trim_start_matches("GMT").trim_end_matches(" UTC");
    match zone.as_bytes() {
        [] | [b'Z'] => Some(0),
        [sign, hours @ .., b':', m1, m2] | [sign, hours @ .., m1, m2] if (1..=2).contains(&hours.len()) => {
            offset_seconds(*sign, hours, &[*m1, *m2])
        }
        [sign, hours @ ..] if (1..=2).contains(&hours.len()) => offset_seconds(*sign, hours, b"0"),
        _ => None,
    }
}

pub fn part(part: TimePart, micros: i64) -> Option<i64> {
    let time = || DateTime::from_timestamp_micros(micros);
    Some(match part {
        TimePart::Date => micros.div_euclid(DAY_MICROS),
        TimePart::Year => time()?.year().into(),
        TimePart::Month => time()?.month().into(),
        TimePart::Day => time()?.day().into(),
        TimePart::Hour => time()?.hour().into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(rfc3339: &str) -> Option<i64> {
        Some(DateTime::parse_from_rfc3339(rfc3339).unwrap().timestamp_micros())
    }

    #[test]
    fn usual_spellings_mean_the_same_time() {
        for text in [
            "2024-03-25T14:05:00Z",
            "2024-03-25 14:05:00",
            "2024-03-25T14:05",
            " 2024-3-25 14:05:00.000 UTC",
            "2024-03-25 14:05:00,000",
            "2024-03-25 14:05:00 +0000 UTC",
            "2024-03-25T16:05:00+0200",
            "2024-03-25 09:05:00-05",
            "2024/03/25 14:05:00",
            "20240325T140500Z",
            "20240325140500",
            "25.03.2024 14:05",
            "25/03/2024 14:05:00",
            "3/25/2024 2:05 PM",
            "March 25, 2024 2:05:00 pm",
            "25 Mar 2024 14:05:00 GMT",
            "Mon, 25 Mar 2024 15:05:00 +0100",
            "25/Mar/2024:07:05:00 -0700",
        ] {
            assert_eq!(timestamp(text.as_bytes(), None), micros("2024-03-25T14:05:00Z"), "{text}");
        }
    }

    #[test]
    fn a_spelling_with_two_meanings_or_none_is_not_guessed() {
        for text in
            ["01/02/2024", "25/03/24", "25.03.24", "2024-02-30", "2024-03-25 25:00", "2024-03-25 14:05 CST", "", "7"]
        {
            assert_eq!(timestamp(text.as_bytes(), None), None, "{text}");
        }
        assert_eq!(date(b"2024-03-25T14:05:00Z", None), None);
        assert_eq!(date(b"1970-01-02 00:00:00+02:00", None), Some(1));
    }

    #[test]
    fn the_fast_path_agrees_with_chrono() {
        for text in ["1969-12-31T23:59:59.5Z", "0001-01-01T00:00:00Z", "2024-02-29t01:02:03.123456789-07:30"] {
            assert_eq!(rfc3339(text.as_bytes()), micros(text), "{text}");
        }
    }
}
