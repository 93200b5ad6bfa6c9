//! Tensors that kernels see as float32, though they are stored in less. A cursor decodes each run
//! of elements into its buffer, and encodes it when the kernel is done.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Pod;
use half::{bf16, f16};

use super::cursor::{MAX_WIDTH, zeroed};
use super::{Operand, Strided};
use crate::cpu::codec::blocks::{self, Code};
use crate::cpu::codec::{Noise, rounding};
use crate::cpu::real::vectorized;
use crate::options::Dtype;
use crate::state::BLOCK;
use crate::tensor::{Element, ViewMut, convert};

/// What a tensor's own elements need to stand for float32 values.
#[derive(Debug)]
pub(super) struct Encoding<'a> {
    pub scheme: Scheme<'a>,
    /// The master weight or the remainder. For the other schemes it has no memory, and its offsets
    /// are the elements' row-major positions.
    pub companion: Operand<ViewMut<'a>>,
}

#[derive(Debug)]
pub(super) enum Scheme<'a> {
    Master,
    Remainder,
    Random(Noise),
    /// Without noise, it is only read.
    Blocks(Scales<'a>, Option<Noise>),
}

/// A matrix of scales, with a row for each `row_length` positions.
#[derive(Debug)]
pub(super) struct Scales<'a> {
    view: ViewMut<'a>,
    row_length: usize,
    strides: [usize; 2],
}

impl<'a> Scales<'a> {
    /// The view must be float32, and have [`crate::state::scales_shape`].
    pub fn new(view: ViewMut<'a>, row_length: usize) -> Self {
        let (layout, blocks) = (view.layout(), row_length / BLOCK);
        let strides = [0, 1].map(|axis| layout.0[axis].stride);
        let is_one_row = row_length.is_multiple_of(BLOCK) && strides == [blocks, 1];
        Self { row_length: if is_one_row { usize::MAX } else { row_length }, view, strides }
    }

    /// # Safety
    /// As for [`ViewMut::alias`].
    pub unsafe fn alias(&self) -> Self {
        // SAFETY: the caller's promise.
        Self { view: unsafe { self.view.alias() }, ..*self }
    }

    /// The first scale, if they follow one another and every block is whole.
    pub fn in_one_row(&self) -> Option<*mut u8> {
        (self.row_length == usize::MAX).then(|| self.view.pointer())
    }

    /// Cuts consecutive positions into parts that stay within a row.
    /// Each comes with its start within its first block, and the scales of its blocks.
    #[inline(always)]
    fn parts(
        &self,
        position: usize,
        all: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, usize, Line<'static>)> {
        let (mut row, mut column) = (position / self.row_length, position % self.row_length);
        let mut start = all.start;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let skipped = column % BLOCK;
                let count = (all.end - start).min(self.row_length - column);
                let line = Line {
                    data: self.view.pointer(),
                    start: row * self.strides[0] + column / BLOCK * self.strides[1],
                    count: (skipped + count).div_ceil(BLOCK),
                    spacing: Spacing::Even(self.strides[1]),
                };
                (start, column) = (start + count, column + count);
                if column == self.row_length {
                    (row, column) = (row + 1, 0);
                }
                (count > 0).then_some((start - count..start, skipped, line))
            },
        )
    }
}

impl Encoding<'_> {
    /// Whether a walk may cut the rows anywhere that is a multiple of [`BLOCK`] from the start.
    pub fn may_flatten(&self) -> bool {
        !matches!(&self.scheme, Scheme::Blocks(scales, Some(_)) if scales.in_one_row().is_none())
    }
}

/// Where the elements of a run lie in one tensor.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub data: *mut u8,
    pub start: usize,
    pub count: usize,
    pub spacing: Spacing<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Spacing<'a> {
    Even(usize),
    /// The offset of each element from the start, wrapped around if it lies before it.
    Listed(&'a [usize]),
    /// From this row and column on.
    Computed(&'a Strided<'a>, [usize; 2]),
}

