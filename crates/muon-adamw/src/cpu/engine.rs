//! Interprets a recipe on one matrix.

use crate::recipe::{Product, Recipe, Shortcut};

/// Holds X and the three slots, and multiplies them.
pub(super) trait Engine {
    /// R ← s·XXᵀ, where s is `scale(‖X‖²)`.
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64);
    fn multiply(&mut self, product: &Product);
    /// The trace of R.
    fn trace(&self) -> f64;
    /// X ← QX.
    fn apply(&mut self);
}

/// Runs the recipe on an X that was multiplied by `prescale`, and returns the gain: the result is
/// gain·X. Carrying the normalisation as a factor saves two passes over X.
pub(super) fn iterate(
    engine: &mut impl Engine,
    recipe: &Recipe,
    side: usize,
    prescale: f64,
) -> f64 {
    let mut gain = 0.0;
    for (index, run) in recipe.runs.iter().enumerate() {
        engine.gram(|norm_squared| {
            if index == 0 && norm_squared + recipe.eps > 0.0 {
                gain = 1.0 / (recipe.norm_margin * norm_squared.sqrt() + recipe.eps * prescale);
            }
            // With a tiny eps, the square of a zero matrix's gain would overflow.
            if norm_squared > 0.0 { gain * gain } else { 0.0 }
        });
        run.products.iter().for_each(|product| engine.multiply(product));
        if let (0, Some(shortcut)) = (index, &recipe.shortcut) {
            shortcut.probe.iter().for_each(|product| engine.multiply(product));
            if Shortcut::is_safe(engine.trace(), side) {
                shortcut.products.iter().for_each(|product| engine.multiply(product));
                engine.apply();
                break;
            }
        }
        engine.apply();
    }
    gain.min(f64::from(f32::MAX).sqrt())
}
