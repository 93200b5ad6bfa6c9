//! Borrowed tensors in host memory, checked against their buffers when they are made.

use std::marker::PhantomData;
use std::ops::Deref;

use super::overlap::Region;
use super::{Element, Layout, offset, with_element};
use crate::error::tuple;
use crate::options::Dtype;
use crate::state::{ROUNDING_COUNTER, STEP};
use crate::{Error, Result, memory};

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
        // SAFETY: the slice is borrowed for 'a, so nothing writes to it, and a `View` never writes.
        unsafe { Self::from_raw(data.as_ptr().cast_mut().cast(), data.len(), E::DTYPE, layout) }
    }

    /// A view of foreign memory. Fails if the layout needs more than `room` elements, or if the
    /// pointer is null or misaligned.
    ///
    /// # Safety
    /// Unless it is null, `pointer` must stay valid for reading `room` elements during `'a`. While
    /// a call uses the view, nothing else may write to its elements.
    #[inline(always)]
    pub unsafe fn from_raw(
        pointer: *mut u8,
        room: usize,
        dtype: Dtype,
        layout: Layout,
    ) -> Result<Self> {
        let (needed, room) = (layout.span(), if pointer.is_null() { 0 } else { room });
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

    /// A second view for as long as the first could live.
    ///
    /// # Safety
    /// It must not outlive a [`ViewMut`]'s loan of the first.
    pub(crate) unsafe fn duplicate(&self) -> Self {
        Self { layout: self.layout.clone(), ..*self }
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Where the elements lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Fails unless it has this shape and one of these types. `role` names it in the message.
    pub(crate) fn expect(&self, role: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<()> {
        let problem = if !self.layout.0.iter().map(|axis| &axis.size).eq(shape) {
            format!("has shape {}, not {}", tuple(&self.layout.shape()), tuple(shape))
        } else if !dtypes.contains(&self.dtype) {
            format!("is {}, not {}", self.dtype.name(), dtypes[0].name())
        } else {
            return Ok(());
        };
        Err(Error::Tensor(format!("its {role} {problem}")))
    }

    /// The element of a rounding counter. It fails for any other kind of tensor.
    #[doc(hidden)]
    pub fn counter(&self) -> Result<i32> {
        self.expect(ROUNDING_COUNTER, &[], &[Dtype::Int32])?;
        // SAFETY: the view has this one element.
        Ok(unsafe { *self.pointer.cast() })
    }

    /// Its memory, for [`crate::tensor::overlap::find`].
    pub fn region(&self, written: bool) -> Region<'_> {
        let element_size = self.dtype.size();
        Region { address: self.pointer.addr(), element_size, layout: &self.layout, written }
    }

    /// The same elements, without the repeats of expanded axes.
    pub(crate) fn distinct_elements(&self) -> View<'_> {
        let mut view = self.reborrow();
        let expanded = view.layout.0.iter_mut().filter(|axis| axis.stride == 0);
        expanded.for_each(|axis| axis.size = axis.size.min(1));
        view
    }

    /// A contiguous vector as a row-major tensor with as many elements.
    pub(crate) fn unflatten(self, shape: &[usize]) -> Self {
        let layout = Layout::contiguous(shape);
        assert_eq!(self.layout, Layout::contiguous(&[layout.elements()]));
        Self { layout, ..self }
    }

    /// A row-major copy of floating-point elements.
    pub(crate) fn to_f32(&self) -> Result<Vec<f32>> {
        memory::collect((0..self.layout.elements()).map(|at| {
            // SAFETY: that is the offset of an element, and nothing writes to it during the call.
            with_element!(self.dtype, E => unsafe {
                (*self.pointer.cast::<E>().add(offset(&self.layout.0, at))).cast()
            })
        }))
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        self.pointer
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

    /// A view of state, whose elements may be integers. It also fails if `data` is misaligned.
    pub fn of_bytes(data: &'a mut [u8], dtype: Dtype, layout: Layout) -> Result<Self> {
        let (pointer, room) = (data.as_mut_ptr(), data.len() / dtype.size());
        // SAFETY: the slice is borrowed exclusively for 'a, and all bits are valid in every type.
        unsafe { Self::from_view(View::from_raw(pointer, room, dtype, layout)?) }
    }

    /// A view without memory, whose offsets are the row-major positions of this shape.
    ///
    /// # Safety
    /// Its elements must never be read or written.
    pub(crate) unsafe fn positions(shape: &[usize]) -> Self {
        let (pointer, layout) = (std::ptr::null_mut(), Layout::contiguous(shape));
        Self(View { pointer, dtype: Dtype::Int8, layout, buffer: PhantomData })
    }

    /// The element of AdamW's step count. It fails for any other kind of tensor.
    #[doc(hidden)]
    pub fn into_step_count(self) -> Result<&'a mut f32> {
        self.expect(STEP, &[], &[Dtype::Float32])?;
        // SAFETY: the view has this one element, and is used up.
        Ok(unsafe { &mut *self.0.pointer.cast() })
    }

    /// Allows writes through a view. Fails if its layout overlaps itself.
    ///
    /// # Safety
    /// The view's pointer must be valid for writes during `'a`. While a call uses the result,
    /// nothing else may read or write its elements: no other thread, and no other view that the
    /// same call was given, including the one that `view` was reborrowed from.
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
        // SAFETY: the caller's promise.
        Self(unsafe { self.0.duplicate() })
    }

    /// The same tensor, for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.reborrow())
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

/// A [`View`] or a [`ViewMut`].
pub(crate) trait AnyView {
    fn as_view(&self) -> &View<'_>;
    /// For regrouping the axes. The layout must go on addressing the same elements.
    fn layout_mut(&mut self) -> &mut Layout;
}

impl AnyView for View<'_> {
    fn as_view(&self) -> &View<'_> {
        self
    }

    fn layout_mut(&mut self) -> &mut Layout {
        &mut self.layout
    }
}

impl AnyView for ViewMut<'_> {
    fn as_view(&self) -> &View<'_> {
        self
    }

    fn layout_mut(&mut self) -> &mut Layout {
        &mut self.0.layout
    }
}
