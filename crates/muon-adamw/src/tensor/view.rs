//! Borrowed tensors in host memory, checked against their buffers when they are made.

use std::marker::PhantomData;
use std::ops::Deref;

use smallvec::SmallVec;

use super::overlap::Region;
use super::{Element, Layout};
use crate::options::Dtype;
use crate::{Error, Result};

/// A tensor that may be read.
#[derive(Debug)]
pub struct View<'a> {
    pointer: *mut u8,
    dtype: Dtype,
    layout: Layout,
    buffer: PhantomData<&'a [u8]>,
}

// SAFETY: a view is a borrow of plain numbers, like a slice.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// A view of `data`. Fails if the layout reaches past its end.
    pub fn new<E: Element>(data: &'a [E], layout: Layout) -> Result<Self> {
        // SAFETY: the slice is borrowed for 'a, and a `View` never writes.
        unsafe { Self::from_raw(data.as_ptr().cast_mut().cast(), data.len(), E::DTYPE, layout) }
    }

    /// A view of foreign memory. Fails if the layout needs more than `room` elements, or if the
    /// pointer is null or misaligned.
    ///
    /// # Safety
    /// Unless it is null, `pointer` must stay valid for reading `room` elements during `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(
        pointer: *mut u8,
        room: usize,
        dtype: Dtype,
        layout: Layout,
    ) -> Result<Self> {
        let (needed, room) = (layout.extent(), if pointer.is_null() { 0 } else { room });
        if needed > room {
            return Err(Error::Tensor(format!(
                "needs memory for {needed} elements but has {room}; restore its storage"
            )));
        }
        if needed > 0 && !pointer.addr().is_multiple_of(dtype.size()) {
            return Err(Error::Tensor("is not aligned in memory; use a copy of it".into()));
        }
        Ok(Self { pointer, dtype, layout, buffer: PhantomData })
    }

    /// Another view for as long as this one is borrowed. A `clone` could outlive the loan that a
    /// [`ViewMut`] makes of itself.
    #[inline(always)]
    pub fn reborrow(&self) -> View<'_> {
        View { layout: self.layout.clone(), ..*self }
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Where the elements lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its memory, for [`crate::tensor::overlap::find`].
    pub fn region(&self, written: bool) -> Region<'_> {
        let element_size = self.dtype.size();
        Region { address: self.pointer.addr(), element_size, layout: &self.layout, written }
    }

    /// The same values in the order of memory, without the repeats of expanded axes.
    pub(crate) fn distinct_elements(&self) -> View<'_> {
        let mut layout = self.layout.in_memory_order();
        layout.0.retain(|axis| axis.stride > 0 || axis.size == 0);
        View { layout, ..*self }
    }

    /// A contiguous vector as a row-major tensor with as many elements.
    pub(crate) fn unflatten(self, shape: &[usize]) -> Self {
        let layout = Layout::contiguous(shape);
        assert_eq!(self.layout, Layout::contiguous(&[layout.elements()]));
        Self { layout, ..self }
    }

    pub(crate) fn pointer<E: Element>(&self) -> *mut E {
        assert_eq!(E::DTYPE, self.dtype);
        self.pointer.cast()
    }
}

/// A tensor that may be written. No two of its elements share memory.
#[derive(Debug)]
pub struct ViewMut<'a>(View<'a>);

impl<'a> ViewMut<'a> {
    /// A view of `data`. Fails if the layout reaches past its end or overlaps itself.
    pub fn new<E: Element>(data: &'a mut [E], layout: Layout) -> Result<Self> {
        let (pointer, room) = (data.as_mut_ptr().cast(), data.len());
        // SAFETY: the slice is borrowed exclusively for 'a.
        unsafe { Self::from_view(View::from_raw(pointer, room, E::DTYPE, layout)?) }
    }

    /// Allows writes through a view. Fails if its layout overlaps itself.
    ///
    /// # Safety
    /// The view's pointer must be valid for writes during `'a`.
    #[inline(always)]
    pub unsafe fn from_view(view: View<'a>) -> Result<Self> {
        if view.layout.may_overlap_itself() {
            let problem = "has elements that share memory, as after expand(); use a clone of it";
            return Err(Error::Tensor(problem.into()));
        }
        Ok(Self(view))
    }

    /// A second view of the same elements.
    ///
    /// # Safety
    /// The two must never be in use at once.
    pub(crate) unsafe fn alias(&self) -> Self {
        Self(View { layout: self.layout.clone(), ..self.0 })
    }

    /// The same tensor, for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.reborrow())
    }

    /// Reorders the axes of two tensors of one shape alike, so that the first runs through memory.
    pub(crate) fn in_memory_order([mut first, mut second]: [Self; 2]) -> [Self; 2] {
        let (leading, following) = (&mut first.0.layout.0, &mut second.0.layout.0);
        let mut axes: SmallVec<[_; 4]> = leading.drain(..).zip(following.drain(..)).collect();
        axes.sort_by_key(|(axis, _)| std::cmp::Reverse(axis.stride));
        (*leading, *following) = axes.into_iter().unzip();
        [first, second]
    }

    pub(crate) fn unflatten(self, shape: &[usize]) -> Self {
        Self(self.0.unflatten(shape))
    }
}

impl<'a> Deref for ViewMut<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        &self.0
    }
}
