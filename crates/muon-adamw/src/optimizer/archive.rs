//! The checkpoint's container: a safetensors file with a JSON header and a checksum.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};

use super::buffer::{Buffer, Elements};
use crate::{Error, Result, options};

/// The metadata entry that holds the header.
const HEADER: &str = "muon_adamw";
/// The tensor that holds the CRC-32 of the header and of all other tensors.
const CHECKSUM: &str = "checksum";
/// safetensors reads no file whose table of tensors and metadata is larger.
const MOST_METADATA_BYTES: usize = 100_000_000;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// The types that state can have.
const DTYPES: [(options::Dtype, Dtype); 7] = [
    (options::Dtype::Float32, Dtype::F32),
    (options::Dtype::Float64, Dtype::F64),
    (options::Dtype::BFloat16, Dtype::BF16),
    (options::Dtype::Int8, Dtype::I8),
    (options::Dtype::UInt8, Dtype::U8),
    (options::Dtype::Int16, Dtype::I16),
    (options::Dtype::Int32, Dtype::I32),
];

/// A tensor of the file that borrows the buffer's elements.
pub(super) fn tensor(Buffer { shape, values }: &Buffer) -> Result<TensorView<'_>> {
    let known = DTYPES.iter().find(|(ours, _)| *ours == values.dtype());
    let &(_, dtype) = known.ok_or_else(|| cannot_encode(values.dtype().name()))?;
    TensorView::new(dtype, shape.clone(), values.bytes()).map_err(cannot_encode)
}

/// A tensor's elements, if it has a type that state can have.
pub(super) fn elements<'a>(tensor: &TensorView<'a>) -> Option<Elements<'a>> {
    let &(dtype, _) = DTYPES.iter().find(|(_, theirs)| *theirs == tensor.dtype())?;
    Some(Elements { dtype, bytes: tensor.data() })
}

/// The contents of a checkpoint.
pub(super) struct Archive<'a> {
    pub header: String,
    pub tensors: BTreeMap<String, TensorView<'a>>,
}

impl<'a> Archive<'a> {
    pub(super) fn decode(bytes: &'a [u8]) -> Result<Self> {
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let Some(header) = metadata.metadata().as_ref().and_then(|map| map.get(HEADER)) else {
            let problem = "it holds no MuonAdamW state; pass the file that the optimizer saved";
            return Err(Error::Checkpoint(vec![problem.into()]));
        };
        let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?.tensors();
        let mut archive = Self { header: header.clone(), tensors: tensors.into_iter().collect() };
        match archive.tensors.remove(CHECKSUM) {
            Some(saved) if saved.data() == archive.checksum() => Ok(archive),
            _ => Err(damaged("wrong checksum")),
        }
    }

    fn checksum(&self) -> [u8; 4] {
        let mut sum = crc32fast::Hasher::new();
        sum.update(self.header.as_bytes());
        for (name, tensor) in &self.tensors {
            sum.update(name.as_bytes());
            sum.update(tensor.dtype().to_string().as_bytes());
            tensor.shape().iter().for_each(|&size| sum.update(&(size as u64).to_le_bytes()));
            sum.update(tensor.data());
        }
        sum.finalize().to_le_bytes()
    }

    /// The file in pieces. `safetensors::serialize` would abort if their sum did not fit in memory.
    pub(super) fn encode(self) -> Result<Vec<Cow<'a, [u8]>>> {
        let checksum = (CHECKSUM.into(), Dtype::U32, Vec::new(), self.checksum().to_vec().into());
        let describe = |(name, view): (String, TensorView<'a>)| {
            (name, view.dtype(), view.shape().to_vec(), Cow::Borrowed(view.data()))
        };
        let mut tensors: Vec<_> =
            self.tensors.into_iter().map(describe).chain([checksum]).collect();
        tensors.sort_by_key(|(_, dtype, ..)| Reverse(dtype.bitsize())); // This aligns them all.

        let (mut table, mut pieces, mut end) = (Vec::new(), Vec::new(), 0);
        for (name, dtype, shape, bytes) in tensors {
            table.push((name, TensorInfo { dtype, shape, data_offsets: (end, end + bytes.len()) }));
            end += bytes.len();
            pieces.push(bytes);
        }
        let metadata = Metadata::new(Some([(HEADER.into(), self.header)].into()), table);
        let mut json =
            serde_json::to_vec(&metadata.map_err(cannot_encode)?).map_err(cannot_encode)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        if json.len() > MOST_METADATA_BYTES {
            return Err(cannot_encode("it has too many tensors; use several optimizers"));
        }
        pieces.splice(..0, [(json.len() as u64).to_le_bytes().to_vec().into(), json.into()]);
        Ok(pieces)
    }
}

/// The new file reaches the disk before it takes the place of an old one.
pub(super) fn write_file(path: &Path, pieces: &[Cow<'_, [u8]>]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut writer = BufWriter::new(tempfile::NamedTempFile::new_in(folder)?);
    pieces.iter().try_for_each(|piece| writer.write_all(piece))?;
    let file = writer.into_inner()?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path().persist(path)?)
}

pub(super) fn damaged(cause: impl ToString) -> Error {
    let cause = cause.to_string().escape_debug().to_string();
    Error::Checkpoint(vec![format!("it is truncated or damaged ({cause}); use another copy")])
}

pub(super) fn cannot_encode(cause: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("cannot encode the checkpoint: {cause}"))
}
