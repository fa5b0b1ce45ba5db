//! Alluvium lands streams in Delta Lake tables: exactly once, with no cluster.
//!
//! The crate exists for its programs. Everything but their entry points is private.
//!
//! Messages go from a `source` through `format`, and if they have keys through `merge`, to the `sink`.
//! `pipeline` joins the stages. See docs/internals/architecture.md.

mod cli;
mod delta;
mod format;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
#[path = "../fuzz/targets/mod.rs"]
pub mod fuzz;
mod json;
mod lambda;
mod lookup;
mod merge;
mod meter;
mod model;
mod pipeline;
mod runtime;
mod schema;
mod sink;
mod source;

pub use cli::main as cli_main;
pub use lambda::main as lambda_main;
