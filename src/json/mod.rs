//! JSON text: finding records in it, reading it with no tree in between, and writing rows as it.

mod cursor;
pub mod frame;
mod members;
mod number;
mod write;

pub use cursor::{Cursor, Parse, Syntax, minify_into};
pub use members::{Member, Object, integer, items, member, members, quote, string, unquoted, values};
pub use number::Number;
pub use write::{lines, split, variant};
