//! Takes one matrix through a step, on the engines that suit it.

use super::job::MatrixJob;
use super::normuon;
use super::passes::Passes;
use crate::cpu::UpdateNorms;
use crate::cpu::access::Span;
use crate::cpu::gemm::int16::{self, Extras, Int16, Kernel};
use crate::cpu::gemm::{Iteration, Workspace, float};
use crate::cpu::parallel::Team;
use crate::cpu::real::Real;
use crate::cpu::scratch::carve;
use crate::geometry::Matrix;
use crate::options::{Coefficients, Options};
use crate::recipe::{Arithmetic, Precision, Recipe};

/// Thinner matrices would be mostly padding in the int16 kernels.
const THINNEST_INT16: usize = 5;
/// On thinner matrices, the sums that replace a product of the last two steps cost as much.
const THINNEST_JOINED: usize = 128;
/// What the work around the products costs, as measured in operations of the microkernel.
const COST_PER_MATRIX: f64 = 5e5;
const COST_PER_ELEMENT: f64 = 250.0;

/// How the matrices of one shape and one group are worked on. The workspace has the type and the
/// padding that the last runs of the recipe need.
pub(super) struct MatrixPlan {
    recipe: Recipe,
    /// `None` unless the last runs are in int16.
    kernel: Option<Kernel>,
    extras: Extras,
    pub scratch_bytes: usize,
    /// The time for one matrix, in operations of the microkernel.
    pub cost: f64,
}

impl MatrixPlan {
    pub(super) fn new(options: &Options, matrix: Matrix, kernel: Option<Kernel>) -> Self {
        let ((short, long), shape) = (matrix.sides(), [matrix.rows, matrix.columns]);
        let kernel = kernel.filter(|_| short >= THINNEST_INT16);
        let arithmetic = if kernel.is_some() { Arithmetic::Int16 } else { Arithmetic::Triangular };
        let recipe = Recipe::new(options, arithmetic, short, long);
        let kernel = kernel.filter(|_| recipe.uses(Precision::Sixteen));

        let extras = extras(options, &recipe, matrix);

        let single = [Workspace::<f32>::bytes(shape, 1), float::scratch_bytes::<f32>(shape)];
        let double = [Workspace::<f64>::bytes(shape, 1), float::scratch_bytes::<f64>(shape)];
        let [workspace, last_runs] = match kernel {
            Some(_) => [
                Workspace::<f32>::bytes(shape, int16::PANEL),
                Int16::scratch_bytes(short, long, extras),
            ],
            None if recipe.uses(Precision::Float32) => single,
            None => double,
        };
        let early_runs = recipe.early_precisions().next().map_or(0, |widest| {
            (if widest == Precision::Float64 { double } else { single }).iter().sum()
        });
        let row_sums = normuon::scratch_bytes(options, matrix);
        let around_products = COST_PER_MATRIX + COST_PER_ELEMENT * (short * long) as f64;
        Self {
            kernel,
            extras,
            scratch_bytes: row_sums + workspace + last_runs.max(early_runs),
            cost: recipe.operations(short, long) + around_products,
            recipe,
        }
    }

    pub(super) fn uses_faer(&self) -> bool {
        self.recipe.uses(Precision::Float32) || self.recipe.uses(Precision::Float64)
    }

    /// `upcoming` is the memory that the next matrix reads first.
    pub(super) fn run(
        &self,
        job: MatrixJob<'_>,
        upcoming: [Span; 2],
        mut scratch: &mut [u8],
        team: Team<'_>,
    ) -> UpdateNorms {
        let team = team.for_elements(job.matrix.rows * job.matrix.columns);
        let (options, order) = (job.options, job.contiguous_order);
        let row_sums = carve(&mut scratch, normuon::scratch_bytes(options, job.matrix));
        let passes = &mut Passes::new(job, upcoming, team);
        match self.kernel {
            Some(kernel) if self.recipe.early_precisions().next().is_none() => {
                self.run_in_strips(kernel, passes, row_sums, scratch);
            }
            Some(kernel) => self.run_whole(passes, row_sums, scratch, |x, iteration, scratch| {
                let mut engine = Int16::new(kernel, x, self.extras, scratch, team);
                engine.iterate(iteration);
                engine.finish(None, None);
            }),
            None if self.recipe.uses(Precision::Float32) => {
                self.run_whole(passes, row_sums, scratch, |x, iteration, scratch| {
                    float::orthogonalize::<f32>(x, order, iteration, scratch, team);
                });
            }
            None => self.run_whole(passes, row_sums, scratch, |x, iteration, scratch| {
                float::orthogonalize::<f64>(x, order, iteration, scratch, team);
            }),
        }
        passes.norms
    }

