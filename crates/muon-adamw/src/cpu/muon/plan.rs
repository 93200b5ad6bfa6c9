//! Takes one matrix through a step, on the engines that suit it.

use super::job::MatrixJob;
use super::{graft, momentum, normuon, update};
use crate::cpu::UpdateNorms;
use crate::cpu::gemm::int16::{self, Kernel};
use crate::cpu::gemm::{Iteration, Workspace, float};
use crate::cpu::parallel::Team;
use crate::cpu::real::Real;
use crate::cpu::scratch::carve;
use crate::geometry::Matrix;
use crate::options::Options;
use crate::recipe::{Arithmetic, Precision, Recipe};
use crate::state::ROW_MOMENT;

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
            Some(_) => [Workspace::<f32>::bytes(shape, int16::PANEL), int16::scratch_bytes(matrix)],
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

    pub(super) fn run(
        &self,
        job: MatrixJob<'_>,
        scratch: &mut [u8],
        team: Team<'_>,
    ) -> UpdateNorms {
        let team = team.for_elements(job.matrix.rows * job.matrix.columns);
        let order = job.contiguous_order;
        match self.kernel {
            Some(kernel) => self.run_in(job, scratch, team, |x, iteration, scratch| {
                kernel.orthogonalize(x, iteration, scratch, team);
            }),
            None if self.recipe.uses(Precision::Float32) => {
                self.run_in(job, scratch, team, |x, iteration, scratch| {
                    float::orthogonalize::<f32>(x, order, iteration, scratch, team);
                })
            }
            None => self.run_in(job, scratch, team, |x, iteration, scratch| {
                float::orthogonalize::<f64>(x, order, iteration, scratch, team);
            }),
        }
    }

    fn run_in<'a, T: Real>(
        &self,
        mut job: MatrixJob<'_>,
        mut scratch: &'a mut [u8],
        team: Team<'_>,
        last_runs: impl FnOnce(&mut Workspace<'a, T>, &mut Iteration<'_>, &'a mut [u8]),
    ) -> UpdateNorms {
        let (options, matrix, is_step) = (job.options, job.matrix, job.momentum.is_some());
        let row_sums = carve(&mut scratch, normuon::scratch_bytes(options, matrix));
        let padding = if self.kernel.is_some() { int16::PANEL } else { 1 };
        let mut x =
            Workspace::carve(&mut scratch, [matrix.rows, matrix.columns], job.order, padding);

        let statistics = graft::advance(&mut job, team);
        let prescale = momentum::load::<T>(&mut job, x.strided(), team);
        // NorMuon changes the result after the iteration has seen it.
        let aligns = options.grafts() && options.normuon_beta2.is_none();
        let side = matrix.sides().0;
        let mut iteration = Iteration::new(&self.recipe, side, prescale.unwrap_or(1.0), aligns);
        // The orthogonalised matrix is gain·X.
        let gain = prescale.map_or(f64::NAN, |_| {
            for precision in self.recipe.early_precisions() {
                let early_runs = match precision {
                    Precision::Float64 => float::orthogonalize_copy::<f64, T>,
                    _ => float::orthogonalize_copy::<f32, T>,
                };
                early_runs(&mut x, job.contiguous_order, &mut iteration, scratch, team);
            }
            last_runs(&mut x, &mut iteration, scratch);
            iteration.gain()
        });
        if let (Some(moment), Some(beta)) = (&mut job.state.get(ROW_MOMENT), options.normuon_beta2)
        {
            normuon::normalize_rows(&mut x, gain, moment, beta, row_sums, team);
        }
        let mut scale = gain * options.lr_scale.factor(matrix.rows, matrix.columns);
        if let Some(statistics) = statistics {
            let factor = graft::factor(&job, statistics, &x.strided(), &iteration, team);
            scale *= factor;
            if factor == 0.0 {
                // X may not be finite, and its signs must not steer cautious decay.
                x.data.fill(T::ZERO);
                scale = 0.0;
            }
        }
        if is_step {
            update::apply::<T>(options, scale, &x.strided(), &mut job.output, job.measure, team)
        } else {
            update::write(scale, &x.strided(), &mut job.output, team);
            UpdateNorms::default()
        }
    }
}
