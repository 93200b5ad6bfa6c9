//! A faster walk for contiguous tensors of which some are encoded. It gives the bits of the other.

use bytemuck::{cast_slice, cast_slice_mut};

use super::encoded::Scheme;
use super::{Strided, StridedMut, Window};
use crate::cpu::codec::flat::{Flat, TILE};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::vectorized;
use crate::options::Dtype;
use crate::tensor::Element;

const TILES_PER_TASK: usize = 512;

/// As [`for_each`](super::for_each), on as many leading rows as it can take. Returns the others, or
/// `None` if it took none.
#[inline(always)]
pub(in crate::cpu) fn for_each_tile<A: Element, B: Element, const R: usize, const W: usize>(
    team: Team<'_>,
    inputs: [&Strided<'_>; R],
    outputs: [&mut StridedMut<'_>; W],
    kernel: impl Fn([&[A]; R], [&mut [B]; W]) + Sync + Copy,
) -> Option<Window> {
    if [A::DTYPE, B::DTYPE] != [Dtype::Float32; 2] {
        return None;
    }
    let shape @ [rows, columns] = outputs.iter().find(|it| it.encoding.is_some())?.shape;
    assert!(
        inputs.iter().all(|it| it.shape == shape) && outputs.iter().all(|it| it.shape == shape)
    );
    let inputs = all(inputs.map(|matrix| flat(matrix, false)))?;
    let outputs = all(outputs.map(|matrix| flat(matrix, true)))?;
    let taken = rows - rows % (TILE >> columns.trailing_zeros().min(TILE.ilog2()));
    let tiles = taken * columns / TILE;
    let team = team.for_elements(tiles * TILE);
    let each = TILES_PER_TASK.min(tiles.div_ceil(team.grow(tiles.max(1)))).max(1);
    team.for_each(tiles.div_ceil(each), |task| {
        vectorized(
            #[inline(always)]
            || {
                // The originals lie on the leader's stack, beside memory that it keeps writing.
                let (inputs, outputs, kernel) = (inputs, outputs, kernel);
                let (mut read, mut written) = ([[0.0; TILE]; R], [[0.0; TILE]; W]);
                for at in chunk(task, each, tiles) {
                    let tiles = read.iter_mut().chain(&mut written);
                    for (tensor, tile) in inputs.iter().chain(&outputs).zip(tiles) {
                        // SAFETY: the tile lies within every matrix, and no other task has it.
                        unsafe { tensor.load(at, tile) };
                    }
                    kernel(
                        read.each_ref().map(|tile| cast_slice(tile)),
                        written.each_mut().map(|tile| cast_slice_mut(tile)),
                    );
                    for (tensor, tile) in outputs.iter().zip(&mut written) {
                        // SAFETY: as above, and the outputs are borrowed exclusively.
                        unsafe { tensor.store(at, tile) };
                    }
                }
            },
        );
    });
    Some([taken..rows, 0..columns])
}

fn all<const N: usize>(tensors: [Option<Flat>; N]) -> Option<[Flat; N]> {
    tensors.iter().all(Option::is_some).then(|| tensors.map(|it| it.expect("all are there")))
}

fn flat(matrix: &Strided<'_>, is_written: bool) -> Option<Flat> {
    if !matrix.is_contiguous() || matrix.window.is_some() {
        return None;
    }
    let start = |it: &Strided<'_>| it.data.wrapping_add(it.origin * it.dtype.size());
    let own = start(matrix);
    let Some((encoding, other)) = matrix.encoding.zip(matrix.companion()) else {
        return match matrix.dtype {
            Dtype::Float32 => Some(Flat::Float32(own.cast())),
            Dtype::BFloat16 if !is_written => Some(Flat::BFloat16(own.cast(), None)),
            _ => None,
        };
    };
    Some(match (&encoding.scheme, matrix.dtype) {
        (Scheme::Master, Dtype::BFloat16) => Flat::Master(own.cast(), start(&other).cast()),
        (Scheme::Remainder, _) => Flat::Remainder(own.cast(), start(&other).cast()),
        (Scheme::Random(noise), Dtype::BFloat16) => {
            Flat::BFloat16(own.cast(), Some(noise.skip(other.origin)))
        }
        (Scheme::Blocks(scales, Some(noise)), dtype) if other.origin == 0 => {
            let scales = scales.in_one_row()?.cast();
            match dtype {
                Dtype::Int8 => Flat::Signed(own.cast(), scales, *noise),
                _ => Flat::Unsigned(own.cast(), scales, *noise),
            }
        }
        _ => return None,
    })
}
