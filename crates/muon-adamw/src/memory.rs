//! Allocation that returns [`Error::OutOfMemory`] where the standard library's would abort.

use crate::{Error, Result};

/// Makes room for `additional` more items.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, additional: usize) -> Result<()> {
    let bytes = additional.saturating_add(list.len()).saturating_mul(size_of::<T>());
    list.try_reserve(additional).map_err(|_| Error::OutOfMemory { bytes })
}

/// An empty list with room for `capacity` items.
pub fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, capacity).map(|()| list)
}

/// Appends an item.
#[inline]
pub fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    reserve(list, 1).map(|()| list.push(item))
}

/// Collects the items.
pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    try_collect(items.into_iter().map(Ok))
}

/// Collects the items, or returns the first error.
pub fn try_collect<T>(mut items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut list = with_capacity(items.size_hint().0)?;
    items.try_for_each(|item| push(&mut list, item?)).map(|()| list)
}

/// Makes sure that small allocations of 64 KiB in all will succeed, by allocating and freeing that.
pub(crate) fn headroom() -> Result<()> {
    with_capacity::<u8>(64 << 10).map(|block| drop(std::hint::black_box(block)))
}

/// Checks that this much could be mapped now, before a call to code that aborts if it cannot.
pub fn probe(bytes: usize) -> Result<()> {
    memmap2::MmapMut::map_anon(bytes).map(drop).map_err(|_| Error::OutOfMemory { bytes })
}
