//! Newton-Schulz as a short list of matrix products, which every back end interprets.
//!
//! One step is X ← PX, with P = aI + bR + cR² and R = XXᵀ. The Gram form (the Dao lab's Gram
//! Newton-Schulz) leaves the wide X alone for a *run* of steps, and works on small symmetric
//! matrices instead: R ← PRP and Q ← QP, then X ← QX once. The standard form is runs of one step.

use crate::options::{Dtype, Options, Triple};

/// A run multiplies small singular values by the product of its `a`s, and the rounding errors of
/// R by the square of that. Three default steps make 41.
const SAFE_GROWTH: f64 = 64.0;
/// What int16 bears if the matrix has many directions that matter. Five default steps make 485.
const HIGH_RANK_GROWTH: f64 = 500.0;
/// Over all runs, 16-bit rounding noise in a null space stays below the real directions up to
/// this growth. Seven default steps make 5,753.
const SIXTEEN_BIT_GROWTH: f64 = 6000.0;
/// In floating point, real gradients with at most this short side come out up to three times more
/// accurate with the restart after step 2, and larger ones with it after step 3.
const FEW_DIRECTIONS: usize = 128;
/// Q is never corrected within a run, so errors also add up with its length.
const LONGEST_RUN: usize = 5;

/// One of the three small symmetric matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// The Gram matrix of the X that the steps so far would have given.
    R,
    /// The polynomial of the current step.
    P,
    /// The product of the run's polynomials.
    Q,
}

/// `target` ← α·`left`·`right` + β·`left` + γ·I. All three commute and are symmetric, so one
/// triangle is enough. The target may be an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Product {
    pub target: Slot,
    pub left: Slot,
    pub right: Slot,
    pub alpha: f64,
    pub beta: f64,
    pub gamma: f64,
}

impl Product {
    fn of(target: Slot, left: Slot, right: Slot) -> Self {
        Self { target, left, right, alpha: 1.0, beta: 0.0, gamma: 0.0 }
    }

    fn polynomial(target: Slot, [a, b, c]: Triple) -> Self {
        Self { target, left: Slot::R, right: Slot::R, alpha: c, beta: b, gamma: a }
    }
}

/// R ← XXᵀ, then the products, then X ← QX.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The products, in order.
    pub products: Vec<Product>,
    /// The factor on the smallest singular values.
    pub growth: f64,
}

impl Run {
    fn new(triples: &[Triple]) -> Self {
        let mut products = vec![Product::polynomial(Slot::Q, triples[0])];
        for (index, &triple) in triples[1..].iter().enumerate() {
            products.extend(advance(index + 1));
            products.extend(extend_run(triple));
        }
        Self { products, growth: growth(triples) }
    }
}

/// R ← PRP after `steps_done` steps of a run. After the first, P is still in Q's place.
fn advance(steps_done: usize) -> [Product; 2] {
    let polynomial = if steps_done == 1 { Slot::Q } else { Slot::P };
    [Product::of(Slot::R, Slot::R, polynomial), Product::of(Slot::R, polynomial, Slot::R)]
}

fn extend_run(triple: Triple) -> [Product; 2] {
    [Product::polynomial(Slot::P, triple), Product::of(Slot::Q, Slot::Q, Slot::P)]
}

fn growth(triples: &[Triple]) -> f64 {
    triples.iter().map(|[a, ..]| a.abs()).product()
}

/// A way to finish the first of two runs without the restart, for matrices of high rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortcut {
    /// Brings R up to date. Its trace then counts the directions that matter.
    pub probe: [Product; 2],
    /// The steps of the second run, as a continuation of the first.
    pub products: Vec<Product>,
}

impl Shortcut {
    /// Whether enough directions matter to outweigh the rounding noise in the others.
    pub fn is_safe(trace: f64, side: usize) -> bool {
        trace >= (side as f64 / 3.0).min(32.0)
    }
}

/// Whether 16-bit arithmetic, integer or float16, meets the accuracy that the options ask for.
/// It does only for bfloat16, and not if so many steps are taken that it would give mostly noise.
pub fn allows_sixteen_bits(options: &Options) -> bool {
    options.ns_dtype == Dtype::BFloat16
        && growth(&options.ns_coefficients.table(options.ns_steps)) <= SIXTEEN_BIT_GROWTH
}

/// The type for a library's products. bfloat16 itself is never used: it is no faster than float16,
/// and eight times as coarse.
pub fn working_dtype(options: &Options, fast_float16: bool) -> Dtype {
    if fast_float16 && allows_sixteen_bits(options) {
        Dtype::Float16
    } else {
        options.ns_dtype.widened()
    }
}

/// How a back end multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// Block-scaled 16-bit integers, one triangle of each symmetric product.
    Int16,
    /// Floating point, one triangle of each symmetric product.
    Triangular,
    /// Floating point, through a library's general products.
    General,
}

/// The whole iteration for matrices of one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// X is first divided by `norm_margin`·‖X‖ + `eps`.
    pub norm_margin: f64,
    /// See `norm_margin`.
    pub eps: f64,
    /// The runs, in order.
    pub runs: Vec<Run>,
    /// Only [`Arithmetic::Int16`] has one.
    pub shortcut: Option<Shortcut>,
}

