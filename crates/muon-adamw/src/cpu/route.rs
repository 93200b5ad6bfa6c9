//! Takes one matrix through the three phases of a step, on the engine that suits it.

use super::engine::Iteration;
use super::int16::{self, Kernel};
use super::job::MuonJob;
use super::lines::{Orientation, Placement};
use super::norms::Total;
use super::plane::{Extent, Plane};
use super::real::Real;
use super::scratch::{Buffer, bytes_for};
use super::store::store;
use super::team::Team;
use super::{float, load, normuon};
use crate::geometry::Matrix;
use crate::options::Options;
use crate::recipe::{Arithmetic, Precision, Recipe};

/// Thinner matrices would be mostly padding in the int16 kernels.
const THINNEST_INT16: usize = 5;
/// What the work around the products costs, as measured in operations of the tile loop.
const OPERATIONS_PER_MATRIX: f64 = 5e5;
const OPERATIONS_PER_ENTRY: f64 = 250.0;

/// The engine of the last runs, for which the plane is laid out.
#[derive(Clone, Copy)]
enum Numbers {
    Int16(Kernel),
    Float32,
    Float64,
}

/// How the matrices of one shape and one group are worked on.
pub(super) struct Route {
    numbers: Numbers,
    recipe: Recipe,
    pub scratch_bytes: usize,
    /// The time for one matrix, counted in operations of the tile loop.
    pub cost: f64,
}

/// One matrix of one job.
pub(super) struct Item<'a> {
    pub job: &'a MuonJob<'a>,
    pub matrix: Matrix,
    pub total: Total<'a>,
}

impl Item<'_> {
    /// The way that the weight's memory runs.
    fn orientation(&self) -> Orientation {
        Placement::new(&self.job.output, self.job.geometry.transposed, self.matrix)
            .best_orientation()
    }

    /// The orientation that a contiguous parameter has.
    fn usual_orientation(&self) -> Orientation {
        if self.job.geometry.transposed { Orientation::Columns } else { Orientation::Rows }
    }
}

impl Route {
    pub(super) fn new(options: &Options, matrix: Matrix, kernel: Option<Kernel>) -> Self {
        let (short, long) = matrix.sides();
        let kernel = kernel.filter(|_| short >= THINNEST_INT16);
        let arithmetic = if kernel.is_some() { Arithmetic::Int16 } else { Arithmetic::Triangular };
        let recipe = Recipe::new(options, arithmetic, short, long);
        let numbers = match kernel {
            Some(kernel) if recipe.uses(Precision::Sixteen) => Numbers::Int16(kernel),
            _ if recipe.uses(Precision::Float32) => Numbers::Float32,
            _ => Numbers::Float64,
        };
        let plane = |padding| Extent::most_elements(matrix, padding);
        let (plane_bytes, last_bytes) = match numbers {
            Numbers::Int16(_) => {
                (bytes_for::<f32>(plane(int16::PANEL)), int16::scratch_bytes(matrix))
            }
            Numbers::Float32 => (bytes_for::<f32>(plane(1)), float::scratch_bytes::<f32>(matrix)),
            Numbers::Float64 => (bytes_for::<f64>(plane(1)), float::scratch_bytes::<f64>(matrix)),
        };
        let early_bytes = match recipe.early_precisions().next() {
            Some(Precision::Float64) => float::copy_scratch_bytes::<f64>(matrix),
            Some(_) => float::copy_scratch_bytes::<f32>(matrix),
            None => 0,
        };
        let scratch_bytes = plane_bytes + last_bytes.max(early_bytes);
        let around_products = OPERATIONS_PER_MATRIX + OPERATIONS_PER_ENTRY * (short * long) as f64;
        Self {
            numbers,
            scratch_bytes,
            cost: recipe.operations(short, long) + around_products,
            recipe,
        }
    }

    pub(super) fn run(&self, item: &Item<'_>, mut scratch: &mut [u8], team: Team<'_>) {
        let team = team.for_entries(item.matrix.rows * item.matrix.columns);
        let (matrix, usual) = (item.matrix, item.usual_orientation());
        match self.numbers {
            Numbers::Int16(kernel) => {
                let data = Buffer::carve(&mut scratch, Extent::most_elements(matrix, int16::PANEL));
                let plane = Plane { data, extent: int16::extent(matrix, item.orientation()) };
                phases(item, &self.recipe, plane, team, |iteration| {
                    self.run_early(item, plane, iteration, scratch, team);
                    kernel.orthogonalize(plane, iteration, scratch, team);
                    plane
                });
            }
            Numbers::Float32 => {
                let plane = float_plane::<f32>(item, &mut scratch);
                phases(item, &self.recipe, plane, team, |iteration| {
                    self.run_early(item, plane, iteration, scratch, team);
                    float::orthogonalize(matrix, plane, usual, iteration, scratch, team)
                });
            }
            Numbers::Float64 => {
                let plane = float_plane::<f64>(item, &mut scratch);
                phases(item, &self.recipe, plane, team, |iteration| {
                    float::orthogonalize(matrix, plane, usual, iteration, scratch, team)
                });
            }
        }
    }

    /// Takes the runs that need more precision than the last ones.
    fn run_early(
        &self,
        item: &Item<'_>,
        plane: Plane<'_, f32>,
        iteration: &mut Iteration<'_>,
        scratch: &mut [u8],
        team: Team<'_>,
    ) {
        for precision in self.recipe.early_precisions() {
            let orthogonalize = match precision {
                Precision::Float64 => float::orthogonalize_copy::<f64>,
                _ => float::orthogonalize_copy::<f32>,
            };
            orthogonalize(item.matrix, plane, item.usual_orientation(), iteration, scratch, team);
        }
    }
}

fn float_plane<'a, T: Real>(item: &Item<'_>, scratch: &mut &'a mut [u8]) -> Plane<'a, T> {
    let data = Buffer::carve(scratch, Extent::most_elements(item.matrix, 1));
    Plane { data, extent: Extent::new(item.matrix, item.orientation(), 1) }
}

/// `orthogonalize` takes the loaded plane through the iteration, and returns the result.
fn phases<'a, T: Real>(
    &Item { job, matrix, total }: &Item<'_>,
    recipe: &Recipe,
    plane: Plane<'a, T>,
    team: Team<'_>,
    orthogonalize: impl FnOnce(&mut Iteration<'_>) -> Plane<'a, T>,
) {
    let (plane, gain) = match load::load(job, matrix, plane, team) {
        Some(prescale) => {
            let mut iteration = Iteration::new(recipe, matrix.sides().0, prescale);
            (orthogonalize(&mut iteration), iteration.gain())
        }
        None => (plane, f64::NAN),
    };
    if let (Some(moment), Some(beta)) = (&job.row_moment, job.options.normuon_beta2) {
        normuon::normalize_rows(matrix, plane, gain, moment, beta, team);
    }
    store(job, matrix, plane, gain, total, team);
}
