//! What the program takes from its machine: time, randomness, worker threads and memory.

pub mod allocator;
mod budget;
mod guard;
mod world;

pub use budget::{Budget, Permit};
pub use guard::guarded;
pub use world::{Backoff, Safeguard, World};
