//! A weight or a moment, in whichever storage its state has. The tensors that are given decide
//! that, and not their size: a shard is stored as its whole parameter is.

use std::ops::Deref;

use super::encoded::{Encoding, Scales, Scheme};
use super::{Operand, Order, Strided, StridedMut};
use crate::cpu::codec::{Noise, Stream};
use crate::geometry::Matrix;
use crate::options::{CompactMaster, Dtype, Options};
use crate::state::{self, MASTER, Moment, REMAINDER, ROUNDING_COUNTER};
use crate::tensor::ViewMut;
use crate::{Error, Result};

/// A tensor that kernels read and write in `f32` or `f64`.
#[derive(Debug)]
pub(in crate::cpu) struct Stored<'a> {
    own: Operand<ViewMut<'a>>,
    /// None or one. A `Box` would abort if it could not be allocated.
    encoding: Vec<Encoding<'a>>,
}

impl<'a> Stored<'a> {
    #[inline(always)]
    pub fn plain(own: Operand<ViewMut<'a>>) -> Self {
        Self { own, encoding: Vec::new() }
    }

    /// Some of the rows, which must exist.
    #[inline(always)]
    pub fn matrix(&self, matrix: Matrix, order: Order) -> Strided<'_> {
        Strided { encoding: self.encoding.first(), ..self.own.matrix(matrix, order) }
    }

    #[inline(always)]
    pub fn whole_mut(&mut self) -> StridedMut<'_> {
        // SAFETY: the views are writable, and borrowed exclusively.
        unsafe { Strided { encoding: self.encoding.first(), ..self.own.whole() }.into_mut() }
    }
}

impl<'a> Deref for Stored<'a> {
    type Target = Operand<ViewMut<'a>>;

    fn deref(&self) -> &Self::Target {
        &self.own
    }
}

/// The tensors of a [`Stored`], checked against their parameter but not yet arranged in rows.
pub(in crate::cpu) struct StoredViews<'a> {
    pub own: ViewMut<'a>,
    /// With the master weight or the remainder, if it has one.
    scheme: Option<(Scheme<'a>, Option<ViewMut<'a>>)>,
}

impl<'a> StoredViews<'a> {
    pub fn rounds_at_random(&self) -> bool {
        matches!(self.scheme, Some((_, None)))
    }

    /// The same moment for reading, if a pass of its own must update it. Blocks can straddle
    /// matrices, which different threads work on.
    ///
    /// # Safety
    /// The result and `self` must never be in use at once.
    #[inline(always)]
    pub unsafe fn reader(&self) -> Option<Self> {
        let Some((Scheme::Blocks(scales, _), _)) = &self.scheme else { return None };
        // SAFETY: the caller's promise.
        let (own, scales) = unsafe { (self.own.alias(), scales.alias()) };
        Some(Self { own, scheme: Some((Scheme::Blocks(scales, None), None)) })
    }

    /// `arrange` groups the axes of any tensor of the parameter's shape.
    #[inline(always)]
    pub fn arranged(
        self,
        arrange: impl Fn(ViewMut<'a>) -> Operand<ViewMut<'a>>,
    ) -> Result<Stored<'a>> {
        let mut encoding = Vec::new();
        if let Some((scheme, companion)) = self.scheme {
            // SAFETY: a scheme that has no companion of its own reads only its offsets.
            let positions = || unsafe { ViewMut::positions(&self.own.layout().shape()) };
            let bytes = size_of::<Encoding<'_>>();
            encoding.try_reserve_exact(1).map_err(|_| Error::OutOfMemory { bytes })?;
            encoding
                .push(Encoding { scheme, companion: arrange(companion.unwrap_or_else(positions)) });
        }
        Ok(Stored { own: arrange(self.own), encoding })
    }
}

/// What decides the random bits with which a parameter, or a part of one, is rounded in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// The parameter's [`ROUNDING_COUNTER`].
    pub counter: i32,
    /// The row-major position of the part's first element in the parameter.
    pub offset: usize,
}

