//! Borrowed tensors in host memory, checked against their buffers when they are made.

use std::marker::PhantomData;
use std::ops::Deref;

use half::{bf16, f16};

use crate::layout::Layout;
use crate::options::Dtype;
use crate::overlap::Region;
use crate::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A type that a tensor can hold: `f32`, `f64`, `half::f16` or `half::bf16`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its run-time name.
    const DTYPE: Dtype;
    /// An integer of the same width.
    type Bits: Copy + Ord + Default + bytemuck::Pod;

    /// The bits without the sign. They sort as magnitudes do, with NaN above infinity.
    fn magnitude_bits(self) -> Self::Bits;
    /// Converts, rounding to nearest.
    fn cast<E: Element>(self) -> E;
    /// Rounds an `f32` to this type.
    fn from_f32(value: f32) -> Self;
    /// Rounds an `f64` to this type.
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $bits:ty, $cast:ident, $from_f32:expr, $from_f64:expr) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
            type Bits = $bits;

            #[inline(always)]
            fn magnitude_bits(self) -> $bits {
                self.to_bits() as $bits & <$bits>::MAX
            }
            #[inline(always)]
            fn cast<E: Element>(self) -> E {
                E::$cast(self.into())
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $from_f32(value)
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }
        }
    };
}

element!(bf16, BFloat16, i16, from_f32, bf16::from_f32, bf16::from_f64);
element!(f16, Float16, i16, from_f32, f16::from_f32, f16::from_f64);
element!(f32, Float32, i32, from_f32, f32::from, |value| value as f32);
element!(f64, Float64, i64, from_f64, f64::from, f64::from);

/// Evaluates `$body` with `$type` as the element type that `$dtype` names.
macro_rules! with_element {
    ($dtype:expr, $type:ident => $body:expr) => {
        with_element!(@match $dtype, $type, $body;
            BFloat16 half::bf16, Float16 half::f16, Float32 f32, Float64 f64)
    };
    (@match $dtype:expr, $type:ident, $body:expr; $($variant:ident $element:ty),+) => {
        match $dtype {
            $($crate::options::Dtype::$variant => {
                type $type = $element;
                $body
            })+
        }
    };
}
pub(crate) use with_element;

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

    /// Its memory, for [`crate::overlap::find`].
    pub fn region(&self, written: bool) -> Region<'_> {
        let element_size = self.dtype.size();
        Region { address: self.pointer.addr(), element_size, layout: &self.layout, written }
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
    pub unsafe fn from_view(view: View<'a>) -> Result<Self> {
        if view.layout.may_overlap_itself() {
            let problem = "has elements that share memory, as after expand(); use a clone of it";
            return Err(Error::Tensor(problem.into()));
        }
        Ok(Self(view))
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
