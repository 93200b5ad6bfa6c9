//! Groups items by a key, and keeps their order.

use std::hash::Hash;

use indexmap::IndexMap;

/// The items with equal keys, in the order in which the keys first appear.
pub(crate) fn group_by<T, K: Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut groups = IndexMap::<K, Vec<T>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups.into_values().collect()
}
