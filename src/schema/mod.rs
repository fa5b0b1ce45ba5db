//! A table's columns as records meet them: inferring types, growing, and casting values. No I/O.

mod builder;
mod declared;
mod evolve;
mod infer;
mod numbers;
pub mod rescued;
mod target;
pub mod time;

pub use builder::{Builder, Fields, Found, Lengths, STEP, Values};
pub use declared::{Rename, declare};
pub use evolve::{escalate, granted, join};
pub use infer::free_name;
pub use target::{
    DS, RAW_VALUE, RESCUED, SOURCE, SchemaChanges, SchemaSettings, Target, declare_partitions, for_each_time,
};
