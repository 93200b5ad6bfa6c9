//! Scratch memory: one mapping that is kept between steps and carved up for each matrix.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use super::parallel::lock;
use crate::{Error, Result};

const CACHE_LINE: usize = 64;

/// Each prepared step holds a clone, and the memory does not shrink while there is one.
#[derive(Clone, Debug, Default)]
pub(super) struct Arena(Arc<Mutex<Option<MmapMut>>>);

impl Arena {
    pub(super) fn len(&self) -> usize {
        self.with(|bytes| bytes.len())
    }

    /// Makes it at least `bytes` long, and if it can shrink, longer only within `limit`.
    pub(super) fn reserve(&self, bytes: usize, limit: usize) -> Result<()> {
        let mut memory = lock(&self.0);
        if Arc::strong_count(&self.0) == 1 {
            memory.take_if(|map| !(bytes..=limit.max(bytes)).contains(&map.len()));
        }
        if memory.as_ref().is_none_or(|map| map.len() < bytes) {
            let map = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
            // Only a hint: strided passes over a large matrix would otherwise thrash the TLB.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            *memory = Some(map);
        }
        Ok(())
    }

    /// Lends out the memory, whose content is arbitrary.
    pub(super) fn with<R>(&self, body: impl FnOnce(&mut [u8]) -> R) -> R {
        body(lock(&self.0).as_deref_mut().unwrap_or_default())
    }
}

/// The room that [`carve`] takes for `count` elements.
pub(super) fn bytes_for<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(CACHE_LINE)
}

/// Takes `count` elements off the front of `scratch`.
#[inline(always)]
pub(super) fn carve<'a, T: bytemuck::Pod>(scratch: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(bytes_for::<T>(count));
    *scratch = rest;
    bytemuck::cast_slice_mut(&mut front[..count * size_of::<T>()])
}

/// A slice that the tasks of a team write at once, each in its own part.
#[derive(Clone, Copy)]
pub(super) struct Buffer<'a, T> {
    pointer: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: access needs `unsafe`, whose callers keep their tasks apart.
unsafe impl<T: Send + Sync> Sync for Buffer<'_, T> {}

impl<'a, T: bytemuck::Pod> Buffer<'a, T> {
    pub(super) fn new(slice: &'a mut [T]) -> Self {
        Self { pointer: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub(super) fn carve(scratch: &mut &'a mut [u8], count: usize) -> Self {
        Self::new(carve(scratch, count))
    }

    /// A pointer to the start of `range`, which must lie within the buffer.
    #[inline(always)]
    pub(super) fn at(self, range: Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len);
        self.pointer.wrapping_add(range.start)
    }

    /// # Safety
    /// Nothing may write to `range` while the result lives.
    #[inline(always)]
    pub(super) unsafe fn get(self, range: Range<usize>) -> &'a [T] {
        // SAFETY: `at` checks the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.at(range.clone()), range.len()) }
    }

    /// # Safety
    /// Nothing else may touch `range` while the result lives.
    #[inline(always)]
    pub(super) unsafe fn get_mut(self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: `at` checks the bounds, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.at(range.clone()), range.len()) }
    }

    /// # Safety
    /// Nothing else may touch the buffer while the result lives.
    pub(super) unsafe fn all_mut(self) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { self.get_mut(0..self.len) }
    }
}
