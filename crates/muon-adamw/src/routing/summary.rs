//! A routing at a glance: repeated layers folded into one row, and what a step costs.

use std::collections::HashMap;

use super::{Reason, Route, Routing};
use crate::options::{Algorithm, Dtype, Options};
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
    /// Their values together.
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
}

fn is_number(component: &str) -> bool {
    !component.is_empty() && component.bytes().all(|byte| byte.is_ascii_digit())
}

pub(super) fn without_numbers(name: &str) -> Vec<&str> {
    name.split('.').map(|component| if is_number(component) { "*" } else { component }).collect()
}

/// A glob for two names that differ only in numbers.
pub(super) fn fold(first: &str, second: &str) -> String {
    let pairs = first.split('.').zip(second.split('.'));
    pairs.map(|(a, b)| if a == b { a } else { "*" }).collect::<Vec<_>>().join(".")
}

/// The names of a parameter that many layers share fold too.
fn folded_names(route: &Route) -> Vec<String> {
    let mut folded: Vec<String> = Vec::new();
    for name in &route.names {
        match folded.iter_mut().find(|known| without_numbers(known) == without_numbers(name)) {
            Some(known) => *known = fold(known, name),
            None => folded.push(name.clone()),
        }
    }
    folded
}

impl Routing {
    /// The table of routes, by logical group and then in the model's order.
    pub fn rows(&self) -> Vec<Row> {
        let mut routes: Vec<&Route> = self.routes.iter().collect();
        routes.sort_by_key(|route| (route.algorithm, !route.decay));
        let (mut rows, mut places) = (Vec::<Row>::new(), HashMap::new());
        for route in routes {
            let (group, reason, matrices) = (route.group(), route.reason, route.matrix_counts());
            let names = folded_names(route);
            let pattern: Vec<_> =
                names.iter().map(|name| without_numbers(name).join(".")).collect();
            let place =
                *places.entry((group, reason, matrices.clone(), pattern)).or_insert(rows.len());
            match rows.get_mut(place) {
                Some(row) => {
                    row.names = row.names.iter().zip(&names).map(|(a, b)| fold(a, b)).collect();
                    row.count += 1;
                    row.numel = row.numel.saturating_add(route.numel);
                }
                None => {
                    rows.push(Row { group, names, count: 1, numel: route.numel, matrices, reason })
                }
            }
        }
        rows
    }

    /// The bytes of the optimizer's state under default options, with any master weights.
    pub fn state_bytes(&self) -> usize {
        self.bytes(|Route { algorithm, view, shape, value_bytes, .. }| {
            let options = view.apply(Options { algorithm: *algorithm, ..Options::default() });
            let dtype = Dtype::ALL.iter().find(|dtype| dtype.size() >= *value_bytes);
            // Routing has checked that the shape fits the view.
            state::bytes(&options, shape, *dtype.unwrap_or(&Dtype::Float64)).unwrap_or(0)
        })
    }

    /// The bytes that PyTorch's AdamW would hold: two moments in each parameter's own type, and a
    /// step count.
    pub fn adamw_only_state_bytes(&self) -> usize {
        self.bytes(|route| {
            let moment = route.numel.saturating_mul(route.value_bytes);
            moment.saturating_mul(2).saturating_add(Dtype::Float32.size())
        })
    }

    fn bytes(&self, of: impl Fn(&Route) -> usize) -> usize {
        self.routes.iter().map(of).fold(0, usize::saturating_add)
    }

    pub(super) fn total(&self) -> usize {
        self.numel(Algorithm::Muon).saturating_add(self.numel(Algorithm::AdamW))
    }

    /// The operations of one step's Newton-Schulz, under default options and in floating point.
    pub fn newton_schulz_operations(&self) -> f64 {
        let options = Options::default();
        let cost = |Matrices { count, rows, columns }| {
            let (short, long) = (rows.min(columns), rows.max(columns));
            let recipe = Recipe::new(&options, Arithmetic::Triangular, short, long);
            count as f64 * recipe.operations(short, long)
        };
        self.routes
            .iter()
            .flat_map(Route::matrix_counts)
            .map(cost)
            .fold(0.0, |sum, each| sum + each)
    }
}
