//! Newton-Schulz as a short list of matrix products, which every back end interprets.
//!
//! One step is X ← PX, with P = aI + bR + cR² and R = XXᵀ. The Gram form (the Dao lab's Gram
//! Newton-Schulz) leaves the wide X alone for a *run* of steps, and works on small symmetric
//! matrices instead: R ← PRP and Q ← QP, then X ← QX once. The standard form is runs of one step.
//! A rational method is one run, whose Q is a sum of inverses instead of products.

mod rational;
mod schedule;
mod steps;

pub use self::rational::{Fraction, Rational};
pub use self::schedule::{Precision, allows_sixteen_bits};
use self::schedule::{may_join, schedule, takes_shifts};
use self::steps::{Step, growth};
use crate::options::{Dtype, Options, Triple};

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

/// `target` ← α·`left`·`right` + β·`left` + δ·`right` + γ·I. All three commute and are symmetric,
/// so one triangle is enough. The target may be an operand. In 16 bits δ is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Product {
    pub target: Slot,
    pub left: Slot,
    pub right: Slot,
    pub alpha: f64,
    pub beta: f64,
    pub gamma: f64,
    pub delta: f64,
}

impl Product {
    fn of(target: Slot, left: Slot, right: Slot) -> Self {
        Self { target, left, right, alpha: 1.0, beta: 0.0, gamma: 0.0, delta: 0.0 }
    }

    fn polynomial(target: Slot, [a, b, c]: Triple) -> Self {
        Self { alpha: c, beta: b, gamma: a, ..Self::of(target, Slot::R, Slot::R) }
    }
}

/// R ← XXᵀ, then the products, then X ← QX + `shift`·X.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// What the products are made in.
    pub precision: Precision,
    /// The products, in order.
    pub products: Vec<Product>,
    /// The factor on the smallest singular values.
    pub growth: f64,
    /// The multiple of I that the products leave out of Q. In float16 it is zero.
    pub shift: f64,
}

impl Run {
    fn new(steps: &[Step], precision: Precision) -> Self {
        let mut products = vec![Product::polynomial(Slot::Q, steps[0].triple)];
        for (index, step) in steps[1..].iter().enumerate() {
            products.extend(advance(index + 1));
            products.extend(extend_run(step.triple));
        }
        Self { precision, products, growth: growth(steps), shift: 0.0 }
    }

    /// Keeps the multiples of I out of P and Q. A large diagonal entry sits at another place in
    /// each row's sum, so equal rows would round differently, and their difference would grow.
    fn leave_out_identity(&mut self) {
        let mut shifts = [0.0; 3];
        for product in &mut self.products {
            let (left, right) = (shifts[product.left as usize], shifts[product.right as usize]);
            product.beta += product.alpha * right;
            product.delta = product.alpha * left;
            shifts[product.target as usize] = product.beta * left + product.gamma;
            product.gamma = 0.0;
        }
        self.shift = shifts[Slot::Q as usize];
    }

    /// Leaves out of Q what it is on a null space. The rest of Q multiplies the rounded X, and is
    /// nearly zero there, so the rounding gives a matrix of low rank no new directions. Errors in
    /// Q itself do no such harm, because they only mix the rows of X.
    fn shift_by_growth(&mut self, steps: &[Step]) {
        self.shift = steps.iter().map(|step| step.triple[0]).product();
        if let Some(last) = self.products.last_mut() {
            last.gamma -= self.shift;
        }
    }

    /// Makes Q ← PQ of Q ← QP. Rounded factors do not commute, and only this order applies the
    /// steps to X as they were applied to R. With one triangle of each product, neither does.
    fn multiply_from_the_left(&mut self) {
        for product in self.products.iter_mut().filter(|product| product.left == Slot::Q) {
            std::mem::swap(&mut product.left, &mut product.right);
        }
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

/// A way to finish the first of two runs without the restart, for matrices of high rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortcut {
    /// Brings R up to date. Its trace then counts the directions that matter.
    pub probe: [Product; 2],
    /// The steps of the second run, as a continuation of the first.
    pub products: Vec<Product>,
}

impl Shortcut {
    /// Two rows count as parallel from this squared cosine on.
    pub const PARALLEL: f32 = 0.995;
    /// This many directions outweigh the noise of a matrix of any size.
    const MANY_DIRECTIONS: f64 = 32.0;

