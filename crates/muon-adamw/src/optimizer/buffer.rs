//! State in host memory.

use std::collections::BTreeMap;

use bytemuck::pod_read_unaligned;
use half::bf16;

use crate::geometry::numel;
use crate::options::Dtype;
use crate::state::Entry;
use crate::tensor::{Element, Layout, ViewMut, with_element};
use crate::{Result, memory};

/// The state of one parameter, under the names of its [schema](crate::state::schema).
pub type State<T = Buffer> = BTreeMap<&'static str, T>;

/// A row-major tensor of state in host memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its elements.
    pub values: Values,
}

/// The elements of a [`Buffer`], in the type that the [schema](crate::state::schema) gives.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
    BF16(Vec<bf16>),
    I8(Vec<i8>),
    U8(Vec<u8>),
    I16(Vec<i16>),
    I32(Vec<i32>),
}

/// Evaluates `$body` with `$name` as the vector in some [`Values`].
macro_rules! with_values {
    ($values:expr, $name:ident => $body:expr) => {
        with_values!(@match $values, $name, $body; F32 F64 BF16 I8 U8 I16 I32)
    };
    (@match $values:expr, $name:ident, $body:expr; $($variant:ident)+) => {
        match $values {
            $(Values::$variant($name) => $body,)+
        }
    };
}

impl Values {
    /// The element type.
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::F32(_) => Dtype::Float32,
            Self::F64(_) => Dtype::Float64,
            Self::BF16(_) => Dtype::BFloat16,
            Self::I8(_) => Dtype::Int8,
            Self::U8(_) => Dtype::UInt8,
            Self::I16(_) => Dtype::Int16,
            Self::I32(_) => Dtype::Int32,
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        with_values!(self, values => bytemuck::cast_slice(values))
    }
}

/// The bytes of a tensor of state, which may be unaligned.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a> {
    pub dtype: Dtype,
    pub bytes: &'a [u8],
}

impl Elements<'_> {
    /// Every type of state fits in `f64` exactly.
    #[inline]
    pub fn get(self, index: usize) -> f64 {
        let bytes = &self.bytes[index * self.dtype.size()..][..self.dtype.size()];
        match self.dtype {
            Dtype::Int8 => pod_read_unaligned::<i8>(bytes).into(),
            Dtype::UInt8 => pod_read_unaligned::<u8>(bytes).into(),
            Dtype::Int16 => pod_read_unaligned::<i16>(bytes).into(),
            Dtype::Int32 => pod_read_unaligned::<i32>(bytes).into(),
            float => with_element!(float, E => pod_read_unaligned::<E>(bytes).cast()),
        }
    }
}

impl Buffer {
    /// A state entry, from the element at each row-major position.
    pub(super) fn new(entry: &Entry, element: impl Fn(usize) -> f64) -> Result<Self> {
        let all = (0..numel(&entry.shape)).map(element);
        let values = match entry.dtype {
            Dtype::Float64 => Values::F64(fill(all)?),
            Dtype::Float32 | Dtype::Float16 => Values::F32(fill(all.map(|it| it as f32))?),
            Dtype::BFloat16 => Values::BF16(fill(all.map(|it| (it as f32).cast()))?),
            Dtype::Int8 => Values::I8(fill(all.map(|it| it as i8))?),
            Dtype::UInt8 => Values::U8(fill(all.map(|it| it as u8))?),
            Dtype::Int16 => Values::I16(fill(all.map(|it| it as i16))?),
            Dtype::Int32 => Values::I32(fill(all.map(|it| it as i32))?),
        };
        Ok(Self { shape: entry.shape.to_vec(), values })
    }

    pub(super) fn elements(&self) -> Elements<'_> {
        Elements { dtype: self.values.dtype(), bytes: self.values.bytes() }
    }

    pub(super) fn view(&mut self) -> Result<ViewMut<'_>> {
        let (dtype, layout) = (self.values.dtype(), Layout::contiguous(&self.shape));
        let bytes = with_values!(&mut self.values, values => bytemuck::cast_slice_mut(values));
        ViewMut::of_bytes(bytes, dtype, layout)
    }
}

fn fill<T>(elements: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut values = memory::with_capacity(elements.len())?;
    values.extend(elements);
    Ok(values)
}
