//! Reads a tensor's address, type and strides in one call, through DLPack's C exchange API.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use muon_adamw::options::Dtype;
use muon_adamw::tensor::{Axis, Layout};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const MAJOR_VERSION: u32 = 1;
const DEVICE_CPU: i32 = 1;
const CODE_INT: u8 = 0;
const CODE_UINT: u8 = 1;
const CODE_FLOAT: u8 = 2;
const CODE_BFLOAT: u8 = 4;

#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut c_void, *mut DlTensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// A tensor's first element, type and strides.
pub struct Description {
    pub first: *mut u8,
    pub device: (i32, i32),
    pub dtype: Dtype,
    pub layout: Layout,
}

impl Description {
    pub fn is_on_host(&self) -> bool {
        self.device.0 == DEVICE_CPU
    }
}

/// The function that describes tensors of one class.
#[derive(Clone, Copy)]
pub struct Exchange(Describe);

impl Exchange {
    pub fn of(class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<ExchangeApi>();
        // SAFETY: a capsule of this name starts with the version, which fixes the rest.
        let describe = unsafe {
            if (*api.as_ptr()).version[0] == MAJOR_VERSION {
                (*api.as_ptr()).describe
            } else {
                None
            }
        };
        let unknown = "this PyTorch has a DLPack version that muon-adamw lacks; upgrade muon-adamw";
        describe.map(Self).ok_or_else(|| PyRuntimeError::new_err(unknown))
    }

    /// `None` unless it is a dense tensor of a [`Dtype`], on a device that DLPack knows.
    ///
    /// # Safety
    /// `tensor` must be an instance of the class.
    #[inline(always)]
    pub unsafe fn describe(self, tensor: &Bound<'_, PyAny>) -> Option<Description> {
        let mut described = MaybeUninit::uninit();
        // SAFETY: the caller's promise, and the thread is attached to Python.
        if unsafe { self.0(tensor.as_ptr().cast(), described.as_mut_ptr()) } != 0 {
            PyErr::take(tensor.py());
            return None;
        }
        // SAFETY: success fills it in.
        let described: DlTensor = unsafe { described.assume_init() };
        let dtype = match (described.type_code, described.type_bits, described.type_lanes) {
            (CODE_BFLOAT, 16, 1) => Dtype::BFloat16,
            (CODE_FLOAT, 16, 1) => Dtype::Float16,
            (CODE_FLOAT, 32, 1) => Dtype::Float32,
            (CODE_FLOAT, 64, 1) => Dtype::Float64,
            (CODE_INT, 8, 1) => Dtype::Int8,
            (CODE_UINT, 8, 1) => Dtype::UInt8,
            (CODE_INT, 16, 1) => Dtype::Int16,
            (CODE_INT, 32, 1) => Dtype::Int32,
            _ => return None,
        };
        let rank = usize::try_from(described.rank).ok()?;
        // SAFETY: both arrays have `rank` entries, and no Python code has run since the call.
        // PyTorch has no negative sizes or strides, and as `usize`s they would fit no storage.
        let axis = |at| unsafe {
            Axis {
                size: *described.shape.add(at) as usize,
                stride: *described.strides.add(at) as usize,
            }
        };
        let layout = Layout::from_fn(rank, axis);
        let first = described.data.wrapping_add(described.byte_offset.try_into().ok()?);
        Some(Description {
            first,
            device: (described.device_type, described.device_id),
            dtype,
            layout,
        })
    }
}
