//! Holds X and the small symmetric matrices, and takes a recipe's products on them.

mod x_products;

pub(in crate::cpu) use self::x_products::Tensors;
use super::formula::{Formula, P, Q, R, TWO_DEFAULT_STEPS};
use super::pack::{Line, Packed};
use super::prefetcher::Prefetcher;
use super::products::{Products, Start};
use super::strip;
use super::symmetric::{Symmetric, Terms, diagonal_of_product};
use super::{Kernel, with_vector};
use crate::cpu::gemm::{Engine, Iteration, Workspace, inverse};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::vectorized;
use crate::cpu::scratch::{Buffer, bytes_for};
use crate::recipe::{Precision, Product, Rational, Shortcut};

/// What takes one more symmetric matrix of scratch each.
#[derive(Clone, Copy, Default)]
pub(in crate::cpu) struct Extras {
    /// Keep the first R, so that the graft's ⟨X, O⟩ needs no pass over X.
    pub keeps_gram: bool,
    /// The recipe ends in two default steps; take them in four products.
    pub joins_last_steps: bool,
}

/// Call [`Self::load`], [`Self::iterate`] and [`Self::finish`], in that order.
pub(in crate::cpu) struct Int16<'a, 'x> {
    pub x: &'a mut Workspace<'x, f32>,
    side: usize,
    products: Products<'a>,
    /// The fourth is the first again, unless it `joins_last_steps`.
    slots: [Symmetric<'a>; 4],
    joins_last_steps: bool,
    /// Room for a copy of the first R.
    first_gram: Option<Symmetric<'a>>,
    /// Room for the two operands of a product, and the slots that they now hold.
    operands: [Buffer<'a, Line>; 2],
    packed: [Option<usize>; 2],
    /// Q ← QP waits until R has been advanced, because packing Q displaces the packed R.
    deferred: Option<Formula>,
    /// Whether R's squares hold XXᵀ.
    has_gram: bool,
    /// If X is yet to be multiplied by Q, the multiple of I that goes with it.
    owed_shift: Option<f32>,
}

fn operand_lines(short: usize, long: usize) -> [usize; 2] {
    let (length, symmetric) = (strip::length(short, long), Packed::lines_for(short, short));
    let strip = Packed::lines_for(short, length).max(Packed::lines_for(length, short));
    [symmetric, symmetric.max(strip)]
}

impl<'a, 'x> Int16<'a, 'x> {
    /// The scratch that it needs beside the workspace.
    pub fn scratch_bytes(short: usize, long: usize, extras: Extras) -> usize {
        let symmetric = 3 + usize::from(extras.keeps_gram) + usize::from(extras.joins_last_steps);
        symmetric * Symmetric::scratch_bytes(short)
            + bytes_for::<Line>(operand_lines(short, long).iter().sum())
    }

    pub fn new(
        kernel: Kernel,
        x: &'a mut Workspace<'x, f32>,
        extras: Extras,
        mut scratch: &'a mut [u8],
        team: Team<'a>,
    ) -> Self {
        let (side, long) = (x.rows.min(x.columns), x.rows.max(x.columns));
        let mut slot = || Symmetric::carve(&mut scratch, side);
        let [r, p, q] = [slot(), slot(), slot()];
        Self {
            x,
            side,
            products: Products { kernel, team, prefetcher: Prefetcher::default() },
            slots: [r, p, q, if extras.joins_last_steps { slot() } else { r }],
            joins_last_steps: extras.joins_last_steps,
            first_gram: extras.keeps_gram.then(slot),
            operands: operand_lines(side, long).map(|lines| Buffer::carve(&mut scratch, lines)),
            packed: [None; 2],
            deferred: None,
            has_gram: false,
            owed_shift: None,
        }
    }

    /// Takes the 16-bit runs, all but their last product with X.
    pub fn iterate(&mut self, iteration: &mut Iteration<'_>) {
        iteration.advance(self, Precision::Sixteen);
    }

    /// X, and if it is wanted and the first R was kept, the diagonal of Q times that R. After a
    /// single run, those are the inner products of the short side's vectors before and after.
    pub fn into_result(
        mut self,
        wants_diagonal: bool,
    ) -> (&'a mut Workspace<'x, f32>, Option<&'a [f32]>) {
        let diagonal = if wants_diagonal { self.diagonal_with_gram() } else { None };
        (self.x, diagonal)
    }

    /// It lies in R's diagonal.
    fn diagonal_with_gram(&mut self) -> Option<&'a [f32]> {
        // SAFETY: `self` is borrowed exclusively, and R's diagonal has served.
        let (gram, q, result) = unsafe {
            (self.first_gram?.parts(), self.slots[Q].parts(), self.slots[R].diagonal.all_mut())
        };
        vectorized(
            #[inline(always)]
            || diagonal_of_product(q, gram, result),
        );
        Some(&result[..self.side])
    }

    fn operand(&self, buffer: usize) -> Packed<'a> {
        Packed { lines: self.operands[buffer], rows: self.side, depth: self.side }
    }

