//! Turns a lack of memory into `MemoryError`, where Rust would abort the process.
//!
//! Lists that grow with the model are allocated fallibly. Small allocations, such as those of
//! messages and of PyO3, fall back on a reserve, without which no further step begins.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::AcqRel, Ordering::Acquire};

use muon_adamw::{Error, memory};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::exception;

const RESERVE: Layout = Layout::new::<[u8; 4 << 20]>();
static RESERVED: AtomicPtr<u8> = AtomicPtr::new(null_mut());

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

/// Holds `reserve` from now on, and frees the one before.
fn replace_reserve(reserve: *mut u8) {
    let old = RESERVED.swap(reserve, AcqRel);
    if !old.is_null() {
        // SAFETY: it was allocated with this layout, and the swap made it ours.
        unsafe { System.dealloc(old, RESERVE) };
    }
}

/// Tries `allocate` again after freeing the reserve.
#[inline(always)]
fn retry(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    Some(allocate()).filter(|block| !block.is_null()).unwrap_or_else(|| {
        replace_reserve(null_mut());
        allocate()
    })
}

// SAFETY: every call is passed on to the system's allocator, and a failed one changes nothing.
#[allow(unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        retry(|| System.alloc(layout))
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        retry(|| System.realloc(block, layout, size))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        System.dealloc(block, layout);
    }
}

/// Takes the reserve back if it was used. Its pages are never touched.
pub fn ensure_reserve() -> PyResult<()> {
    if RESERVED.load(Acquire).is_null() {
        // SAFETY: the layout is not empty.
        let reserve = unsafe { System.alloc(RESERVE) };
        if reserve.is_null() {
            return Err(exception(Error::OutOfMemory { bytes: RESERVE.size() }));
        }
        replace_reserve(reserve);
    }
    Ok(())
}

/// Room for thousands of views, brought into cache in one sweep. Each push would otherwise wait.
pub fn with_warm_capacity<T>(count: usize) -> PyResult<Vec<T>> {
    let mut list = memory::with_capacity(count).map_err(exception)?;
    ensure_reserve()?;
    list.spare_capacity_mut().fill_with(std::mem::MaybeUninit::zeroed);
    Ok(list)
}

pub fn push<T>(list: &mut Vec<T>, item: T) -> PyResult<()> {
    memory::push(list, item).map_err(exception)
}

/// Collects the items, or returns the first error.
pub fn collect<T>(mut items: impl Iterator<Item = PyResult<T>>) -> PyResult<Vec<T>> {
    let mut list = with_warm_capacity(items.size_hint().0)?;
    items.try_for_each(|item| push(&mut list, item?)).map(|()| list)
}

/// Reads a Python sequence. It serves as an argument's `from_py_with`.
pub fn objects<'py>(sequence: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut list = with_warm_capacity(sequence.len()?)?;
    sequence.try_iter()?.try_for_each(|item| push(&mut list, item?)).map(|()| list)
}

/// Makes a Python list. PyO3's own conversion would panic without memory.
pub fn to_list<'py>(
    py: Python<'py>,
    mut items: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyList>> {
    let list = PyList::empty(py);
    items.try_for_each(|item| list.append(item?)).map(|()| list)
}
