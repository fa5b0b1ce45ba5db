//! What the program takes from its machine: time, randomness, worker threads and memory.

pub mod allocator;
mod allowance;
mod budget;
mod guard;
mod world;

pub use allowance::{Allowance, Overdrawn};
pub use budget::{Budget, Permit};
pub use guard::guarded;
pub use world::{Backoff, Safeguard, World};
