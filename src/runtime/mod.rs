//! What the program takes from its machine: time, randomness, worker threads and memory.

pub mod allocator;
mod allowance;
mod budget;
#[cfg(feature = "kafka")]
mod guard;
mod world;

pub use allowance::{Allowance, Overdrawn};
pub use budget::{Budget, Permit};
#[cfg(feature = "kafka")]
pub use guard::guarded;
pub use world::{Backoff, Safeguard, World};
