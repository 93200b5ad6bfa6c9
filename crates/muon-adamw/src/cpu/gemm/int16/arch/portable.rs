//! The vector operations in plain Rust: the definition that the others are tested against.

use std::array::from_fn;

use super::Vector;

/// Takes the tiles of the VNNI sets, so that any CPU can test those loops.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Portable<const LANES: usize>;

fn halves(lane: i32) -> [i32; 2] {
    [i32::from(lane as i16), lane >> 16]
}

fn join(low: i32, high: i32) -> i32 {
    low & 0xffff | high << 16
}

impl<const N: usize> Vector for Portable<N> {
    const LANES: usize = N;
    const MR: usize = if N == 16 { 8 } else { 6 };
    type Float = [f32; N];
    type Int = [i32; N];

    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }
    fn add(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] + b[i])
    }
    fn mul(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i])
    }
    fn div(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] / b[i])
    }
    fn max(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }
    fn max_magnitude(self, largest: [f32; N], a: [f32; N]) -> [f32; N] {
        self.max(largest, a.map(f32::abs))
    }
    fn sqrt(self, a: [f32; N]) -> [f32; N] {
        a.map(f32::sqrt)
    }
    fn mul_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }
    fn splat_int(self, value: i32) -> [i32; N] {
        [value; N]
    }
    fn to_float(self, a: [i32; N]) -> [f32; N] {
        a.map(|lane| lane as f32)
    }
    fn add_int(self, a: [i32; N], b: [i32; N]) -> [i32; N] {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }
    fn sub_int(self, a: [i32; N], b: [i32; N]) -> [i32; N] {
        from_fn(|i| a[i].wrapping_sub(b[i]))
    }
    fn add_pairs(self, a: [i32; N], b: [i32; N]) -> [i32; N] {
        from_fn(|i| {
            let ([a0, a1], [b0, b1]) = (halves(a[i]), halves(b[i]));
            join(a0 + b0, a1 + b1)
        })
    }
    fn pair(self, first: [i32; N], second: [i32; N]) -> [i32; N] {
        from_fn(|i| join(first[i], second[i]))
    }
    fn dot(self, sum: [i32; N], a: [i32; N], b: [i32; N]) -> [i32; N] {
        from_fn(|i| {
            let ([a0, a1], [b0, b1]) = (halves(a[i]), halves(b[i]));
            sum[i].wrapping_add(a0 * b0).wrapping_add(a1 * b1)
        })
    }

    unsafe fn transpose(self, source: *const f32, stride: usize, target: *mut f32) {
        for position in 0..256 {
            // SAFETY: both elements are within their squares.
            unsafe {
                target
                    .add(position)
                    .write(source.add(position % 16 * stride + position / 16).read())
            };
        }
    }
}
