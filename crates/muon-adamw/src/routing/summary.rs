//! A routing at a glance: repeated layers folded into one row, and what a step costs.

use itertools::Itertools;

use super::{Reason, Route, Routing};
use crate::grouping::group_by;
use crate::options::{Dtype, Options};
use crate::recipe::{Arithmetic, Recipe};
use crate::state;

/// Independent matrices of one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// How many.
    pub count: usize,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
}

/// Parameters that differ only in the numbers in their names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Their logical group.
    pub group: &'static str,
    /// Their names, with `*` for each number that varies. Tied parameters have several.
    pub names: Vec<String>,
    /// How many parameters.
    pub count: usize,
    /// Their elements together.
    pub numel: usize,
    /// The matrices of each one.
    pub matrices: Vec<Matrices>,
    /// Why they are in that group.
    pub reason: Reason,
}

impl Route {
    fn matrix_counts(&self) -> Vec<Matrices> {
        let Some(geometry) = &self.geometry else { return Vec::new() };
        let mut counts: Vec<Matrices> = Vec::new();
        for (rows, columns) in self.matrices().take(geometry.parts.len()) {
            match counts.iter_mut().find(|known| known.rows == rows) {
                Some(known) => known.count += geometry.count,
                None => counts.push(Matrices { count: geometry.count, rows, columns }),
            }
        }
        counts
    }

    /// The names of a parameter that many layers share fold too.
    fn folded_names(&self) -> Vec<String> {
        let alike = group_by(&self.names, |name| without_numbers(name));
        alike.into_iter().map(fold).collect()
    }
}

pub(super) fn without_numbers(name: &str) -> Vec<&str> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    name.split('.').map(|part| if is_number(part) { "*" } else { part }).collect()
}

/// A glob for names that differ only in numbers.
pub(super) fn fold<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let common = |first: String, second: String| {
        let pairs = first.split('.').zip(second.split('.'));
        pairs.map(|(a, b)| if a == b { a } else { "*" }).join(".")
    };
    names.into_iter().cloned().reduce(common).unwrap_or_default()
}

impl Routing {
    /// The table of routes, by logical group and then in the model's order.
    pub fn rows(&self) -> Vec<Row> {
        let sorted = self.routes.iter().sorted_by_key(|route| route.order());
        let alike = group_by(sorted, |route| {
            let pattern = route.names.iter().map(|name| without_numbers(name)).unique();
            (route.logical_group(), route.reason, route.matrix_counts(), pattern.collect_vec())
        });
        let row = |routes: Vec<&Route>| {
            let names = routes.iter().map(|route| route.folded_names()).collect_vec();
            Row {
                group: routes[0].logical_group(),
                names: (0..names[0].len()).map(|at| fold(names.iter().map(|it| &it[at]))).collect(),
                count: routes.len(),
                numel: routes.iter().map(|route| route.numel()).fold(0, usize::saturating_add),
                matrices: routes[0].matrix_counts(),
                reason: routes[0].reason,
            }
        };
        alike.into_iter().map(row).collect()
    }

    /// The bytes of the optimizer's state under default options, with any master weights.
    pub fn state_bytes(&self) -> usize {
        self.sum(|route| {
            let (options, parameter) = (route.options(&Options::default()), &route.parameter);
            let dtype = Dtype::FLOATS.iter().find(|dtype| dtype.size() >= parameter.element_size);
            // Routing has checked that the shape fits the options.
            state::bytes(&options, &parameter.shape, *dtype.unwrap_or(&Dtype::Float64)).unwrap_or(0)
        })
    }

    /// The bytes that PyTorch's AdamW would hold: two moments in each parameter's own type, and a
    /// step count.
    pub fn adamw_only_state_bytes(&self) -> usize {
        self.sum(|route| {
            let moment = route.numel().saturating_mul(route.parameter.element_size);
            moment.saturating_mul(2).saturating_add(Dtype::Float32.size())
        })
    }

    /// The operations of one step's Newton-Schulz, under default options and in floating point.
    pub fn newton_schulz_operations(&self) -> f64 {
        let options = Options::default();
        let cost = |Matrices { count, rows, columns }| {
            let (short, long) = (rows.min(columns), rows.max(columns));
            let recipe = Recipe::new(&options, Arithmetic::Triangular, short, long);
            count as f64 * recipe.operations(short, long)
        };
        let costs = self.routes.iter().flat_map(Route::matrix_counts).map(cost);
        costs.fold(0.0, |sum, each| sum + each) // An empty `sum` is −0.
    }
}