    /// Whether parallel rows rule out the shortcut at this side. They put large rounding errors
    /// straight into a null space, and a small matrix has too few directions to average them out.
    pub fn needs_distinct_rows(side: usize) -> bool {
        side as f64 / 3.0 < Self::MANY_DIRECTIONS
    }

    /// Whether enough directions matter to outweigh the rounding noise in the others, from the
    /// trace of R before and after the probe. A trace that falls shows that few small singular
    /// values are left to grow, so the other directions are a null space.
    pub fn is_safe(before: f64, after: f64, side: usize) -> bool {
        after >= (side as f64 / 3.0).min(before.max(Self::MANY_DIRECTIONS))
    }
}

/// How a back end multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// As `Triangular`, with block-scaled 16-bit integers where they are precise enough.
    Int16,
    /// Floating point, one triangle of each symmetric product.
    Triangular,
    /// Floating point, through a library's general products.
    General,
    /// As `General`, with float16 where it is precise enough. bfloat16 itself is never used: it
    /// is no faster, and eight times as coarse.
    Float16,
}

/// The whole iteration for matrices of one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// X is first divided by `norm_margin`·‖X‖ + `eps`.
    pub norm_margin: f64,
    /// See `norm_margin`.
    pub eps: f64,
    /// The runs, in order. Their precision never rises.
    pub runs: Vec<Run>,
    /// Only [`Arithmetic::Int16`] has one.
    pub shortcut: Option<Shortcut>,
    /// If there is one, it gives Q for the only run, which has no products.
    pub rational: Option<Rational>,
}

impl Recipe {
    /// The cheapest recipe that meets the accuracy of `options.ns_dtype` on a matrix with sides
    /// `short` ≤ `long`. The options must have passed their check.
    pub fn new(options: &Options, arithmetic: Arithmetic, short: usize, long: usize) -> Self {
        let (norm_margin, eps) = (options.ns_coefficients.norm_margin(), options.norm_eps());
        if let Some(rational) = Rational::of(options.ns_method) {
            let precision = rational.precision(options.ns_dtype, arithmetic);
            let run =
                Run { precision, products: Vec::new(), growth: rational.growth(), shift: 0.0 };
            return Self {
                norm_margin,
                eps,
                runs: vec![run],
                shortcut: None,
                rational: Some(rational),
            };
        }
        let steps = Step::all(options);
        let scheduled = schedule(&steps, options.ns_dtype, arithmetic, short, long);
        let shortcut = match scheduled[..] {
            [(first, Precision::Sixteen), (second, _)]
                if arithmetic == Arithmetic::Int16 && may_join(&steps) =>
            {
                let extensions = second.iter().map(|step| extend_run(step.triple));
                let products = extensions.collect::<Vec<_>>().join(&advance(2)[..]);
                Some(Shortcut { probe: advance(first.len()), products })
            }
            _ => None,
        };
        let has_bits_to_spare = options.ns_dtype == Dtype::Float64 || allows_sixteen_bits(options);
        let mut remaining = steps.len();
        let run = |(own, precision): (&[Step], _)| {
            let mut run = Run::new(own, precision);
            remaining -= own.len();
            match precision {
                Precision::Sixteen if arithmetic == Arithmetic::Float16 => {
                    run.multiply_from_the_left()
                }
                Precision::Sixteen if takes_shifts(&steps) && remaining > 0 => {
                    run.shift_by_growth(own)
                }
                Precision::Sixteen => {}
                _ if has_bits_to_spare => {}
                // Also in float64, for which a device that has none uses float32.
                _ => run.leave_out_identity(),
            }
            run
        };
        Self {
            norm_margin,
            eps,
            runs: scheduled.into_iter().map(run).collect(),
            shortcut,
            rational: None,
        }
    }

    /// Whether any run has this precision.
    pub fn uses(&self, precision: Precision) -> bool {
        self.runs.iter().any(|run| run.precision == precision)
    }

    /// The precisions before that of the last run, in order.
    pub fn early_precisions(&self) -> impl Iterator<Item = Precision> {
        let changes = self.runs.windows(2).filter(|pair| pair[0].precision != pair[1].precision);
        changes.map(|pair| pair[0].precision)
    }

