//! The override to suggest when much of a model is in matrices of unknown role.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use super::summary::{fold, without_numbers};
use super::{Reason, Role, Route, Routing};

/// A table with at most this many rows, all of them much longer, is taken for a list of vectors.
const MOST_STACKED_VECTORS: usize = 16;
const MOST_SUGGESTIONS: usize = 4;

impl Routing {
    /// What to do if matrices of unknown role are over a tenth of the model.
    pub fn advice(&self) -> Option<String> {
        let matrices = self.unknown_matrices();
        let share = values(&matrices) / self.total().max(1) as f64;
        if share <= 0.1 {
            return None;
        }
        let mut kinds: BTreeMap<Vec<&str>, Vec<&Route>> = BTreeMap::new();
        for route in matrices {
            kinds.entry(without_numbers(&route.names[0])).or_default().push(route);
        }
        let mut kinds: Vec<_> = kinds.into_values().collect();
        kinds.sort_by_key(|kind| Reverse(values(kind) as u64));
        let globs = kinds.iter().take(MOST_SUGGESTIONS).flat_map(|kind| self.globs_for(kind));
        Some(format!(
            "{:.0}% of the model is in matrices of unknown role, which go to AdamW. If they are \
             hidden weights stored as (..., out, in), pass overrides={{{}}}; if not, say \"adamw\".",
            100.0 * share,
            globs.map(|glob| format!("{glob:?}: \"muon\"")).collect::<Vec<_>>().join(", ")
        ))
    }

    /// The parameters of unknown role, less those that look like stacked biases or attention vectors.
    fn unknown_matrices(&self) -> Vec<&Route> {
        // A stack of shape (n, a, b) has its biases, and its router, in tables of (n, a) or (n, b).
        let mut beside_stacks = HashSet::new();
        for route in &self.routes {
            if let [count, rows, columns] = route.shape[..] {
                beside_stacks.extend([rows, columns].map(|side| (owner(route), count, side)));
            }
        }
        let is_matrix = |route: &&Route| match route.shape[..] {
            [rows, columns] => {
                let (short, long) = (rows.min(columns), rows.max(columns));
                let is_list = short <= MOST_STACKED_VECTORS && long >= 4 * short;
                !is_list && !beside_stacks.contains(&(owner(route), rows, columns))
            }
            _ => !route.shape.contains(&1),
        };
        let is_unknown = |route: &&Route| route.reason == Reason::Role(Role::Unknown);
        self.routes.iter().filter(is_unknown).filter(is_matrix).collect()
    }

    /// One glob for parameters whose names differ in numbers, or their names if it matches others.
    fn globs_for(&self, kind: &[&Route]) -> Vec<String> {
        let names = kind.iter().map(|route| route.names[0].clone());
        let glob = names.clone().reduce(|first, second| fold(&first, &second)).unwrap_or_default();
        let is_matched = |route: &&Route| route.names.iter().any(|name| matches(&glob, name));
        let is_exact = self.routes.iter().filter(is_matched).count() == kind.len();
        if is_exact { vec![glob] } else { names.collect() }
    }
}

fn values(routes: &[&Route]) -> f64 {
    routes.iter().map(|route| route.numel as f64).sum()
}

fn owner(route: &Route) -> &str {
    route.names[0].rsplit_once('.').map_or("", |(owner, _)| owner)
}

/// Whether `name` fits a glob in which `*` stands for any text, dots included.
fn matches(glob: &str, name: &str) -> bool {
    let Some((prefix, rest)) = glob.split_once('*') else { return glob == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(prefix).and_then(|name| name.strip_suffix(suffix));
    let after = |text, part| str::split_once(text, part).map(|(_, after)| after);
    inner.and_then(|inner| middle.split('*').try_fold(inner, after)).is_some()
}
