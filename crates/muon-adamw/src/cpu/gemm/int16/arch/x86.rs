//! The vector operations on x86.

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::Vector;

/// Zen 4 and Zen 5 have four vector ports, of which two multiply. Intel's have two for 512 bits.
static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: every x86-64 CPU has this leaf.
    #[allow(unused_unsafe)]
    let vendor = unsafe { __cpuid(0) };
    bytemuck::bytes_of(&[vendor.ebx, vendor.edx, vendor.ecx]) == b"AuthenticAMD"
});

/// Implements methods of [`Vector`] that are one expression of intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)+) => {
        $(#[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { $body }
        })+
    };
}

/// Declares an instruction set: its proof, its features, and the rest of its [`Vector`].
macro_rules! instruction_set {
    ($name:ident, [$($feature:tt),+], $($items:tt)+) => {
        #[derive(Clone, Copy, Debug)]
        pub(in crate::cpu) struct $name {
            /// Whether the CPU adds vectors on more ports than it multiplies them.
            #[allow(dead_code)]
            pub has_spare_adders: bool,
            _proof: (),
        }

        impl $name {
            pub(in crate::cpu) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then(|| Self {
                    has_spare_adders: *IS_AMD,
                    _proof: (),
                })
            }
        }

        impl Vector for $name {
            $($items)+

            #[inline(always)]
            fn enable<R>(self, body: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `self` proves that the CPU has the instructions.
                unsafe { enabled(body) }
            }
        }
    };
}

