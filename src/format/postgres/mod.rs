//! PostgreSQL's logical replication messages, its copied rows, and the values in both. No I/O.

mod message;
mod text;
mod tuple;
mod value;

pub use self::message::{EPOCH_MICROS, Message, SentColumn};
pub use self::tuple::{Datum, Images, Tuple};
pub use self::value::{Value, column_of};
