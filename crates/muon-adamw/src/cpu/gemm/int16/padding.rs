//! Pads X with zeros to whole panels.

use super::PANEL;
use crate::cpu::gemm::Workspace;

/// Rows as short as a LoRA factor's lie end to end until they are padded.
pub(super) fn moves_rows(x: &Workspace<'_, f32>) -> bool {
    x.ld < PANEL
}

pub(super) fn pad(x: &mut Workspace<'_, f32>) {
    let Workspace { rows, columns, ld, .. } = *x;
    if moves_rows(x) {
        // It starts from the last row, so that none is overwritten before it has moved.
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
}

/// Puts rows that [`pad`] has moved end to end again. Each overwrites the padding of the one before.
pub(super) fn close_up(x: &mut Workspace<'_, f32>) {
    for row in 0..x.rows {
        x.data.copy_within(row * PANEL..(row + 1) * PANEL, row * x.columns);
    }
    x.ld = x.columns;
}
