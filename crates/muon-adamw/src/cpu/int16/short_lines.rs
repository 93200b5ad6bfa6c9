//! Pads lines that are shorter than a panel, such as those of a LoRA factor of rank 8, and strips
//! them again. Loading and storing can then take the whole matrix as one line.

use super::PANEL;
use crate::cpu::plane::{Extent, Plane};

/// Moves lines that lie end to end a panel's width apart, and zeroes the padding.
pub(super) fn spread(plane: Plane<'_, f32>) -> Plane<'_, f32> {
    let padded @ Extent { lines, length, .. } = Extent { stride: PANEL, ..plane.extent };
    // SAFETY: no task is running.
    let values = unsafe { plane.data.get_mut(0..padded.elements()) };
    let kept: [u32; PANEL] = std::array::from_fn(|place| if place < length { !0 } else { 0 });
    // From the end, so that no line is overwritten before it has moved.
    for line in (0..lines).rev() {
        let source = &values[line * length..][..PANEL];
        let moved: [f32; PANEL] =
            std::array::from_fn(|at| f32::from_bits(source[at].to_bits() & kept[at]));
        values[line * PANEL..][..PANEL].copy_from_slice(&moved);
    }
    values[lines * PANEL..].fill(0.0);
    Plane { extent: padded, ..plane }
}

/// Undoes [`spread`]. Each line overwrites the padding of the one before.
pub(super) fn squeeze(plane: Plane<'_, f32>) {
    let Extent { lines, length, .. } = plane.extent;
    // SAFETY: no task is running.
    let values = unsafe { plane.data.get_mut(0..plane.extent.elements()) };
    for line in 0..lines {
        values.copy_within(line * PANEL..(line + 1) * PANEL, line * length);
    }
}
