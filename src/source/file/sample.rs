//! Tells from an input's first bytes whether it is in the expected format, and if not, what it is.

use crate::format::avro::container;
use crate::json::frame::{self, Frame, Tail};
use crate::model::Format;

/// How much of an input's start is searched for a JSON object.
pub const SAMPLE_BYTES: usize = 256 << 10;

/// Why the input that starts with `sample` is not in the format, if it plainly is not.
pub fn wrong_format(sample: &[u8], format: Format) -> Option<String> {
    match format {
        Format::Json => not_json(sample).map(|why| format!("does not hold JSON objects: {why}")),
        Format::Avro if !sample.is_empty() && !sample.starts_with(container::MAGIC) => {
            Some("is not an Avro container; check --format".to_owned())
        }
        Format::Avro | Format::Raw | Format::Csv | Format::Parquet => None,
    }
}

fn not_json(sample: &[u8]) -> Option<String> {
    const OTHERS: [(&[u8], &str); 7] = [
        (b"PAR1", "it is a Parquet file; pass --format parquet"),
        (b"Obj\x01", "it is an Avro container; pass --format avro"),
        (b"PK\x03\x04", "it is a zip archive or a spreadsheet; unpack it, or export it as JSON"),
        (b"BZh", "it is compressed with bzip2; unpack it, or use gzip or zstd"),
        (b"\xFD7zXZ", "it is compressed with xz; unpack it, or use gzip or zstd"),
        (b"%PDF", "it is a PDF"),
        (b"\0\0\xFE\xFF", "it is UTF-32; save it as UTF-8"),
    ];
    if let Some((_, why)) = OTHERS.iter().find(|(magic, _)| sample.starts_with(magic)) {
        return Some((*why).to_owned());
    }
    // UTF-32 with a little-endian mark has been read as UTF-16, and so looks the same.
    if let [1..=0x7F, 0, _, 0, ..] | [0, 1..=0x7F, 0, ..] = sample {
        return Some(
            "it is UTF-16 with no byte order mark, or UTF-32; save it as UTF-8, or pass --encoding".to_owned(),
        );
    }
    if sample.get(257..262) == Some(b"ustar") {
        return Some("it is a tar archive; unpack it".to_owned());
    }
    let (mut from, mut first) = (0, None);
    while let Frame::Record(span) = frame::next_exactly(sample, from, Tail::Closed) {
        let record = &sample[span.clone()];
        if let Some(inside) = record.strip_prefix(b"{")
            && matches!(inside.trim_ascii_start().first(), None | Some(b'"' | b'}'))
        {
            return None;
        }
        first = first.or(Some(record));
        from = span.end;
    }
    // Nothing is quoted, since it may be a field of --drop.
    let kind = match first? {
        [b'"', b'{', ..] => return Some("its records are encoded twice, as JSON strings; decode them once".to_owned()),
        [b'{', ..] => "an object whose names are not in double quotes",
        [b'<', ..] => "XML or HTML",
        _ => "other text, as CSV does",
    };
    Some(format!(
        "it starts with {kind}; convert it to JSON, pass --format csv, or keep its lines as they are with --format raw"
    ))
}
