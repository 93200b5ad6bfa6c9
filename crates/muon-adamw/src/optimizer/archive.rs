//! The checkpoint's container: a safetensors file with a JSON header and a checksum.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::state::Values;
use crate::{Error, Result};

/// The metadata entry that holds the header.
const HEADER: &str = "muon_adamw";
/// The tensor that holds the CRC-32 of the header and of all other tensors.
const CHECKSUM: &str = "checksum";

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// One tensor of the file.
#[derive(Clone)]
pub(super) struct Stored<'a> {
    dtype: Dtype,
    pub shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Stored<'a> {
    pub(super) fn new(shape: &[usize], values: &'a Values) -> Self {
        let (dtype, bytes) = match values {
            Values::F32(values) => (Dtype::F32, bytemuck::cast_slice(values)),
            Values::F64(values) => (Dtype::F64, bytemuck::cast_slice(values)),
        };
        Self { dtype, shape: shape.to_vec(), bytes: bytes.into() }
    }

    pub(super) fn scalar(value: f64) -> Self {
        Self { dtype: Dtype::F64, shape: Vec::new(), bytes: value.to_le_bytes().to_vec().into() }
    }

    /// Whether it is of a type that state can have.
    pub(super) fn is_real(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F64)
    }

    /// Its elements, if it [`is_real`](Self::is_real). The file's bytes may be unaligned.
    pub(super) fn read<T>(&self, convert: impl Fn(f64) -> T) -> Vec<T> {
        if self.dtype == Dtype::F64 {
            self.bytes.as_chunks().0.iter().map(|&raw| convert(f64::from_le_bytes(raw))).collect()
        } else {
            let values = self.bytes.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw));
            values.map(|value| convert(value.into())).collect()
        }
    }
}

impl safetensors::View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }
    fn shape(&self) -> &[usize] {
        &self.shape
    }
    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }
    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

/// The contents of a checkpoint.
pub(super) struct Archive<'a> {
    pub header: String,
    pub tensors: BTreeMap<String, Stored<'a>>,
}

pub(super) fn damaged(problem: impl std::fmt::Display) -> Error {
    let problem = problem.to_string();
    let fault =
        format!("it is truncated or damaged ({}); use another copy", problem.escape_debug());
    Error::Checkpoint(vec![fault])
}

impl<'a> Archive<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let Some(header) = metadata.metadata().as_ref().and_then(|map| map.get(HEADER)) else {
            let fault = "it holds no MuonAdamW state; pass the file that the optimizer saved";
            return Err(Error::Checkpoint(vec![fault.into()]));
        };
        let file = SafeTensors::deserialize(bytes).map_err(damaged)?;
        let tensors = file.iter().map(|(name, view)| {
            let (dtype, shape, bytes) = (view.dtype(), view.shape().to_vec(), view.data().into());
            (name.to_owned(), Stored { dtype, shape, bytes })
        });
        let mut archive = Self { header: header.clone(), tensors: tensors.collect() };
        match archive.tensors.remove(CHECKSUM) {
            Some(saved) if saved.bytes == archive.checksum().bytes => Ok(archive),
            _ => Err(damaged("wrong checksum")),
        }
    }

    fn checksum(&self) -> Stored<'static> {
        let mut sum = crc32fast::Hasher::new();
        sum.update(self.header.as_bytes());
        for (name, Stored { dtype, shape, bytes }) in &self.tensors {
            sum.update(name.as_bytes());
            sum.update(dtype.to_string().as_bytes());
            shape.iter().for_each(|&size| sum.update(&(size as u64).to_le_bytes()));
            sum.update(bytes);
        }
        let bytes = sum.finalize().to_le_bytes().to_vec().into();
        Stored { dtype: Dtype::U32, shape: Vec::new(), bytes }
    }

    fn sealed(mut self) -> (BTreeMap<String, Stored<'a>>, Option<HashMap<String, String>>) {
        self.tensors.insert(CHECKSUM.into(), self.checksum());
        (self.tensors, Some([(HEADER.into(), self.header)].into()))
    }

    pub(super) fn into_bytes(self) -> Result<Vec<u8>> {
        let (tensors, metadata) = self.sealed();
        safetensors::serialize(tensors, metadata)
            .map_err(|error| Error::Unsupported(format!("cannot encode the checkpoint: {error}")))
    }

    /// The new file reaches the disk before it takes the place of an old one.
    pub(super) fn save(self, path: &Path) -> Result<()> {
        let (tensors, metadata) = self.sealed();
        let write = || {
            let folder = path.parent().unwrap_or(Path::new(""));
            let draft = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
            safetensors::serialize_to_file(tensors, metadata, &draft).map_err(
                |error| match error {
                    SafeTensorError::IoError(error) => error,
                    other => io::Error::other(other),
                },
            )?;
            std::fs::OpenOptions::new().write(true).open(&draft)?.sync_all()?;
            Ok(draft.persist(path)?)
        };
        write().map_err(|error| io_error("write", path, &error))
    }
}

pub(super) fn io_error(action: &str, path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot {action} the checkpoint {path:?}: {error}");
    Error::Io { kind: error.kind(), message }
}
