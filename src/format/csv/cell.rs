//! What the text of one cell means.

use crate::json::{Number, spell as spell_json};
use crate::model::{CellKind, DateOrder, DecimalMark, Timestamp};
use crate::schema::time;

/// Whether it is a way to write no value. In a column of text, the words that may be somebody's name or code are not.
#[inline]
pub fn is_nothing(cell: &[u8], is_text: bool) -> bool {
    cell.len() <= 8
        && match cell.trim_ascii() {
            b"" => !is_text || cell.is_empty(),
            b"NULL" | b"null" | b"\\N" | b"N/A" | b"n/a" | b"#N/A" => true,
            b"NA" | b"na" | b"None" | b"none" | b"Null" | b"nil" | b"NaN" | b"nan" | b"NaT" | b"-" | b"--" | b"?" => {
                !is_text
            }
            _ => false,
        }
}

/// Without the space that follows each delimiter, and the quotes that it has hidden.
pub fn unspaced(cell: &[u8]) -> &[u8] {
    match cell {
        [b' ', b'"', rest @ .., b'"'] | [b' ', rest @ ..] => rest,
        _ => cell,
    }
}

pub fn boolean(cell: &[u8]) -> Option<bool> {
    [true, false].into_iter().find(|truth| cell.eq_ignore_ascii_case(truth.to_string().as_bytes()))
}

/// Such as a postcode or a telephone number, which a number would not keep.
pub fn is_code(cell: &[u8]) -> bool {
    matches!(cell, [b'0' | b'+', b'0'..=b'9', ..]) && cell[1..].iter().all(u8::is_ascii_digit)
}

/// The number as JSON, without the signs between its thousands.
pub fn number(cell: &[u8], mark: DecimalMark) -> Option<Vec<u8>> {
    let (mark, thousands) = if mark == DecimalMark::Comma { (',', '.') } else { ('.', ',') };
    let text = std::str::from_utf8(cell).ok()?;
    // Accounts put a negative number in brackets, or its sign last.
    let negated = text.strip_prefix(['-', '−']).or_else(|| text.strip_suffix('-'));
    let negated = negated.or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
    let (sign, text) = negated.map_or(("", text), |rest| ("-", rest));
    if matches!(text, "inf" | "Inf" | "Infinity") {
        return Some(format!("{sign}Infinity").into_bytes());
    }
    let (whole, fraction) = text.split_once(mark).map_or((text, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups = Vec::from_iter(whole.split([thousands, ' ', '\'', '\u{a0}', '\u{202f}']));
    let is_grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    let whole = Some(groups.concat()).filter(|_| groups.len() == 1 || is_grouped)?;
    let json = match fraction {
        Some(fraction) => format!("{sign}{}.{fraction}", if whole.is_empty() { "0" } else { &whole }),
        None => format!("{sign}{whole}"),
    };
    Number::in_string(json.as_bytes()).is_some().then(|| json.into_bytes())
}

/// In the spelling that inference knows.
pub fn instant(cell: &[u8], order: Option<DateOrder>) -> Option<String> {
    let micros = time::timestamp(cell, order).filter(|_| !cell.iter().all(u8::is_ascii_digit))?;
    let text = Timestamp(micros).to_string();
    let is_date = !cell.contains(&b':') && micros.rem_euclid(time::DAY_MICROS) == 0;
    Some(if is_date { text.split('T').next()?.to_owned() } else { text })
}

/// `is_text` says whether its column is a string, if it has one.
pub fn spell(cell: &[u8], kind: CellKind, is_text: Option<bool>, out: &mut Vec<u8>) {
    let (trimmed, is_text) = (cell.trim_ascii(), is_text.unwrap_or(kind == CellKind::Text));
    if is_nothing(cell, is_text) {
        return out.extend(b"null");
    }
    let as_number = |mark| number(trimmed, mark);
    let as_boolean = || boolean(trimmed).map(|truth| truth.to_string().into_bytes());
    let as_time = |order| instant(trimmed, order).map(|text| crate::json::quote(&text));
    let typed = match kind {
        _ if is_text => None,
        CellKind::Number(mark) => as_number(mark),
        CellKind::Boolean => as_boolean(),
        CellKind::Time(order) => as_time(order),
        CellKind::Unknown | CellKind::Text => {
            Number::in_string(trimmed).map(|it| it.text.to_vec()).or_else(as_boolean).or_else(|| as_time(None))
        }
    };
    match (typed, std::str::from_utf8(cell)) {
        (Some(json), _) => out.extend(json),
        (None, Ok(text)) => spell_json(text, out),
        // Its bytes stay as they are, for a redrive with --encoding.
        (None, Err(_)) => {
            out.push(b'"');
            for byte in cell {
                if *byte < b' ' || matches!(byte, b'"' | b'\\') {
                    out.extend(format!("\\u{byte:04x}").bytes())
                } else {
                    out.push(*byte)
                }
            }
            out.push(b'"');
        }
    }
}
