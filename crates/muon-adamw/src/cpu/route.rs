//! Takes one matrix through the three phases of a step, on the engine that suits it.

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
use crate::options::{Dtype, Options};
use crate::recipe::{Arithmetic, Recipe, allows_sixteen_bits};

/// Thinner matrices would be mostly padding in the int16 kernels.
const THINNEST_INT16: usize = 5;
/// What the work around the products costs, as measured in operations of the tile loop.
const OPERATIONS_PER_MATRIX: f64 = 5e5;
const OPERATIONS_PER_ENTRY: f64 = 250.0;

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
}

impl Route {
    pub(super) fn new(options: &Options, matrix: Matrix, kernel: Option<Kernel>) -> Self {
        let (short, long) = matrix.sides();
        let numbers = match (options.ns_dtype, kernel) {
            (_, Some(kernel)) if short >= THINNEST_INT16 && allows_sixteen_bits(options) => {
                Numbers::Int16(kernel)
            }
            (Dtype::Float64, _) => Numbers::Float64,
            _ => Numbers::Float32,
        };
        let plane = |padding| Extent::most_elements(matrix, padding);
        let (arithmetic, scratch_bytes) = match numbers {
            Numbers::Int16(_) => (
                Arithmetic::Int16,
                bytes_for::<f32>(plane(int16::PANEL)) + int16::scratch_bytes(matrix),
            ),
            Numbers::Float32 => (
                Arithmetic::Triangular,
                bytes_for::<f32>(plane(1)) + float::scratch_bytes::<f32>(matrix),
            ),
            Numbers::Float64 => (
                Arithmetic::Triangular,
                bytes_for::<f64>(plane(1)) + float::scratch_bytes::<f64>(matrix),
            ),
        };
        let recipe = Recipe::new(options, arithmetic, short, long);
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
        match self.numbers {
            Numbers::Int16(kernel) => {
                let data =
                    Buffer::carve(&mut scratch, Extent::most_elements(item.matrix, int16::PANEL));
                let plane = Plane { data, extent: int16::extent(item.matrix, item.orientation()) };
                phases(item, plane, team, |prescale| {
                    (plane, kernel.orthogonalize(plane, &self.recipe, prescale, scratch, team))
                });
            }
            Numbers::Float32 => self.run_float::<f32>(item, scratch, team),
            Numbers::Float64 => self.run_float::<f64>(item, scratch, team),
        }
    }

    fn run_float<T: Real>(&self, item: &Item<'_>, mut scratch: &mut [u8], team: Team<'_>) {
        // The orientation that a contiguous parameter has anyway.
        let usual =
            if item.job.geometry.transposed { Orientation::Columns } else { Orientation::Rows };
        let data = Buffer::<T>::carve(&mut scratch, Extent::most_elements(item.matrix, 1));
        let plane = Plane { data, extent: Extent::new(item.matrix, item.orientation(), 1) };
        phases(item, plane, team, |prescale| {
            float::orthogonalize(item.matrix, plane, usual, &self.recipe, prescale, scratch, team)
        });
    }
}

/// `orthogonalize` takes the prescale of the loaded plane, and returns the result and its gain.
fn phases<'a, T: Real>(
    &Item { job, matrix, total }: &Item<'_>,
    plane: Plane<'a, T>,
    team: Team<'_>,
    orthogonalize: impl FnOnce(f64) -> (Plane<'a, T>, f64),
) {
    let (plane, gain) = match load::load(job, matrix, plane, team) {
        Some(prescale) => orthogonalize(prescale),
        None => (plane, f64::NAN),
    };
    if let (Some(moment), Some(beta)) = (&job.row_moment, job.options.normuon_beta2) {
        normuon::normalize_rows(matrix, plane, gain, moment, beta, team);
    }
    store(job, matrix, plane, gain, total, team);
}