/// The state of one parameter, or of a part of one, as a job takes it.
pub struct StateViews<F> {
    find: F,
    rounding: Option<Rounding>,
}

fn missing(name: &str) -> Error {
    Error::Tensor(format!("its state has no {name}, which its options need"))
}

impl<'a, F: FnMut(&str) -> Option<ViewMut<'a>>> StateViews<F> {
    /// `find` is asked at most once for each tensor of the [schema](state::schema) but the counters.
    #[inline(always)]
    pub fn new(find: F, rounding: Option<Rounding>) -> Self {
        Self { find, rounding }
    }

    #[inline(always)]
    pub(in crate::cpu) fn get(
        &mut self,
        name: &str,
        shape: &[usize],
        dtypes: &[Dtype],
    ) -> Result<ViewMut<'a>> {
        let view = (self.find)(name).ok_or_else(|| missing(name))?;
        view.expect(name, shape, dtypes).map(|()| view)
    }

    fn noise(&self, stream: Stream) -> Result<Noise> {
        let Rounding { counter, offset } =
            self.rounding.ok_or_else(|| missing(ROUNDING_COUNTER))?;
        Ok(Noise::new(counter, stream).skip(offset))
    }

    /// A parameter, with whatever keeps its small updates.
    #[inline(always)]
    pub(in crate::cpu) fn weight(
        &mut self,
        options: &Options,
        own: ViewMut<'a>,
    ) -> Result<StoredViews<'a>> {
        let scheme = match own.dtype() {
            Dtype::Float32 | Dtype::Float64 => None,
            _ => Some(self.master(options, &own)?),
        };
        Ok(StoredViews { own, scheme })
    }

    fn master(
        &mut self,
        options: &Options,
        parameter: &ViewMut<'a>,
    ) -> Result<(Scheme<'a>, Option<ViewMut<'a>>)> {
        let shape = parameter.layout().shape();
        parameter.expect("weight", &shape, &[Dtype::BFloat16, Dtype::Float16])?;
        let Some(compact) = options.compact_master else {
            return Ok((Scheme::Master, Some(self.get(MASTER, &shape, &[Dtype::Float32])?)));
        };
        match (self.find)(REMAINDER) {
            Some(remainder) => {
                parameter.expect("weight", &shape, &[Dtype::BFloat16])?;
                remainder.expect(REMAINDER, &shape, &[Dtype::Int16])?;
                Ok((Scheme::Remainder, Some(remainder)))
            }
            None if compact == CompactMaster::Remainder => Err(missing(REMAINDER)),
            None => Ok((Scheme::Random(self.noise(Stream::Weight)?), None)),
        }
    }

    /// A moment of a parameter that has this shape, and is computed in `dtype`.
    #[inline(always)]
    pub(in crate::cpu) fn moment(
        &mut self,
        options: &Options,
        (moment, stream): (&Moment, Stream),
        shape: &[usize],
        dtype: Dtype,
    ) -> Result<StoredViews<'a>> {
        if options.state_dtype.is_none() || dtype != Dtype::Float32 {
            return Ok(StoredViews { own: self.get(moment.name, shape, &[dtype])?, scheme: None });
        }
        let (own, scheme) = if let Some(codes) = (self.find)(moment.codes) {
            codes.expect(moment.codes, shape, &[moment.code_dtype])?;
            let scales = self.get(moment.scales, &state::scales_shape(shape), &[dtype])?;
            let scales = Scales::new(scales, state::block_rows(shape)[1]);
            (codes, Some(Scheme::Blocks(scales, Some(self.noise(stream)?))))
        } else {
            let own = self.get(moment.name, shape, &[dtype, Dtype::BFloat16])?;
            let noise = (own.dtype() != dtype).then(|| self.noise(stream)).transpose()?;
            (own, noise.map(Scheme::Random))
        };
        Ok(StoredViews { own, scheme: scheme.map(|scheme| (scheme, None)) })
    }
}
