//! Version 1 of `pgoutput`'s messages.

use bytes::Buf;

use super::Images;
use crate::model::{Operation, Timestamp};

/// PostgreSQL counts time from the year 2000.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentColumn {
    pub name: String,
    pub type_id: u32,
}

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Begin {
        commit: i64,
        time: Timestamp,
        xid: u32,
    },
    Commit {
        end: i64,
    },
    Relation {
        id: u32,
        columns: Vec<SentColumn>,
    },
    /// `images` is what [`Images::parse`] reads.
    Change {
        id: u32,
        operation: Operation,
        images: &'a [u8],
    },
    Truncate {
        ids: Vec<u32>,
    },
    /// A type, an origin or a user's own message.
    Other,
}

fn string(rest: &mut &[u8]) -> Option<String> {
    let text = rest.split_off(..memchr::memchr(0, rest)? + 1)?;
    Some(String::from_utf8_lossy(&text[..text.len() - 1]).into_owned())
}

impl<'a> Message<'a> {
    /// `None` if it is damaged, or of a kind that was not asked for.
    pub fn parse(mut rest: &'a [u8]) -> Option<Self> {
        Some(match rest.try_get_u8().ok()? {
            b'B' => Self::Begin {
                commit: rest.try_get_i64().ok().filter(|lsn| *lsn >= 0)?,
                time: Timestamp(rest.try_get_i64().ok()?.checked_add(EPOCH_MICROS)?),
                xid: rest.try_get_u32().ok()?,
            },
            b'C' => Self::Commit { end: rest.get(9..)?.try_get_i64().ok().filter(|lsn| *lsn >= 0)? },
            b'R' => {
                let id = rest.try_get_u32().ok()?;
                let _schema_table_and_identity = (string(&mut rest)?, string(&mut rest)?, rest.try_get_u8().ok()?);
                let count = rest.try_get_u16().ok()?;
                let column = |_| {
                    let (_flags, name) = (rest.try_get_u8().ok()?, string(&mut rest)?);
                    let (type_id, _modifier) = (rest.try_get_u32().ok()?, rest.try_get_i32().ok()?);
                    Some(SentColumn { name, type_id })
                };
                Self::Relation { id, columns: (0..count).map(column).collect::<Option<_>>()? }
            }
            tag @ (b'I' | b'U' | b'D') => {
                let id = rest.try_get_u32().ok()?;
                let operation = match (tag, Images::parse(rest)?) {
                    (b'I', Images { old: None, new: Some(_) }) => Operation::Insert,
                    (b'U', Images { new: Some(_), .. }) => Operation::Update,
                    (b'D', Images { old: Some(_), new: None }) => Operation::Delete,
                    _ => return None,
                };
                Self::Change { id, operation, images: rest }
            }
            b'T' => {
                let (count, _options) = (rest.try_get_u32().ok()?, rest.try_get_u8().ok()?);
                Self::Truncate { ids: (0..count).map(|_| rest.try_get_u32().ok()).collect::<Option<_>>()? }
            }
            b'Y' | b'O' | b'M' => Self::Other,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_cut_short_is_refused() {
        let update = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";
        let change = Message::Change { id: 7, operation: Operation::Update, images: &update[5..] };
        assert_eq!(Message::parse(update), Some(change));
        assert!((0..update.len()).all(|length| Message::parse(&update[..length]).is_none()));
        assert!([b"Y", b"O", b"M"].iter().all(|kind| Message::parse(*kind) == Some(Message::Other)));
    }
}
