//! JSON text: finding records in it, reading it with no tree in between, and writing rows as it.

mod cursor;
pub mod frame;
mod members;
mod names;
mod number;
mod write;

pub use cursor::{Cursor, Parse, Syntax, minify_into, non_finite};
pub use members::{Member, Object, integer, items, member, members, object, quote, spell, string, unquoted, values};
pub use names::{Names, Spelling, name};
pub use number::Number;
pub use write::{lines, sparse_lines, split, variant};
