//! A row's values, as the log and a binary `COPY` frame them.

use bytes::{Buf, BufMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datum<'a> {
    Null,
    /// A large value that an update left as it was.
    Unchanged,
    Text(&'a [u8]),
    /// Its binary form if its type [is copied so](crate::model::FieldType::is_copied_in_binary), and else its text.
    Copied(&'a [u8]),
}

#[derive(Clone, Copy, Debug)]
pub struct Tuple<'a> {
    rest: &'a [u8],
    left: u16,
    is_copied: bool,
}

impl<'a> Tuple<'a> {
    pub fn copied(mut rest: &'a [u8]) -> Option<Self> {
        Some(Self { left: rest.try_get_u16().ok()?, rest, is_copied: true })
    }

    /// Takes one from the front of a change.
    fn logged(rest: &mut &'a [u8]) -> Option<Self> {
        let tuple = Self { left: rest.try_get_u16().ok()?, rest, is_copied: false };
        let mut end = tuple;
        (0..tuple.left).try_for_each(|_| end.next().map(drop))?;
        *rest = end.rest;
        Some(tuple)
    }
}

impl<'a> Iterator for Tuple<'a> {
    type Item = Datum<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Datum<'a>> {
        self.left = self.left.checked_sub(1)?;
        if !self.is_copied {
            match self.rest.split_off_first()? {
                b'n' => return Some(Datum::Null),
                b'u' => return Some(Datum::Unchanged),
                b't' => {}
                _ => return None,
            }
        }
        let (length, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else { return Some(Datum::Null) };
        self.rest.split_off(..length).map(if self.is_copied { Datum::Copied } else { Datum::Text })
    }
}

/// A row before and after a change. An old one may have only its key, with nulls for the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Images<'a> {
    pub old: Option<Tuple<'a>>,
    pub new: Option<Tuple<'a>>,
}

impl<'a> Images<'a> {
    #[inline]
    pub fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut images = Self::default();
        while let Some(tag) = rest.split_off_first() {
            match (tag, images) {
                (b'K' | b'O', Self { old: None, new: None }) => images.old = Some(Tuple::logged(&mut rest)?),
                (b'N', Self { new: None, .. }) => images.new = Some(Tuple::logged(&mut rest)?),
                _ => return None,
            }
        }
        Some(images)
    }

    /// The new row, with the unchanged values that the old one has.
    #[inline]
    pub fn after(self) -> impl Iterator<Item = Datum<'a>> {
        let mut old = self.old;
        self.new.into_iter().flatten().map(move |datum| match (datum, old.as_mut().and_then(Iterator::next)) {
            (Datum::Unchanged, Some(known @ Datum::Text(_))) => known,
            _ => datum,
        })
    }

    /// Adds an image to a change.
    pub fn write<'d>(is_new: bool, row: impl ExactSizeIterator<Item = Datum<'d>>, out: &mut Vec<u8>) {
        out.push(if is_new { b'N' } else { b'O' });
        out.put_u16(row.len() as u16);
        for datum in row {
            match datum {
                Datum::Null => out.push(b'n'),
                Datum::Unchanged => out.push(b'u'),
                Datum::Text(text) | Datum::Copied(text) => {
                    out.push(b't');
                    out.put_u32(text.len() as u32);
                    out.extend_from_slice(text);
                }
            }
        }
    }
}