type Room<E> = [MaybeUninit<E>; MAX_WIDTH];

impl Line<'_> {
    fn offset(&self, at: usize) -> usize {
        match self.spacing {
            Spacing::Even(stride) => self.start + at * stride,
            Spacing::Listed(offsets) => self.start.wrapping_add(offsets[at]),
            Spacing::Computed(matrix, [row, column]) => matrix.offset(row, column + at),
        }
    }

    /// Cuts the run into parts with consecutive offsets, and gives the first offset of each.
    #[inline(always)]
    fn consecutive(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let length = if matches!(self.spacing, Spacing::Even(1)) { self.count } else { 1 };
        (0..self.count).step_by(length).map(move |at| (self.offset(at), at..at + length))
    }

    /// # Safety
    /// The line must hold elements of type `E`, and nothing may write to them meanwhile.
    #[inline(always)]
    unsafe fn read<'r, E: Pod>(&self, room: &'r mut Room<E>) -> &'r [E] {
        let data = self.data.cast::<E>();
        // SAFETY: the caller's promise.
        unsafe {
            match self.spacing {
                Spacing::Even(1) => from_raw_parts(data.add(self.start), self.count),
                _ => self.gather(zeroed(room, self.count)),
            }
        }
    }

    /// # Safety
    /// As for [`Line::read`].
    #[inline(never)]
    unsafe fn gather<'r, E: Pod>(&self, copy: &'r mut [E]) -> &'r [E] {
        for (at, element) in copy.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *element = unsafe { *self.data.cast::<E>().add(self.offset(at)) };
        }
        copy
    }

    /// Has `fill` set every element.
    ///
    /// # Safety
    /// The line must hold writable elements of type `E`, and nothing else may use them meanwhile.
    #[inline(always)]
    unsafe fn write<E: Pod>(&self, fill: impl FnOnce(&mut [E])) {
        let (data, mut room) = (self.data.cast::<E>(), room());
        let is_in_place = matches!(self.spacing, Spacing::Even(1));
        // SAFETY: the caller's promise.
        unsafe {
            let elements = match is_in_place {
                true => from_raw_parts_mut(data.add(self.start), self.count),
                false => zeroed(&mut room, self.count),
            };
            fill(elements);
            if !is_in_place {
                elements.iter().enumerate().for_each(|(at, &it)| *data.add(self.offset(at)) = it);
            }
        }
    }
}

#[inline(always)]
fn room<E>() -> Room<E> {
    [const { MaybeUninit::uninit() }; MAX_WIDTH]
}

/// The same elements in a tensor of this type and in its companion.
pub(super) struct Run<'a> {
    pub scheme: &'a Scheme<'a>,
    pub dtype: Dtype,
    pub own: Line<'a>,
    pub companion: Line<'a>,
}

/// Evaluates `$body` at the CPU's full vector width, with `$type` as the first or the second type.
macro_rules! either {
    ($is_first:expr, $type:ident in [$first:ty, $second:ty] => $body:expr) => {
        if $is_first {
            type $type = $first;
            vectorized(
                #[inline(always)]
                || $body,
            )
        } else {
            type $type = $second;
            vectorized(
                #[inline(always)]
                || $body,
            )
        }
    };
}