impl Recipe {
    /// The cheapest recipe that meets the accuracy of `options.ns_dtype` on a matrix with sides
    /// `short` ≤ `long`. The options must have passed their check.
    pub fn new(options: &Options, arithmetic: Arithmetic, short: usize, long: usize) -> Self {
        let table = options.ns_coefficients.table(options.ns_steps);
        let gram_pays = match arithmetic {
            Arithmetic::Int16 => true,
            Arithmetic::Triangular => long > short,
            Arithmetic::General => 2 * long > 3 * short,
        };
        let longest = if gram_pays { LONGEST_RUN } else { 1 };
        let restart_early = arithmetic != Arithmetic::Int16 && short <= FEW_DIRECTIONS;
        let runs = cut_into_runs(&table, longest, restart_early);
        let may_join = table.len() <= LONGEST_RUN && growth(&table) <= HIGH_RANK_GROWTH;
        let shortcut = match runs[..] {
            [first, second] if arithmetic == Arithmetic::Int16 && may_join => {
                let steps = second.iter().map(|&triple| extend_run(triple));
                let products = steps.collect::<Vec<_>>().join(&advance(2)[..]);
                Some(Shortcut { probe: advance(first.len()), products })
            }
            _ => None,
        };
        Self {
            norm_margin: options.ns_coefficients.norm_margin(),
            eps: options.ns_eps,
            runs: runs.into_iter().map(Run::new).collect(),
            shortcut,
        }
    }

    /// Multiplications plus additions for one matrix, with one triangle of each symmetric
    /// product, and the shortcut if there is one.
    pub fn operations(&self, short: usize, long: usize) -> f64 {
        let (runs, products) = match &self.shortcut {
            Some(shortcut) => {
                (1, self.runs[0].products.len() + shortcut.probe.len() + shortcut.products.len())
            }
            None => (self.runs.len(), self.runs.iter().map(|run| run.products.len()).sum()),
        };
        let (short, long) = (short as f64, long as f64);
        short * short * (3.0 * long * runs as f64 + short * products as f64)
    }
}

/// The fewest safe runs. The one that is left short comes first if `restart_early`, else last.
fn cut_into_runs(mut table: &[Triple], longest: usize, restart_early: bool) -> Vec<&[Triple]> {
    let mut runs = Vec::new();
    while !table.is_empty() {
        let take = |steps: usize| match restart_early {
            true => (&table[table.len() - steps..], &table[..table.len() - steps]),
            false => table.split_at(steps),
        };
        let longer = (2..=longest.min(table.len())).map(take);
        let (run, rest) =
            longer.take_while(|(run, _)| growth(run) <= SAFE_GROWTH).last().unwrap_or(take(1));
        runs.insert(if restart_early { 0 } else { runs.len() }, run);
        table = rest;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Coefficients;

    /// Interprets products on a 1×1 matrix.
    fn evaluate(products: &[Product], slots: &mut [f64; 3]) {
        for product in products {
            let (left, right) = (slots[product.left as usize], slots[product.right as usize]);
            slots[product.target as usize] =
                product.alpha * left * right + product.beta * left + product.gamma;
        }
    }

    #[test]
    fn every_form_is_the_same_polynomial() {
        let jordan = (1..=12).map(|steps| (Coefficients::Jordan, steps));
        for (ns_coefficients, ns_steps) in
            jordan.chain([(Coefficients::PolarExpress, 5), (Coefficients::You, 5)])
        {
            let step = |x: f64, [a, b, c]: Triple| a * x + b * x.powi(3) + c * x.powi(5);
            let expected = ns_coefficients.table(ns_steps).into_iter().fold(0.3, step);
            let options = Options { ns_coefficients, ns_steps, ..Options::default() };
            for arithmetic in [Arithmetic::Int16, Arithmetic::Triangular] {
                let recipe = Recipe::new(&options, arithmetic, 8, 8);
                let run = |x: f64, products: &[Product]| {
                    let mut slots = [x * x, f64::NAN, f64::NAN];
                    evaluate(products, &mut slots);
                    x * slots[Slot::Q as usize]
                };
                let result = recipe.runs.iter().fold(0.3, |x, each| run(x, &each.products));
                assert!((result - expected).abs() < 1e-10);
                if let Some(Shortcut { probe, products }) = &recipe.shortcut {
                    let joined = [&recipe.runs[0].products[..], probe, products].concat();
                    assert!((run(0.3, &joined) - expected).abs() < 1e-10);
                }
            }
        }
    }

    #[test]
    fn default_costs_match_the_closed_forms() {
        let cost = |arithmetic, long| {
            Recipe::new(&Options::default(), arithmetic, 1, long).operations(1, long)
        };
        assert_eq!(cost(Arithmetic::Int16, 4), 3.0 * 4.0 + 17.0);
        assert_eq!(cost(Arithmetic::Triangular, 4), 6.0 * 4.0 + 14.0);
        assert_eq!(cost(Arithmetic::Triangular, 1), 15.0 + 5.0);
    }
}
