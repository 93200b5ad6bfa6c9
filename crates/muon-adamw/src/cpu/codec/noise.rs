//! The random bits of stochastic rounding: a hash of the parameter's counter, the tensor and the
//! element's row-major position. It keeps no state, so threads and resumes cannot change it.

const GOLDEN: i32 = 0x9E37_79B1_u32 as i32;

/// Which tensor of a parameter is rounded. Each has its own multiplier.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Stream {
    Weight = 0x2C1B_3C6D,
    FirstMoment = 0x297A_2D39,
    SecondMoment = 0x7FEB_352D,
    LargestMoment = 0x846C_A68B,
}

/// Random bits for consecutive elements.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    key: i32,
    multiplier: i32,
}

#[inline(always)]
fn mix(value: i32, multiplier: u32) -> i32 {
    (value ^ (value >> 15)).wrapping_mul(multiplier as i32)
}

impl Noise {
    pub fn new(counter: i32, stream: Stream) -> Self {
        let key = mix(mix(counter.wrapping_mul(GOLDEN), 0x85EB_CA6B), 0xC2B2_AE35);
        Self { key, multiplier: stream as i32 }
    }

    /// The noise of the elements from this position on.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { key: self.key.wrapping_add((count as i32).wrapping_mul(GOLDEN)), ..self }
    }

    /// 16 bits for the next element.
    #[inline(always)]
    pub fn draw(&mut self) -> u32 {
        let bits = mix(self.key, self.multiplier as u32) as u32 >> 16;
        *self = self.skip(1);
        bits
    }
}