impl Run<'_> {
    /// # Safety
    /// The lines must have as many elements as `values`, and nothing may write to them meanwhile.
    pub unsafe fn decode(&self, values: &mut [f32]) {
        let (Self { own, companion, .. }, is_bfloat16) = (self, self.dtype == Dtype::BFloat16);
        // SAFETY: the caller's promise. The tensors' types were checked when the scheme was chosen.
        unsafe {
            match self.scheme {
                Scheme::Master => either!(is_bfloat16, E in [bf16, f16] => {
                    let (mut first, mut second) = (room(), room());
                    let (parameter, master) = (own.read(&mut first), companion.read(&mut second));
                    rounding::take_outside_writes::<E>(parameter, master, values);
                }),
                Scheme::Remainder => vectorized(
                    #[inline(always)]
                    || rounding::join(own.read(&mut room()), companion.read(&mut room()), values),
                ),
                Scheme::Random(_) => either!(is_bfloat16, E in [bf16, f16] => {
                    convert::<E, f32>(own.read(&mut room()), values);
                }),
                Scheme::Blocks(scales, _) => either!(self.dtype == Dtype::Int8, C in [i8, u8] => {
                    self.decode_blocks::<C>(scales, values);
                }),
            }
        }
    }

    /// It may change `values`.
    ///
    /// # Safety
    /// As for [`Run::decode`], and nothing else may read the lines. Writable blocks must be whole.
    pub unsafe fn encode(&self, values: &mut [f32]) {
        let (Self { own, companion, .. }, is_bfloat16) = (self, self.dtype == Dtype::BFloat16);
        // SAFETY: as in `decode`.
        unsafe {
            match self.scheme {
                Scheme::Master => either!(is_bfloat16, E in [bf16, f16] => {
                    companion.write(#[inline(always)] |master| master.copy_from_slice(values));
                    own.write::<E>(#[inline(always)] |parameter| convert(values, parameter));
                }),
                Scheme::Remainder => vectorized(
                    #[inline(always)]
                    || self.split(values),
                ),
                Scheme::Random(noise) => either!(is_bfloat16, E in [bf16, f16] => {
                    self.round_at_random::<E>(*noise, values);
                }),
                Scheme::Blocks(scales, Some(noise)) => {
                    either!(self.dtype == Dtype::Int8, C in [i8, u8] => {
                        self.encode_blocks::<C>(scales, *noise, values);
                    })
                }
                Scheme::Blocks(_, None) => {}
            }
        }
    }

    /// # Safety
    /// As for [`Run::encode`].
    #[inline(always)]
    unsafe fn split(&self, values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.own.write(
                #[inline(always)]
                |high| {
                    self.companion.write(
                        #[inline(always)]
                        |low| rounding::split(values, high, low),
                    );
                },
            );
        }
    }

    /// # Safety
    /// As for [`Run::encode`].
    #[inline(always)]
    unsafe fn round_at_random<E: Element>(&self, noise: Noise, values: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.own.write::<E>(
                #[inline(always)]
                |rounded| {
                    for (position, part) in self.companion.consecutive() {
                        let (values, rounded) = (&mut values[part.clone()], &mut rounded[part]);
                        rounding::round_at_random(values, noise.skip(position), rounded);
                    }
                },
            );
        }
    }

    /// # Safety
    /// As for [`Run::decode`].
    #[inline(always)]
    unsafe fn decode_blocks<C: Code>(&self, scales: &Scales<'_>, values: &mut [f32]) {
        let (mut first, mut second) = (room(), room());
        // SAFETY: the caller's promise.
        let codes = unsafe { self.own.read::<C>(&mut first) };
        for (position, all) in self.companion.consecutive() {
            for (part, skipped, scales) in scales.parts(position, all) {
                // SAFETY: scales are written only with their blocks.
                let scales = unsafe { scales.read(&mut second) };
                blocks::decode(&codes[part.clone()], scales, skipped, &mut values[part]);
            }
        }
    }

    /// # Safety
    /// As for [`Run::encode`].
    #[inline(always)]
    unsafe fn encode_blocks<C: Code>(&self, scales: &Scales<'_>, noise: Noise, values: &[f32]) {
        let position = self.companion.offset(0);
        // SAFETY: the caller's promise. Whoever has a whole block has its scale.
        unsafe {
            self.own.write::<C>(
                #[inline(always)]
                |codes| {
                    for (part, skipped, scales) in scales.parts(position, 0..values.len()) {
                        assert_eq!(skipped, 0);
                        let noise = noise.skip(position + part.start);
                        let (values, codes) = (&values[part.clone()], &mut codes[part]);
                        scales.write(
                            #[inline(always)]
                            |scales| blocks::encode(values, noise, codes, scales),
                        );
                    }
                },
            );
        }
    }
}
