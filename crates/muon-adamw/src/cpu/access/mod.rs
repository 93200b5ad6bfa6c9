//! Reads and writes tensors as rows of numbers, whatever their types and strides.
//!
//! An [`Operand`] is a tensor whose axes are grouped into rows and columns, when a step is
//! prepared. [`Strided`] is one matrix of it, and [`fold`] walks several of those together.
//! [`Stored`] is an operand that may be kept in a compact form, which the walk decodes and encodes.

mod cursor;
mod encoded;
mod operand;
mod stored;
mod strided;
mod tiles;
mod walk;

pub(super) use operand::{MemoryOrder, Operand};
pub use stored::{Rounding, StateViews};
pub(super) use stored::{Stored, StoredViews};
pub(super) use strided::{Order, Span, Strided, StridedMut, Window};
pub(super) use tiles::for_each_tile;
pub(super) use walk::{fold, for_each};

use super::parallel::{self, Team, Threads};

/// The time of a pass over a tensor of this size, in operations of the microkernel.
pub(super) fn pass_cost(elements: usize) -> f64 {
    1e4 + 30.0 * elements as f64
}

/// Calls `work` for each item, which stands for a pass over a tensor of some `elements`.
pub(super) fn for_each_tensor<T: Send>(
    threads: &dyn Threads,
    items: &mut [T],
    elements: impl Fn(&T) -> usize + Send,
    work: impl Fn(&mut T, Team<'_>) + Sync,
) {
    let (cost, leaders) = (move |item: &T| pass_cost(elements(item)), 0..threads.count().max(1));
    if !items.is_empty() {
        parallel::for_each(threads, items, cost, leaders, |item, _, team| work(item, team));
    }
}