macro_rules! eight_lanes {
    () => {
        const LANES: usize = 8;
        type Float = __m256;
        type Int = __m256i;
        intrinsics! {
            fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
            fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
            fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
            fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
            fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
            fn max_magnitude(largest: __m256, a: __m256) -> __m256 =
                _mm256_max_ps(largest, _mm256_andnot_ps(_mm256_set1_ps(-0.0), a));
            fn sqrt(a: __m256) -> __m256 = _mm256_sqrt_ps(a);
            fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
            fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
            fn to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
            fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
            fn sub_int(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
            fn add_pairs(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
            fn pair(first: __m256i, second: __m256i) -> __m256i =
                _mm256_blend_epi16::<0b1010_1010>(first, _mm256_slli_epi32::<16>(second));
        }

        #[inline(always)]
        unsafe fn transpose(self, source: *const f32, stride: usize, target: *mut f32) {
            // SAFETY: `self` proves AVX, and the caller vouches for the squares.
            unsafe { transpose_256(source, stride, target) }
        }
    };
}

instruction_set! {
    Avx2, ["avx2", "fma"],
    // Of 16 registers, this leaves room for Winograd's form.
    const MR: usize = 4;
    const WINOGRAD_ROWS: u32 = 0b1111;
    // With one, the loop is bound by dispatch, and 4% slower wherever the linker misaligns it.
    const QUADS_PER_ROUND: usize = 2;
    eight_lanes!();
    intrinsics! {
        fn dot(sum: __m256i, a: __m256i, b: __m256i) -> __m256i =
            _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
    }
}

instruction_set! {
    AvxVnni, ["avx2", "fma", "avxvnni"],
    const MR: usize = 6;
    eight_lanes!();
    intrinsics! {
        fn dot(sum: __m256i, a: __m256i, b: __m256i) -> __m256i = dot_256(sum, a, b);
    }
}

instruction_set! {
    Avx512Vnni, ["avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"],
    const MR: usize = 8;
    // Five rows in eight keep the two multipliers and the two other ports equally busy.
    const WINOGRAD_ROWS: u32 = 0b0101_1011;
    const QUADS_PER_ROUND: usize = 2;
    const LANES: usize = 16;
    type Float = __m512;
    type Int = __m512i;
    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn max_magnitude(largest: __m512, a: __m512) -> __m512 =
            _mm512_range_ps::<0b1011>(largest, a);
        fn sqrt(a: __m512) -> __m512 = _mm512_sqrt_ps(a);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn sub_int(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn add_pairs(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        fn pair(first: __m512i, second: __m512i) -> __m512i =
            _mm512_mask_alignr_epi8::<14>(first, 0xCCCC_CCCC_CCCC_CCCC, second, second);
        fn dot(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = dot_512(sum, a, b);
    }

    #[inline(always)]
    fn uses_winograd(self) -> bool {
        self.has_spare_adders
    }

    #[inline(always)]
    unsafe fn transpose(self, source: *const f32, stride: usize, target: *mut f32) {
        // SAFETY: `self` proves AVX-512, and the caller vouches for the squares.
        unsafe { transpose_512(source, stride, target) }
    }
}

/// Declares `vpdpwssd` as a function. Given the intrinsic, LLVM splits half of a tile's into a
/// multiplication and an addition, to hide a latency that its independent sums hide already.
macro_rules! fused_dot {
    ($name:ident, $feature:literal, $vector:ty, $register:ident, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the feature is enabled, and the instruction touches only these registers.
            unsafe {
                asm!(
                    $instruction,
                    inout($register) sum, in($register) a, in($register) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

fused_dot!(dot_256, "avxvnni", __m256i, ymm_reg, "{{vex}} vpdpwssd {}, {}, {}");
fused_dot!(dot_512, "avx512vnni", __m512i, zmm_reg, "vpdpwssd {}, {}, {}");

/// Works on 8 rows × 4 columns at a time. Rows r and r + 4 share a register from the load on, so
/// that no shuffle crosses its halves.
#[inline(always)]
unsafe fn transpose_256(source: *const f32, stride: usize, target: *mut f32) {
    for row in [0, 8] {
        for column in [0, 4, 8, 12] {
            // SAFETY: all offsets are within the squares, and the caller has AVX.
            unsafe {
                let at = |r: usize| source.add((row + r) * stride + column);
                let (a, b) = (_mm256_loadu2_m128(at(4), at(0)), _mm256_loadu2_m128(at(5), at(1)));
                let (c, d) = (_mm256_loadu2_m128(at(6), at(2)), _mm256_loadu2_m128(at(7), at(3)));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let to = |r: usize| target.add((column + r) * 16 + row);
                _mm256_storeu_ps(to(0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(to(1), _mm256_shuffle_ps::<0xEE>(ab_low, cd_low));
                _mm256_storeu_ps(to(2), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(to(3), _mm256_shuffle_ps::<0xEE>(ab_high, cd_high));
            }
        }
    }
}

/// Works on 16 rows × 8 columns at a time. Rows r and r + 8 share a register from the load on.
#[inline(always)]
unsafe fn transpose_512(source: *const f32, stride: usize, target: *mut f32) {
    // SAFETY: all offsets are within the squares, and the caller has AVX-512.
    unsafe {
        let low = _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13);
        let high = _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15);
        for column in [0, 8] {
            let mut rows = [_mm512_setzero_ps(); 8];
            for (r, both) in rows.iter_mut().enumerate() {
                let upper = _mm256_loadu_ps(source.add(r * stride + column));
                let lower = _mm256_loadu_ps(source.add((r + 8) * stride + column));
                *both = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(upper), lower);
            }
            for [a, b, c, d] in rows.as_chunks_mut::<4>().0 {
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(*a, *b), _mm512_unpackhi_ps(*a, *b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(*c, *d), _mm512_unpackhi_ps(*c, *d));
                *a = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                *b = _mm512_shuffle_ps::<0xEE>(ab_low, cd_low);
                *c = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                *d = _mm512_shuffle_ps::<0xEE>(ab_high, cd_high);
            }
            for k in 0..4 {
                let (a, b) = (_mm512_castps_pd(rows[k]), _mm512_castps_pd(rows[k + 4]));
                let to = target.add((column + k) * 16);
                _mm512_storeu_pd(to.cast(), _mm512_permutex2var_pd(a, low, b));
                _mm512_storeu_pd(to.add(4 * 16).cast(), _mm512_permutex2var_pd(a, high, b));
            }
        }
    }
}