    /// Multiplications plus additions for one matrix, with one triangle of each symmetric
    /// product, and the shortcut if there is one. Beside int16 products an inverse counts twice, because
    /// it is taken in float32.
    pub fn operations(&self, short: usize, long: usize) -> f64 {
        let count = |products: &[Product]| products.iter().filter(|each| each.alpha != 0.0).count();
        let (runs, products) = match &self.shortcut {
            Some(shortcut) => (
                1,
                count(&self.runs[0].products) + shortcut.probe.len() + count(&shortcut.products),
            ),
            None => (self.runs.len(), self.runs.iter().map(|run| count(&run.products)).sum()),
        };
        let inverses = self.rational.map_or(0, |rational| rational.fractions.len());
        let products = products + inverses * if self.uses(Precision::Sixteen) { 2 } else { 1 };
        let (short, long) = (short as f64, long as f64);
        short * short * (3.0 * long * runs as f64 + short * products as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{Coefficients, Method};

    /// Interprets products on a 1×1 matrix.
    fn evaluate(products: &[Product], slots: &mut [f64; 3]) {
        for product in products {
            let (left, right) = (slots[product.left as usize], slots[product.right as usize]);
            slots[product.target as usize] = product.alpha * left * right
                + product.beta * left
                + product.delta * right
                + product.gamma;
        }
    }

    #[test]
    fn every_form_is_the_same_polynomial() {
        let jordan = (1..=12).map(|steps| (Coefficients::Jordan, steps));
        for (ns_coefficients, ns_steps) in jordan.chain([
            (Coefficients::PolarExpress, 5),
            (Coefficients::You, 5),
            (Coefficients::Cubic5, 5),
            (Coefficients::DeepSeekV4, 5),
        ]) {
            let step = |x: f64, [a, b, c]: Triple| a * x + b * x.powi(3) + c * x.powi(5);
            let expected = ns_coefficients.table(ns_steps).into_iter().fold(0.3, step);
            let options = Options { ns_coefficients, ns_steps, ..Options::default() };
            for arithmetic in [Arithmetic::Int16, Arithmetic::Triangular, Arithmetic::Float16] {
                let recipe = Recipe::new(&options, arithmetic, 8, 32);
                let run = |x: f64, products: &[Product]| {
                    let mut slots = [x * x, f64::NAN, f64::NAN];
                    evaluate(products, &mut slots);
                    x * slots[Slot::Q as usize]
                };
                let result =
                    recipe.runs.iter().fold(0.3, |x, each| run(x, &each.products) + each.shift * x);
                assert!((result - expected).abs() < 1e-10);
                if let Some(Shortcut { probe, products }) = &recipe.shortcut {
                    let joined = [&recipe.runs[0].products[..], probe, products].concat();
                    assert!((run(0.3, &joined) - expected).abs() < 1e-10);
                }
            }
        }
    }

    #[test]
    fn only_the_early_steps_of_a_long_iteration_leave_sixteen_bits() {
        use Precision::{Float32, Float64, Sixteen};
        let precisions = |ns_steps| {
            let options = Options { ns_steps, ..Options::default() };
            let runs = Recipe::new(&options, Arithmetic::Int16, 256, 1024).runs;
            runs.iter().map(|run| (run.precision, run.shift != 0.0)).collect::<Vec<_>>()
        };
        let (plain, shifted) = ((Sixteen, false), (Sixteen, true));
        assert_eq!(precisions(5), [plain; 2]);
        assert_eq!(precisions(8), [shifted, shifted, shifted, plain]);
        assert_eq!(precisions(10), [shifted, shifted, shifted, shifted, plain]);
        assert_eq!(
            precisions(12),
            [(Float64, true), (Float32, true), shifted, shifted, shifted, plain]
        );
    }

    #[test]
    fn default_costs_match_the_closed_forms() {
        let cost = |arithmetic, long| {
            Recipe::new(&Options::default(), arithmetic, 1, long).operations(1, long)
        };
        assert_eq!(cost(Arithmetic::Int16, 4), 3.0 * 4.0 + 17.0);
        assert_eq!(cost(Arithmetic::Triangular, 4), 6.0 * 4.0 + 14.0);
        assert_eq!(cost(Arithmetic::Triangular, 1), 15.0 + 5.0);
        let halley = Options { ns_method: Method::Halley, ..Options::default() };
        assert_eq!(Recipe::new(&halley, Arithmetic::Int16, 1, 4).operations(1, 4), 3.0 * 4.0 + 2.0);
    }
}
