//! Objects from one producer list their members in one order, so most names cost one comparison.

use std::borrow::Cow;

use super::cursor::{Cursor, Parse, Syntax};

/// Bounds what is remembered of an object with very many members.
const REMEMBERED_NAMES: usize = 4096;

/// A name as it stood in the input, with its quotes.
#[derive(Default)]
pub struct Spelling {
    pub quoted: Vec<u8>,
    /// The first sixteen bytes of `quoted`, and which of them exist.
    head: u128,
    mask: u128,
}

impl Spelling {
    pub fn set(&mut self, quoted: &[u8]) {
        let count = quoted.len().min(16);
        let (mut head, mut mask) = ([0; 16], [0; 16]);
        head[..count].copy_from_slice(&quoted[..count]);
        mask[..count].fill(0xFF);
        (self.head, self.mask) = (u128::from_le_bytes(head), u128::from_le_bytes(mask));
        quoted.clone_into(&mut self.quoted);
    }

    #[inline(always)]
    pub fn starts(&self, text: &[u8]) -> bool {
        match text.first_chunk::<16>() {
            Some(block) if self.quoted.len() <= 16 => {
                u128::from_le_bytes(*block) & self.mask == self.head && self.mask != 0
            }
            _ => !self.quoted.is_empty() && text.starts_with(&self.quoted),
        }
    }
}

/// The names of the last object's members, each with what it means to the reader.
pub struct Names<T>(Vec<(Spelling, T)>);

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Names<T> {
    /// Reads the name of the member at this `place` in its object, and the colon. Gives the name with its quotes.
    #[inline(always)]
    pub fn read<'a>(
        &mut self,
        cursor: &mut Cursor<'a>,
        place: usize,
        meaning: impl FnOnce(&str) -> T,
    ) -> Parse<(&'a [u8], &T)> {
        cursor.peek();
        let (start, place) = (cursor.at, place.min(REMEMBERED_NAMES));
        if !self.0.get(place).is_some_and(|(known, _)| known.starts(cursor.rest())) {
            self.learn(*cursor, place, meaning).map_err(|(at, syntax)| (cursor.at = at, syntax).1)?;
        }
        let (known, meant) = &self.0[place];
        cursor.at += known.quoted.len();
        let quoted = cursor.since(start);
        cursor.colon().map(|()| (quoted, meant))
    }

    /// Fails with where the cursor got to.
    #[cold]
    fn learn(
        &mut self,
        mut cursor: Cursor,
        place: usize,
        meaning: impl FnOnce(&str) -> T,
    ) -> Result<(), (usize, Syntax)> {
        let (start, mut scratch, mut spelling) = (cursor.at, Vec::new(), Spelling::default());
        let name = cursor.name(&mut scratch).map_err(|syntax| (cursor.at, syntax))?;
        spelling.set(cursor.since(start));
        let found = (spelling, meaning(&String::from_utf8_lossy(name)));
        match self.0.get_mut(place) {
            Some(known) => *known = found,
            None => self.0.push(found),
        }
        Ok(())
    }
}

/// The name that a valid string spells.
pub fn name(quoted: &[u8]) -> Cow<'_, str> {
    super::string(quoted).unwrap_or_default()
}
