//! Pads X with zeros to whole panels, and undoes that where it moves the rows.

use super::PANEL;
use crate::cpu::gemm::Workspace;

/// Calls `body` on the padded X.
pub(super) fn with_padding(x: &mut Workspace<'_, f32>, body: impl FnOnce(&mut Workspace<'_, f32>)) {
    let Workspace { rows, columns, ld, .. } = *x;
    let is_short = columns < PANEL;
    if is_short {
        // Rows as short as a LoRA factor's lie end to end. Moving them apart starts from the last,
        // so that none is overwritten before it has moved.
        let kept: [u32; PANEL] = std::array::from_fn(|at| if at < columns { !0 } else { 0 });
        for row in (0..rows).rev() {
            let source = &x.data[row * columns..][..PANEL];
            let moved: [f32; PANEL] =
                std::array::from_fn(|at| f32::from_bits(source[at].to_bits() & kept[at]));
            x.data[row * PANEL..][..PANEL].copy_from_slice(&moved);
        }
        x.ld = PANEL;
    } else if !columns.is_multiple_of(PANEL) {
        let padding = columns..columns.next_multiple_of(PANEL);
        x.data.chunks_mut(ld).take(rows).for_each(|row| row[padding.clone()].fill(0.0));
    }
    x.data[rows * x.ld..rows.next_multiple_of(PANEL) * x.ld].fill(0.0);

    body(x);

    if is_short {
        // Each row overwrites the padding of the one before.
        (0..rows).for_each(|row| x.data.copy_within(row * PANEL..(row + 1) * PANEL, row * columns));
        x.ld = ld;
    }
}