    /// Packs a slot into one of the two buffers, unless it is there.
    fn pack_slot(&mut self, slot: usize, buffer: usize) -> Packed<'a> {
        let packed = self.operand(buffer);
        if self.packed[buffer].replace(slot) != Some(slot) {
            // SAFETY: `self` is borrowed exclusively.
            unsafe { self.products.pack_symmetric(&self.slots[slot], &packed) };
        }
        packed
    }

    fn evaluate(&mut self, Formula { target, operands: [left, right], factors, addends }: Formula) {
        let holds = |buffer: usize, slot| self.packed[buffer] == Some(slot);
        let first = usize::from(holds(1, left) || (holds(0, right) && left != right));
        let second = if left == right { first } else { 1 - first };
        let packed = match factors {
            [0.0, ..] => [self.operand(first); 2],
            _ => [self.pack_slot(left, first), self.pack_slot(right, second)],
        };
        let operands = [self.slots[left], self.slots[right]];
        let start = match addends {
            None => Start::Terms(&Terms { operands, factors, addends: [] }),
            Some(addends) => {
                let addends = addends.map(|(slot, factor)| (self.slots[slot], factor));
                Start::MoreTerms(&Terms { operands, factors, addends })
            }
        };
        // SAFETY: `self` is borrowed exclusively, and both operands are packed.
        unsafe { self.products.symmetric(&self.slots[target], &packed, start) };
        self.complete(target);
    }

    fn flush(&mut self) {
        if let Some(formula) = self.deferred.take() {
            self.evaluate(formula);
        }
    }

    /// Takes over a slot whose squares have just been computed.
    fn complete(&mut self, slot: usize) {
        self.packed = self.packed.map(|held| held.filter(|&held| held != slot));
        let matrix = self.slots[slot];
        // SAFETY: `self` is borrowed exclusively.
        with_vector!(self.products.kernel, v => unsafe { matrix.extract_diagonal(v) });
    }

    /// R ← s·XXᵀ, with the diagonal inside the squares.
    fn scaled_gram(&mut self, scale: impl FnOnce(f64) -> f64) {
        const ELEMENTS_PER_TASK: usize = 1 << 14;
        if self.owed_shift.is_some() {
            self.multiply_x(&mut None, None);
        }
        if !self.has_gram {
            self.load(None);
        }
        self.has_gram = false;
        let r = self.slots[R];
        // SAFETY: `self` is borrowed exclusively. Rounded rows keep their norms, so this is ‖X‖².
        let (factor, count) = unsafe { (scale(r.trace_of_squares()) as f32, r.parts()[0].len()) };
        self.products.team.for_each(count.div_ceil(ELEMENTS_PER_TASK), |task| {
            // SAFETY: each task has its own range.
            let values = unsafe { r.squares.get_mut(chunk(task, ELEMENTS_PER_TASK, count)) };
            vectorized(
                #[inline(always)]
                move || values.iter_mut().for_each(move |value| *value *= factor),
            );
        });
    }
}

impl Engine for Int16<'_, '_> {
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64) {
        self.scaled_gram(scale);
        self.complete(R);
    }

    fn rational(&mut self, scale: impl FnOnce(f64) -> f64, rational: &Rational) -> f64 {
        self.scaled_gram(scale);
        if let Some(copy) = self.first_gram {
            self.keep_gram();
            // SAFETY: `self` is borrowed exclusively.
            with_vector!(self.products.kernel, v => unsafe { copy.extract_diagonal(v) });
        }
        self.slots.swap(R, Q);
        // SAFETY: `self` is borrowed exclusively.
        let triangles = [Q, P, R].map(|slot| unsafe { self.slots[slot].squares.all_mut() });
        let trace = inverse::evaluate(rational, triangles, self.side, self.products.team);
        self.complete(Q);
        trace
    }

    fn multiply(&mut self, product: &Product) {
        let formula @ Formula { target, operands, .. } = product.into();
        if target != R || operands.contains(&Q) {
            self.flush();
        }
        match (target, operands) {
            (Q, [Q, P]) => self.deferred = Some(formula),
            _ => self.evaluate(formula),
        }
    }

    fn last_two_steps(&mut self, is_own_run: bool) -> bool {
        if self.joins_last_steps {
            self.flush();
            TWO_DEFAULT_STEPS.into_iter().for_each(|formula| self.evaluate(formula));
            match is_own_run {
                true => self.slots.swap(P, Q),
                false => self.evaluate(Formula::new(Q, [Q, P], [1.0, 0.0, 0.0])),
            }
        }
        self.joins_last_steps
    }

    fn trace(&self) -> f64 {
        // SAFETY: no task is running.
        let diagonal = unsafe { self.slots[R].diagonal.get(0..self.side) };
        diagonal.iter().copied().map(f64::from).sum()
    }

    fn has_parallel_rows(&self) -> bool {
        let r = self.slots[R];
        // SAFETY: no task is running.
        with_vector!(self.products.kernel, v => unsafe {
            r.has_correlation_above(v, Shortcut::PARALLEL)
        })
    }

    fn keep_gram(&mut self) -> bool {
        let Some(copy) = self.first_gram else { return false };
        // SAFETY: `self` is borrowed exclusively.
        let (copy, r) = unsafe { (copy.parts(), self.slots[R].parts()) };
        copy.into_iter().zip(r).for_each(|(copy, part)| copy.copy_from_slice(part));
        true
    }

    fn trace_with_gram(&mut self) -> f64 {
        self.flush();
        let diagonal = self.diagonal_with_gram().unwrap_or_default();
        diagonal.iter().copied().map(f64::from).sum()
    }

    fn apply(&mut self, shift: f64) {
        self.flush();
        self.owed_shift = Some(shift as f32);
    }
}
