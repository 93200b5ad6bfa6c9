//! The two products with X, strip by strip, between the passes over the parameter's tensors.

use super::Int16;
use crate::cpu::access::{Span, StridedMut, Window};
use crate::cpu::gemm::int16::formula::{Q, R};
use crate::cpu::gemm::int16::pack::Packed;
use crate::cpu::gemm::int16::prefetcher::Prefetcher;
use crate::cpu::gemm::int16::products::Start;
use crate::cpu::gemm::int16::strip::{self, Strip};
use crate::cpu::gemm::int16::{PANEL, padding};

/// The tensors that X comes from and goes to.
pub(in crate::cpu) trait Tensors {
    /// Fills a window of `x`.
    fn load(&mut self, x: StridedMut<'_>, window: &Window);
    /// Takes the finished part that `x` is limited to.
    fn store(&mut self, scale: f64, x: StridedMut<'_>);
    /// The memory that loading a window reads.
    fn inputs(&self, window: &Window) -> [Span; 2];
    /// The memory that storing a window of the result changes.
    fn output(&self, window: &Window) -> Span;
    /// The memory that this thread is likely to read first after this matrix.
    fn upcoming(&self) -> [Span; 2];
}

impl<'a> Int16<'a, '_> {
    /// The first window that [`Self::load`] asks for, in a matrix of this shape in memory.
    pub fn first_window(shape: [usize; 2]) -> Window {
        strip::windows(shape, shape[0] <= shape[1]).next().unwrap_or_default()
    }

    fn windows(&self) -> impl Iterator<Item = Window> + use<> {
        strip::windows([self.x.rows, self.x.columns], self.x.is_wide())
    }

    /// The multiplications of Q times a window. Its Gram matrix takes half as many.
    fn work(&self, [rows, columns]: &Window) -> usize {
        rows.len() * columns.len() * self.side.next_multiple_of(PANEL)
    }

    /// Loads X strip by strip, and sums its Gram matrix on the way. Without `tensors`, X is there.
    pub fn load(&mut self, mut tensors: Option<&mut dyn Tensors>) {
        let (mut windows, mut start) = (self.windows().peekable(), Start::Zero);
        let is_whole = strip::length(self.side, usize::MAX) >= self.x.rows.max(self.x.columns);
        let loads_strips = !padding::moves_rows(self.x);
        if let (false, Some(tensors)) = (loads_strips, &mut tensors) {
            self.windows().for_each(|window| tensors.load(self.x.strided(), &window));
        }
        padding::pad(self.x);
        while let Some(window) = windows.next() {
            if let Some(tensors) = &mut tensors {
                if loads_strips {
                    tensors.load(self.x.strided(), &window);
                }
                if let Some(next) = windows.peek().filter(|_| loads_strips) {
                    let ([gradient, momentum], x) =
                        (tensors.inputs(next), self.x.strided().span(next));
                    self.products.prefetcher =
                        Prefetcher::new([gradient, momentum, x], self.work(&window) / 2);
                } else if is_whole {
                    let ([gradient, momentum], weight) =
                        (tensors.upcoming(), tensors.output(&window));
                    // Both products with X, and about 16 symmetric ones.
                    let work = 3 * self.work(&window) / 2 + 8 * self.side.pow(3);
                    self.products.prefetcher = Prefetcher::new([weight, gradient, momentum], work);
                }
            }
            let packed = self.pack_strip(&window, self.x.is_wide());
            // SAFETY: `self` is borrowed exclusively, and the strip is packed.
            unsafe { self.products.symmetric(&self.slots[R], &[packed; 2], start) };
            start = Start::Target;
        }
        self.has_gram = true;
    }

    /// Takes the last product with X. With a `scale`, it hands each finished strip to the tensors.
    pub fn finish(&mut self, mut tensors: Option<&mut dyn Tensors>, scale: Option<f64>) {
        if self.x.columns >= PANEL {
            return self.multiply_x(&mut tensors, scale);
        }
        self.multiply_x(&mut tensors, None);
        padding::close_up(self.x);
        if let (Some(tensors), Some(scale)) = (tensors, scale) {
            tensors.store(scale, self.x.strided());
        }
    }

    /// X ← QX.
    pub(super) fn multiply_x(
        &mut self,
        tensors: &mut Option<&mut dyn Tensors>,
        scale: Option<f64>,
    ) {
        let shift = self.owed_shift.take().unwrap_or(0.0);
        // The second buffer has the room for strips.
        let (q, is_wide) = ((self.slots[Q], self.pack_slot(Q, 0), shift), self.x.is_wide());
        let (mut windows, mut is_first) = (self.windows().peekable(), true);
        while let Some(window) = windows.next() {
            let next = windows.peek().map(|next| [self.x.strided().span(next), Span::default()]);
            if let Some(tensors) = tensors.as_ref().filter(|_| !is_first || next.is_some()) {
                let [first, second] = next.unwrap_or_else(|| tensors.upcoming());
                let spans = [tensors.output(&window), first, second];
                self.products.prefetcher = Prefetcher::new(spans, self.work(&window));
            }
            let packed = self.pack_strip(&window, !is_wide);
            // SAFETY: `self` is borrowed exclusively, and both operands are packed.
            unsafe { self.products.apply(q, (Strip::new(self.x, &window), packed), is_wide) };
            if let (Some(tensors), Some(scale)) = (&mut *tensors, scale) {
                tensors.store(scale, self.x.strided().within(&window));
            }
            is_first = false;
        }
    }

    fn pack_strip(&mut self, window: &Window, by_rows: bool) -> Packed<'a> {
        let [rows, depth] = if by_rows { [0, 1] } else { [1, 0] }.map(|axis| window[axis].len());
        let packed = Packed { lines: self.operands[1], rows, depth };
        self.packed[1] = None;
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.products.pack_strip(Strip::new(self.x, window), by_rows, &packed) };
        packed
    }
}
