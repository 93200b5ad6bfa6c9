//! The override to suggest when much of a model is in matrices of unknown role.

use std::cmp::Reverse;
use std::collections::HashSet;

use itertools::Itertools;
use wildmatch::WildMatchPattern;

use super::summary::{fold, without_numbers};
use super::{Reason, Role, Route, Routing};
use crate::grouping::group_by;

/// A table with at most this many rows, all of them much longer, is taken for a list of vectors.
const MOST_STACKED_VECTORS: usize = 16;
const MOST_SUGGESTIONS: usize = 4;

impl Routing {
    /// What to do if matrices of unknown role are over a tenth of the model.
    pub fn advice(&self) -> Option<String> {
        let matrices = self.unknown_matrices();
        let share = elements(&matrices) as f64 / self.sum(Route::numel).max(1) as f64;
        if share <= 0.1 {
            return None;
        }
        let mut kinds = group_by(matrices, |route| without_numbers(&route.names[0]));
        kinds.sort_by_cached_key(|kind| {
            (Reverse(elements(kind)), without_numbers(&kind[0].names[0]))
        });
        let globs = kinds.iter().take(MOST_SUGGESTIONS).flat_map(|kind| self.globs_for(kind));
        Some(format!(
            "{:.0}% of the model is in matrices of unknown role, which go to AdamW. If they are \
             hidden weights stored as (..., out, in), pass overrides={{{}}}; if not, say \"adamw\".",
            100.0 * share,
            globs.map(|glob| format!("{glob:?}: \"muon\"")).join(", ")
        ))
    }

    /// The parameters of unknown role, less those that look like stacked biases or attention vectors.
    fn unknown_matrices(&self) -> Vec<&Route> {
        // A stack of shape (n, a, b) has its biases, and its router, in tables of (n, a) or (n, b).
        let mut beside_stacks = HashSet::new();
        for route in &self.routes {
            if let [count, rows, columns] = route.parameter.shape[..] {
                beside_stacks.extend([rows, columns].map(|side| (module(route), count, side)));
            }
        }
        let is_matrix = |route: &&Route| match route.parameter.shape[..] {
            [rows, columns] => {
                let (short, long) = (rows.min(columns), rows.max(columns));
                let is_list = short <= MOST_STACKED_VECTORS && long >= 4 * short;
                !is_list && !beside_stacks.contains(&(module(route), rows, columns))
            }
            _ => !route.parameter.shape.contains(&1),
        };
        let is_unknown = |route: &&Route| route.reason == Reason::Role(Role::Unknown);
        self.routes.iter().filter(is_unknown).filter(is_matrix).collect()
    }

    /// One glob for parameters whose names differ in numbers, or their names if it matches others.
    fn globs_for(&self, kind: &[&Route]) -> Vec<String> {
        let names = kind.iter().map(|route| &route.names[0]);
        let glob = fold(names.clone());
        // Only `*` is special: it stands for any text, dots included.
        let pattern = WildMatchPattern::<'*', '\0'>::new(&glob);
        let is_matched = |route: &&Route| route.names.iter().any(|name| pattern.matches(name));
        let is_exact = self.routes.iter().filter(is_matched).count() == kind.len();
        if is_exact { vec![glob] } else { names.cloned().collect() }
    }
}

fn elements(routes: &[&Route]) -> usize {
    routes.iter().map(|route| route.numel()).fold(0, usize::saturating_add)
}

fn module(route: &Route) -> &str {
    route.names[0].rsplit_once('.').map_or("", |(module, _)| module)
}
