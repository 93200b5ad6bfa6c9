//! Packing and the microkernel of every instruction set, against one naive product.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arch::{Portable, Vector};
use super::pack::{Packed, Square};
use super::*;
use crate::cpu::scratch::Buffer;

const ROWS: usize = 3 * PANEL;

/// X·Xᵀ of a row-major X whose depth is padded with zeros to `stride`.
fn gram<V: Vector>(v: V, x: &[f32], depth: usize, stride: usize) -> Vec<f32> {
    let mut lines = vec![[0; PANEL]; Packed::lines_for(ROWS, depth)];
    let packed = Packed { lines: Buffer::new(&mut lines), rows: ROWS, depth };
    let mut product = vec![0.0; ROWS * ROWS];
    // SAFETY: the squares lie within `x` and `product`, and `x` is only read.
    v.enable(|| unsafe {
        for block in 0..packed.blocks() {
            for panel in 0..packed.panels() {
                let start = |k| x.as_ptr().cast_mut().add((panel * stride + k) * PANEL);
                packed.pack(v, block, panel, |k| (Square { start: start(k), stride }, true));
            }
            for row in 0..packed.panels() {
                let output =
                    Square { start: product.as_mut_ptr().add(row * PANEL * ROWS), stride: ROWS };
                let panels = ((packed, row), (packed, 0..packed.panels()), block);
                let prefetcher = &mut prefetcher::Prefetcher::default();
                microkernel::multiply(v, panels, row == 0, 1.0, (output, PANEL), prefetcher);
            }
        }
    });
    product
}

/// Rows that press on the limits of the integers: dense, constant, spiked and zero.
fn element(row: usize, column: usize, noise: f32) -> f32 {
    match row % 6 {
        0 => 1.0,
        1 => -1.0,
        2 if column < 1 + row / 6 => 1e4,
        3 => 0.0,
        _ => noise * 10_f32.powi(row as i32 % 7 - 3),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 24, ..Default::default() })]
    #[test]
    fn every_instruction_set_gives_the_same_accurate_product(
        depth in 1_usize..600,
        noise in prop::collection::vec(-1_f32..1.0, 1009),
    ) {
        let stride = depth.next_multiple_of(PANEL);
        let value = |i: usize| if i % stride < depth { element(i / stride, i % stride, noise[i % 1009]) } else { 0.0 };
        let x: Vec<f32> = (0..ROWS * stride).map(value).collect();
        let rows: Vec<&[f32]> = x.chunks(stride).collect();
        let dot = |i: usize, j: usize| rows[i].iter().zip(rows[j]).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();

        let reference = gram(Portable::<8>, &x, depth, stride);
        for (position, &found) in reference.iter().enumerate() {
            let (i, j) = (position / ROWS, position % ROWS);
            prop_assert!((f64::from(found) - dot(i, j)).abs() <= 4e-4 * (dot(i, i) * dot(j, j)).sqrt());
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(mut other_vendor) = arch::Avx512Vnni::detect() {
            other_vendor.has_spare_adders ^= true;
            prop_assert_eq!(&gram(other_vendor, &x, depth, stride), &reference);
        }
        for kernel in InstructionSet::ALL.iter().filter_map(|set| set.kernel()) {
            let x = &x[..];
            prop_assert_eq!(&with_vector!(kernel, v => gram(v, x, depth, stride)), &reference, "{:?}", kernel);
        }
    }
}
