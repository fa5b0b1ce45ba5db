//! JSON text to Arrow rows, in one pass and with no tree in between.

mod builder;
mod cursor;
mod fields;
mod infer;
mod lengths;
mod members;
mod number;
mod reader;
mod rows;
mod scalar;
#[cfg(test)]
mod tests;
mod validity;

pub use infer::{Inference, MAX_COLUMNS};
pub use members::{Member, Object, integer, items, member, members, quote, string, unquoted, values};
pub use reader::{Certainty, Refusal};
pub use rows::{Extras, Rows};
