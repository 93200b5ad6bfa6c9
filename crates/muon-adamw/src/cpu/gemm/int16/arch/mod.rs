//! The vector operations that the int16 engine uses. An instruction set implements these and
//! nothing else.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(in crate::cpu) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(in crate::cpu) use x86::{Avx2, Avx512Vnni, AvxVnni};

/// A value proves that the CPU has the instructions. An `Int` lane is one `i32` or two `i16`s.
pub(super) trait Vector: Copy + Send + Sync {
    /// 8 or 16.
    const LANES: usize;
    /// The rows of the MR × NR tile of output that is kept in registers: 4, 6 or 8. NR is two vectors.
    const MR: usize;
    /// A bit for each row of a tile that may trade multiplications for additions; see `microkernel`.
    const WINOGRAD_ROWS: u32 = 0;
    /// How many times four columns the microkernel takes between two branches: 1 or 2.
    const QUADS_PER_ROUND: usize = 1;
    type Float: bytemuck::Pod;
    type Int: bytemuck::Pod;

    /// Runs `body`, which must be `#[inline(always)]`, compiled for these instructions.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    /// Whether that trade pays on this CPU.
    #[inline(always)]
    fn uses_winograd(self) -> bool {
        Self::WINOGRAD_ROWS != 0
    }

    fn splat(self, value: f32) -> Self::Float;
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// The larger of `largest`, which is not negative, and the magnitude of `a`.
    fn max_magnitude(self, largest: Self::Float, a: Self::Float) -> Self::Float;
    fn sqrt(self, a: Self::Float) -> Self::Float;
    /// a·b + c, rounded once.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;

    fn splat_int(self, value: i32) -> Self::Int;
    fn to_float(self, a: Self::Int) -> Self::Float;
    /// Wrapping, as `i32`s.
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping, as `i32`s.
    fn sub_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping, as `i16`s.
    fn add_pairs(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The low halves of the lanes of `first` and `second`, as pairs of `i16`s.
    fn pair(self, first: Self::Int, second: Self::Int) -> Self::Int;
    /// sum + a₀·b₀ + a₁·b₁ in each lane, wrapping.
    fn dot(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;

    /// Writes the transpose of a 16×16 square with rows `stride` apart to a contiguous `target`.
    ///
    /// # Safety
    /// Both squares must be valid, and must not overlap.
    unsafe fn transpose(self, source: *const f32, stride: usize, target: *mut f32);
}

/// A `for` loop with a constant end, written out. The compiler's own unrolling gives up on bodies
/// of this size, and arrays of vectors would then live in memory.
macro_rules! unrolled {
    ($index:ident in 0..$end:expr, of [$($value:literal)+] => $body:block) => {
        $(if const { $value < $end } {
            let $index: usize = $value;
            $body
        })+
    };
}
pub(super) use unrolled;

/// Reads a vector.
///
/// # Safety
/// `source` must be valid for a whole `V`.
#[inline(always)]
pub(super) unsafe fn load<V, E>(source: *const E) -> V {
    // SAFETY: the caller's promise.
    unsafe { source.cast::<V>().read_unaligned() }
}

/// Writes a vector.
///
/// # Safety
/// `target` must be valid for a whole `V`.
#[inline(always)]
pub(super) unsafe fn store<V, E>(target: *mut E, vector: V) {
    // SAFETY: the caller's promise.
    unsafe { target.cast::<V>().write_unaligned(vector) }
}