    fn workspace<'a, T: Real>(
        &self,
        job: &MatrixJob<'_>,
        scratch: &mut &'a mut [u8],
    ) -> Workspace<'a, T> {
        let padding = if self.kernel.is_some() { int16::PANEL } else { 1 };
        Workspace::carve(scratch, [job.matrix.rows, job.matrix.columns], job.order, padding)
    }

    fn iteration(&self, job: &MatrixJob<'_>, prescale: Option<f64>) -> Iteration<'_> {
        let side = job.matrix.sides().0;
        Iteration::new(&self.recipe, side, prescale.unwrap_or(1.0), job.options.grafts())
    }

    /// The first product follows each strip's momentum, and each strip's update the last product.
    fn run_in_strips(
        &self,
        kernel: Kernel,
        passes: &mut Passes<'_>,
        row_sums: &mut [u8],
        mut scratch: &mut [u8],
    ) {
        let mut x = self.workspace(&passes.job, &mut scratch);
        let mut engine = Int16::new(kernel, &mut x, self.extras, scratch, passes.team);
        engine.load(Some(passes));
        let prescale = passes.finish_loading(engine.x);
        let mut iteration = self.iteration(&passes.job, prescale);
        match prescale {
            None => return passes.store_all(&mut x, f64::NAN, &iteration, None, row_sums),
            Some(1.0) => {}
            Some(_) => engine.load(None),
        }
        engine.iterate(&mut iteration);
        let scale = passes.early_scale(&iteration);
        engine.finish(Some(passes), scale);
        if scale.is_none() {
            let is_single_run = iteration.alignment.is_some();
            let (x, row_products) = engine.into_result(is_single_run);
            passes.store_all(x, iteration.gain(), &iteration, row_products, row_sums);
        }
    }

    fn run_whole<'a, T: Real>(
        &self,
        passes: &mut Passes<'_>,
        row_sums: &mut [u8],
        mut scratch: &'a mut [u8],
        last_runs: impl FnOnce(&mut Workspace<'a, T>, &mut Iteration<'_>, &'a mut [u8]),
    ) {
        let mut x = self.workspace(&passes.job, &mut scratch);
        let whole = [0..x.rows, 0..x.columns];
        passes.load_window::<T>(x.strided(), &whole);
        let prescale = passes.finish_loading(&mut x);
        let mut iteration = self.iteration(&passes.job, prescale);
        let gain = prescale.map_or(f64::NAN, |_| {
            for precision in self.recipe.early_precisions() {
                let early_runs = match precision {
                    Precision::Float64 => float::orthogonalize_copy::<f64, T>,
                    _ => float::orthogonalize_copy::<f32, T>,
                };
                early_runs(
                    &mut x,
                    passes.job.contiguous_order,
                    &mut iteration,
                    scratch,
                    passes.team,
                );
            }
            last_runs(&mut x, &mut iteration, scratch);
            iteration.gain()
        });
        passes.store_all(&mut x, gain, &iteration, None, row_sums);
    }
}

fn extras(options: &Options, recipe: &Recipe, matrix: Matrix) -> Extras {
    let (short, long) = matrix.sides();
    let gram_serves = match options.normuon_beta2 {
        // NorMuon's factors can weigh the diagonal of QR only if they belong to the short side.
        Some(_) => matrix.rows == short,
        None => recipe.rational.is_none(),
    };
    let is_default =
        options.ns_coefficients.table(options.ns_steps) == Coefficients::Jordan.table(5);
    // On a squarer matrix either would save 1% of the time, for half the matrix's size in scratch.
    let is_oblong = long >= 2 * short;
    Extras {
        keeps_gram: options.grafts() && gram_serves && is_oblong,
        joins_last_steps: is_default
            && recipe.shortcut.is_some()
            && is_oblong
            && short >= THINNEST_JOINED,
    }
}
