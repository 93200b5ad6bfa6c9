//! Brings memory into the cache while the microkernel computes.
//!
//! The passes before and after the products only wait for memory, and the products leave it idle.
//! The requests are made inside the tile loop, because a burst between tiles blocks as a pass does.

use crate::cpu::access::Span;
use crate::cpu::real::prefetch_far;

const LINE: usize = 64;
/// What one [`Stream::step`] asks for.
const STEP: usize = 4 * LINE;
/// Rates are in bytes for this many multiplications.
const UNIT: usize = 1 << 16;
const MAX_SPANS: usize = 3;

/// A place in a span.
#[derive(Clone, Copy, Default)]
pub(super) struct Stream {
    /// Loses its rows one by one.
    span: Span,
    offset: usize,
}

impl Stream {
    #[inline(always)]
    pub fn step(&mut self) {
        let Self { span, offset } = self;
        if span.rows > 0 {
            (0..STEP).step_by(LINE).for_each(|line| prefetch_far(span.address + *offset + line));
            *offset += STEP;
            if *offset >= span.bytes {
                (span.address, span.rows, *offset) = (span.address + span.stride, span.rows - 1, 0);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Prefetcher {
    /// In reverse order. The last one is under way.
    streams: [Stream; MAX_SPANS],
    count: usize,
    rate: usize,
    /// The bytes that are due, times [`UNIT`].
    due: i64,
}

impl Prefetcher {
    /// Fetches the spans in order, spread over this many multiplications.
    pub fn new(spans: [Span; MAX_SPANS], multiplications: usize) -> Self {
        let (mut this, mut bytes) = (Self::default(), 0);
        for span in spans.into_iter().rev().filter(|span| span.rows > 0) {
            this.streams[this.count] = Stream { span, offset: 0 };
            this.count += 1;
            bytes += span.rows * span.bytes.next_multiple_of(STEP);
        }
        this.rate = bytes.div_ceil(multiplications.div_ceil(UNIT).max(1));
        this
    }

    /// The stream to step, if one is due, in work of so many multiplications with room for `steps`.
    #[inline(always)]
    pub fn due(&mut self, multiplications: usize, steps: usize) -> Option<&mut Stream> {
        self.count -= usize::from(self.streams[..self.count].last()?.span.rows == 0);
        self.due += multiplications as i64 * self.rate as i64;
        let stream = self.streams[..self.count].last_mut().filter(|_| self.due > 0)?;
        self.due -= (steps * STEP) as i64 * UNIT as i64;
        Some(stream)
    }
}
