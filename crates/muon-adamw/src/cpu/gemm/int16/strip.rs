//! X is cut across its long side into strips. The Gram matrix is a sum over them, and Q multiplies
//! each on its own, so a strip is loaded, packed and multiplied while it is in the cache.

use std::ops::Range;

use super::pack::Square;
use super::{KC, PANEL};
use crate::cpu::access::Window;
use crate::cpu::gemm::Workspace;
use crate::cpu::scratch::Buffer;

/// A strip of a thin matrix has about this many elements.
const ELEMENTS: usize = 1 << 16;

/// How much of the long side a strip takes. It follows from the shape alone, because the graft's
/// sums are rounded strip by strip.
pub(super) fn length(short: usize, long: usize) -> usize {
    let blocks = (ELEMENTS / (short.next_multiple_of(PANEL) * KC)).max(1);
    long.min(KC << blocks.ilog2())
}

/// The strips of a matrix with these rows and columns in memory.
pub(super) fn windows(shape: [usize; 2], is_wide: bool) -> impl Iterator<Item = Window> {
    let [short, long] = if is_wide { shape } else { [shape[1], shape[0]] };
    let length = length(short, long);
    (0..long).step_by(length).map(move |start| {
        let part = start..long.min(start + length);
        if is_wide { [0..short, part] } else { [part, 0..short] }
    })
}

/// A window of the padded X, which starts at whole panels.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    x: Buffer<'a, f32>,
    origin: usize,
    ld: usize,
}

impl<'a> Strip<'a> {
    pub fn new(x: &'a mut Workspace<'_, f32>, [rows, columns]: &Window) -> Self {
        Self { origin: rows.start * x.ld + columns.start, ld: x.ld, x: Buffer::new(x.data) }
    }

    /// The first of some squares in one row of them.
    #[inline(always)]
    pub fn squares(self, row: usize, columns: Range<usize>) -> Square {
        let start = self.origin + row * PANEL * self.ld;
        let end = start + (PANEL - 1) * self.ld + columns.end * PANEL;
        Square { start: self.x.at(start + columns.start * PANEL..end), stride: self.ld }
    }
}
