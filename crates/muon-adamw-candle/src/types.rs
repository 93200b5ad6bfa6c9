//! The core's types as candle's, and back.

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use muon_adamw::options::Dtype;
use muon_adamw::{Buffer, Values};

pub(crate) fn candle_dtype(dtype: Dtype) -> DType {
    match dtype {
        Dtype::BFloat16 => DType::BF16,
        Dtype::Float16 => DType::F16,
        Dtype::Float64 => DType::F64,
        _ => DType::F32,
    }
}

/// The core's name for the type of a weight or a gradient.
pub(crate) fn dtype_of(name: &str, role: &str, tensor: &Tensor) -> Result<Dtype> {
    match Dtype::FLOATS.iter().find(|&&ours| candle_dtype(ours) == tensor.dtype()) {
        Some(&ours) => Ok(ours),
        None => bail!("the {role} of {name:?} is {:?}; use F32, F64, BF16 or F16", tensor.dtype()),
    }
}

/// Turns the core's errors into candle's.
pub(crate) trait OrCandle<T> {
    fn or_candle(self) -> Result<T>;
}

impl<T> OrCandle<T> for muon_adamw::Result<T> {
    fn or_candle(self) -> Result<T> {
        self.map_err(|error| Error::Msg(error.to_string()))
    }
}

pub(crate) fn download(tensor: &Tensor) -> Result<Buffer> {
    let values = match tensor.dtype() {
        DType::F64 => Values::F64(tensor.flatten_all()?.to_vec1()?),
        _ => Values::F32(tensor.flatten_all()?.to_vec1()?),
    };
    Ok(Buffer { shape: tensor.dims().to_vec(), values })
}

pub(crate) fn upload(Buffer { shape, values }: Buffer, device: &Device) -> Result<Tensor> {
    match values {
        Values::F32(values) => Tensor::from_vec(values, shape, device),
        Values::F64(values) => Tensor::from_vec(values, shape, device),
        // A loaded remainder, until the next step makes a master weight of it.
        Values::I16(values) => {
            Tensor::from_iter(values.into_iter().map(f32::from), device)?.reshape(shape)
        }
        other => bail!("state on a device cannot be {}", other.dtype().name()),
    }
}

/// The sum of all elements. candle gives each sum to one block of a GPU, so rows are summed first.
pub(crate) fn sum_in_stages(tensor: &Tensor) -> Result<Tensor> {
    const ROW: usize = 4096;
    let (flat, rows) = (tensor.flatten_all()?, tensor.elem_count() / ROW);
    if rows < 2 {
        return flat.sum_all();
    }
    let sum = flat.narrow(0, 0, rows * ROW)?.reshape((rows, ROW))?.sum(1)?.sum_all()?;
    match tensor.elem_count() % ROW {
        0 => Ok(sum),
        rest => sum + flat.narrow(0, rows * ROW, rest)?.sum_all()?,
    }
}

/// Σx², which waits for the device.
pub(crate) fn squared_norm(tensor: &Tensor) -> Result<f64> {
    let wide = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let sum = sum_in_stages(&tensor.detach().to_dtype(wide)?.sqr()?)?;
    sum.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_scalar()
}
