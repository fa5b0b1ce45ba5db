//! PostgreSQL's messages, and each type's text and binary forms.

use super::harness::{BETWEEN_MESSAGES, split};
use crate::format::postgres::{Datum, Images, Message, Tuple, Value};
use crate::json;
use crate::model::{FieldType, Scalar};
use crate::source::postgres::Address;

const SAMPLES: [(Scalar, &str); 22] = [
    (Scalar::Boolean, "t"),
    (Scalar::Short, "-7"),
    (Scalar::Integer, "{1,NULL,{2}}"),
    (Scalar::Long, "[0:1]={1,2}"),
    (Scalar::Oid, "1"),
    (Scalar::Float, "NaN"),
    (Scalar::Double, "-1e300"),
    (Scalar::Decimal(38, 7), "\0\u{2}\0\0@\0\0\u{2}\0\u{1}\u{13}\u{8}"),
    (Scalar::Money(2), "-$1,234.50"),
    (Scalar::Text, r#"{"a\"b",c}"#),
    (Scalar::Bytes, r"\x00ff"),
    (Scalar::Bits(12), "1010"),
    (Scalar::Uuid, "0123456789abcdef"),
    (Scalar::Date, "0044-03-15 BC"),
    (Scalar::Timestamp, "294276-12-31 23:59:59.999999+05:30"),
    (Scalar::ZonedTime, "01:02:03.5-02"),
    (Scalar::Interval, "P-1Y2M3DT4H5M-6.5S"),
    (Scalar::Point, "(1,-2.5)"),
    (Scalar::Hstore, r#""a"=>"1", "b"=>NULL"#),
    (Scalar::Vector, "[1,0.5]"),
    (Scalar::SparseVector, "{1:0.5}/3"),
    (Scalar::Other, "postgres://u:p@a:1,[::1]/db?sslmode=require"),
];

/// Whatever a datum holds, it is spelled as one JSON value.
fn read(datum: Datum) {
    for kind in SAMPLES
        .iter()
        .flat_map(|(scalar, _)| [None, Some(b',')].map(|delimiter| FieldType { scalar: *scalar, delimiter }))
    {
        let spelled = [b"[", &Value::of(datum, kind).json()[..], b"]"].concat();
        let is_deep = spelled.iter().filter(|byte| b"[{".contains(byte)).count() >= crate::model::MAX_DEPTH;
        assert!(is_deep || json::items(&spelled).is_some_and(|items| items.len() == 1), "{kind:?}: {datum:?}");
    }
}

pub fn run(input: &[u8]) {
    for message in split(input, BETWEEN_MESSAGES) {
        if let Some(Message::Change { images, .. }) = Message::parse(message) {
            let images = Images::parse(images).unwrap();
            images.old.into_iter().flatten().chain(images.after()).for_each(read);
        }
        Tuple::copied(message)
            .into_iter()
            .flatten()
            .chain([Datum::Text(message), Datum::Copied(message)])
            .for_each(read);
        let _ = Address::parse(&String::from_utf8_lossy(message));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut update = b"U\0\0\0\x07".to_vec();
    Images::write(false, SAMPLES.iter().map(|(_, text)| Datum::Text(text.as_bytes())), &mut update);
    Images::write(true, [Datum::Unchanged, Datum::Null].into_iter(), &mut update);
    let others = [
        &[b'B'; 21][..],
        &[b'C'; 26],
        b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xFF\xFF\xFF\xFF",
        b"T\0\0\0\x01\0\0\0\0\x07",
        b"\0\x02\0\0\0\x04\0\0\0\x01\xFF\xFF\xFF\xFF",
    ];
    SAMPLES.iter().map(|(_, text)| text.as_bytes()).chain(others).map(<[u8]>::to_vec).chain([update]).collect()
}
