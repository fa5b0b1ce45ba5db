//! Avro's numbers, and the header of a container. Each block after it ends with the header's marker.

pub const MAGIC: &[u8] = b"Obj\x01";

pub struct Header<'a> {
    pub length: usize,
    pub schema: &'a [u8],
    pub codec: &'a [u8],
    pub marker: &'a [u8],
}

#[inline(always)]
pub fn long(rest: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        zigzag |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}

/// Bytes that follow their length.
#[inline(always)]
pub fn sized<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = long(rest)?.try_into().ok()?;
    rest.split_off(..length)
}

/// `None` unless the bytes start with a whole header.
pub fn header(bytes: &[u8]) -> Option<Header<'_>> {
    let (mut rest, mut schema, mut codec) = (bytes.strip_prefix(MAGIC)?, &[][..], &b"null"[..]);
    while let Some(count) = Some(long(&mut rest)?).filter(|count| *count != 0) {
        // A negative count is followed by the entries' size.
        (count < 0).then(|| long(&mut rest));
        for _ in 0..count.unsigned_abs() {
            match (sized(&mut rest)?, sized(&mut rest)?) {
                (b"avro.schema", value) => schema = value,
                (b"avro.codec", value) => codec = value,
                _ => {}
            }
        }
    }
    let marker = rest.split_off(..16)?;
    Some(Header { length: bytes.len() - rest.len(), schema, codec, marker })
}
