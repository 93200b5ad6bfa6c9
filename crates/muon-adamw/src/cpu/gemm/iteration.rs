//! Interprets a recipe on one matrix.

use crate::recipe::{Precision, Product, Rational, Recipe, Shortcut};

/// Holds X and the three slots, and multiplies them.
pub(super) trait Engine {
    /// R ← s·XXᵀ, where s is `scale(‖X‖²)`.
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64);
    /// Q ← the function of the R that [`Self::gram`] would give. Returns the trace of QR.
    fn rational(&mut self, scale: impl FnOnce(f64) -> f64, rational: &Rational) -> f64;
    fn multiply(&mut self, product: &Product);
    /// Takes the last two steps from R, if it has a quicker way than the recipe's products. They
    /// are either a run of their own, or extend the one in Q.
    fn last_two_steps(&mut self, _is_own_run: bool) -> bool {
        false
    }
    /// The trace of R.
    fn trace(&self) -> f64;
    /// Whether two rows of X may be at a squared cosine above [`Shortcut::PARALLEL`]. Only the
    /// int16 engine is offered the shortcut, so the other does not look.
    fn has_parallel_rows(&self) -> bool {
        true
    }
    /// X ← QX + `shift`·X.
    fn apply(&mut self, shift: f64);
    /// Keeps a copy of R, if there is room for one.
    fn keep_gram(&mut self) -> bool {
        false
    }
    /// The trace of Q times that copy.
    fn trace_with_gram(&mut self) -> f64 {
        f64::NAN
    }
}

/// One matrix's way through a recipe, which may take an engine for each precision.
pub(in crate::cpu) struct Iteration<'a> {
    recipe: &'a Recipe,
    side: usize,
    pub prescale: f64,
    gain: f64,
    /// ‖X‖ before the first run.
    pub norm: f64,
    /// Whether to look for the alignment.
    aligns: bool,
    /// The inner product of the result and X / ‖X‖, if a single run gave it as a trace.
    pub alignment: Option<f64>,
}

impl<'a> Iteration<'a> {
    /// For an X with this short side, which was multiplied by `prescale`.
    pub fn new(recipe: &'a Recipe, side: usize, prescale: f64, aligns: bool) -> Self {
        Self { recipe, side, prescale, gain: 0.0, norm: 0.0, aligns, alignment: None }
    }

    /// Takes the runs of one precision.
    pub(super) fn advance(&mut self, engine: &mut impl Engine, precision: Precision) {
        let Self { recipe, side, prescale, ref mut gain, ref mut norm, aligns, .. } = *self;
        let runs = recipe.runs.iter().enumerate().filter(|(_, run)| run.precision == precision);
        for (index, run) in runs {
            let scale = |norm_squared: f64| {
                if index == 0 && norm_squared + recipe.eps > 0.0 {
                    *norm = norm_squared.sqrt();
                    *gain = 1.0 / (recipe.norm_margin * *norm + recipe.eps * prescale);
                }
                // With a tiny eps, the square of a zero matrix's gain would overflow.
                if norm_squared > 0.0 { *gain * *gain } else { 0.0 }
            };
            if let Some(rational) = &recipe.rational {
                let trace = engine.rational(scale, rational);
                self.alignment = aligns.then(|| trace / (*gain * *norm));
                return engine.apply(run.shift);
            }
            engine.gram(scale);
            let shortcut = recipe.shortcut.as_ref().filter(|_| {
                index == 0 && !(Shortcut::needs_distinct_rows(side) && engine.has_parallel_rows())
            });
            let mut is_last = index + 1 == recipe.runs.len();
            let may_be_only = index == 0 && (is_last || shortcut.is_some());
            let has_gram = aligns && may_be_only && engine.keep_gram();
            if !(is_last && engine.last_two_steps(true)) {
                run.products.iter().for_each(|product| engine.multiply(product));
            }
            if let Some(shortcut) = shortcut {
                let trace_before = engine.trace();
                shortcut.probe.iter().for_each(|product| engine.multiply(product));
                if Shortcut::is_safe(trace_before, engine.trace(), side) {
                    if !engine.last_two_steps(false) {
                        shortcut.products.iter().for_each(|product| engine.multiply(product));
                    }
                    is_last = true;
                }
            }
            if has_gram && is_last {
                self.alignment = Some(engine.trace_with_gram() / (*gain * *norm));
            }
            engine.apply(run.shift);
            if is_last {
                break;
            }
        }
    }

    /// The result is gain·X. Carrying the normalisation as a factor saves two passes over X.
    pub fn gain(&self) -> f64 {
        self.gain.min(f64::from(f32::MAX).sqrt())
    }
}
