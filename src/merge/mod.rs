//! Takes each key's changes in order, to find what its row ends as. Knows no format, and does no I/O.

mod change;
mod displaced;
mod effects;
mod exact;
mod fold;
mod kept;
mod keyless;
mod needs;
mod order;
mod partial;
mod row;

pub use self::change::{Change, ChangeBatch, Dialect, Lookup, Made, Op, Traits};
pub use self::effects::{DeletedRow, Effects, Fold, Marked, Step, StepKind};
pub use self::keyless::Run;
pub use self::needs::{Known, Wanted};
pub use self::row::{Row, TypedRow, gather, gather_in_any_order};
