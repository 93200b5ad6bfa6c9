//! Cuts parameters into tasks: slices of whole matrices, for one rank to orthogonalise.

use std::ops::Range;

use super::Sharding;
use crate::Result;
use crate::geometry::Geometry;
use crate::options::Options;
use crate::recipe::{Arithmetic, Recipe, allows_sixteen_bits};

/// Loading, normalising and storing an element takes about as long as this many operations.
const OPERATIONS_PER_ELEMENT: f64 = 500.0;

/// A slice of a parameter along one axis that is made of whole matrices.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// The index of its parameter.
    pub parameter: usize,
    /// The axis that is sliced.
    pub axis: usize,
    /// The slice.
    pub range: Range<usize>,
    /// The entries of the leading axes of `muon_shape` that it covers.
    pub count: usize,
    /// Its rows, among those of all matrices of the parameter.
    pub rows: Range<usize>,
    /// Its size.
    pub elements: usize,
    /// The work, in operations.
    pub cost: f64,
    /// The ranks that hold some of it, in order, each with how many elements.
    pub holders: Vec<(usize, usize)>,
    /// The holder that orthogonalises it, once the plan has chosen one.
    pub owner: usize,
}

impl Task {
    /// Whether one rank holds all of it, and so needs no other.
    pub fn is_local(&self) -> bool {
        self.holders.len() == 1
    }

    /// Takes in the task that follows it in the same parameter, if the same ranks hold that.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        let [ours, theirs] = [&*self, next].map(|task| task.holders.iter().map(|holder| holder.0));
        if self.parameter != next.parameter || !ours.eq(theirs) {
            return false;
        }
        (self.range.end, self.rows.end) = (next.range.end, next.rows.end);
        self.count += next.count;
        self.elements += next.elements;
        self.cost += next.cost;
        self.holders.iter_mut().zip(&next.holders).for_each(|(ours, theirs)| ours.1 += theirs.1);
        true
    }
}

pub(super) fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// The thinnest tasks that a parameter can be cut into.
pub(super) fn thinnest(index: usize, options: &Options, sharding: &Sharding) -> Result<Vec<Task>> {
    let shape = &sharding.shape;
    let geometry = Geometry::new(shape, options)?;
    let axis = usize::from(geometry.transposed && shape.len() == 2);
    let slices = greatest_common_divisor(geometry.count, shape[axis]);
    let (thickness, rows) = (shape[axis] / slices, geometry.total_rows() / slices);
    let (count, elements) = (geometry.count / slices, rows * geometry.columns);

    let arithmetic =
        if allows_sixteen_bits(options) { Arithmetic::Int16 } else { Arithmetic::Triangular };
    let sides = geometry.matrices().take(geometry.parts.len()).map(|matrix| matrix.sides());
    let operations: f64 = sides
        .map(|(short, long)| Recipe::new(options, arithmetic, short, long).operations(short, long))
        .sum();
    let task = |slice: usize| Task {
        parameter: index,
        axis,
        range: slice * thickness..(slice + 1) * thickness,
        count,
        rows: slice * rows..(slice + 1) * rows,
        elements,
        cost: count as f64 * operations + elements as f64 * OPERATIONS_PER_ELEMENT,
        holders: Vec::new(),
        owner: 0,
    };
    let mut tasks: Vec<Task> = (0..slices).map(task).collect();

    for rank in 0..sharding.ranks() {
        let (runs, across) = sharding.along(rank, axis);
        for run in runs.iter().filter(|_| across > 0) {
            for task in &mut tasks[run.start / thickness..run.end.div_ceil(thickness)] {
                let held = across * (run.end.min(task.range.end) - run.start.max(task.range.start));
                match task.holders.last_mut() {
                    Some((last, elements)) if *last == rank => *elements += held,
                    _ => task.holders.push((rank, held)),
                }
            }
        }
    }
    Ok(tasks)
}
