//! Takes one matrix through a step, on the engines that suit it.

use super::job::MatrixJob;
use super::normuon;
use super::passes::Passes;
use crate::cpu::UpdateNorms;
use crate::cpu::access::Span;
use crate::cpu::gemm::int16::{self, Int16, Kernel};
use crate::cpu::gemm::{Iteration, Workspace, float};
use crate::cpu::parallel::Team;
use crate::cpu::real::Real;
use crate::cpu::scratch::carve;
use crate::geometry::Matrix;
use crate::options::Options;
use crate::recipe::{Arithmetic, Precision, Recipe};

/// Thinner matrices would be mostly padding in the int16 kernels.
const THINNEST_INT16: usize = 5;
/// What the work around the products costs, as measured in operations of the microkernel.
const COST_PER_MATRIX: f64 = 5e5;
const COST_PER_ELEMENT: f64 = 250.0;

/// How the matrices of one shape and one group are worked on. The workspace has the type and the
/// padding that the last runs of the recipe need.
pub(super) struct MatrixPlan {
    recipe: Recipe,
    /// `None` unless the last runs are in int16.
    kernel: Option<Kernel>,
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

        let single = [Workspace::<f32>::bytes(shape, 1), float::scratch_bytes::<f32>(shape)];
        let double = [Workspace::<f64>::bytes(shape, 1), float::scratch_bytes::<f64>(shape)];
        let [workspace, last_runs] = match kernel {
            Some(_) => [
                Workspace::<f32>::bytes(shape, int16::PANEL),
                Int16::scratch_bytes(short, long, aligns(options)),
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
                let mut engine = Int16::new(kernel, x, aligns(options), scratch, team);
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
        Iteration::new(&self.recipe, side, prescale.unwrap_or(1.0), aligns(job.options))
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
        let mut engine =
            Int16::new(kernel, &mut x, aligns(passes.job.options), scratch, passes.team);
        engine.load(Some(passes));
        let prescale = passes.finish_loading(engine.x);
        let mut iteration = self.iteration(&passes.job, prescale);
        match prescale {
            None => return passes.store_all(&mut x, f64::NAN, &iteration, row_sums),
            Some(1.0) => {}
            Some(_) => engine.load(None),
        }
        engine.iterate(&mut iteration);
        let scale = passes.early_scale(&iteration);
        engine.finish(Some(passes), scale);
        if scale.is_none() {
            passes.store_all(&mut x, iteration.gain(), &iteration, row_sums);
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
        passes.store_all(&mut x, gain, &iteration, row_sums);
    }
}

/// Whether the iteration can give the graft its ⟨X, O⟩. NorMuon changes the result afterwards.
fn aligns(options: &Options) -> bool {
    options.grafts() && options.normuon_beta2.is_none()
}
