//! A table's columns as records meet them: inferring types, growing, and casting values. No I/O.

mod builder;
mod infer;
mod target;
pub mod time;

pub use builder::{Builder, Fields, Found, Lengths, STEP, Values};
#[cfg(test)]
pub use infer::Inference;
pub use target::{DS, RAW_VALUE, RESCUED, SOURCE, SchemaChanges, SchemaSettings, Target};
