//! How moments and the small updates of half-precision parameters are stored.

use super::{Options, Setting, Value, choice};

choice! {
    /// What the moments are stored in. [`crate::state::moment_dtype`] has the exceptions.
    StateDtype {
        /// 4 bytes, as by default.
        Float32 = "float32",
        /// 2 bytes, rounded at random.
        BFloat16 = "bfloat16",
        /// 1 byte, rounded at random, and a scale for each block.
        Int8 = "int8",
        /// `Int8` for bfloat16 parameters, `BFloat16` for float16 ones, and `Float32` for others.
        Auto = "auto",
    }
}

choice! {
    /// What takes the place of a float32 copy of a half-precision parameter.
    CompactMaster {
        /// 16 more bits, which restore the float32 value of a bfloat16 parameter (FlashOptim).
        Remainder = "remainder",
        /// Nothing: each step rounds at random, without bias.
        Stochastic = "stochastic",
        /// `Remainder` for bfloat16 parameters, and `Stochastic` for float16 ones.
        Auto = "auto",
    }
}

/// Untyped settings hold `master_weights` and `compact_master` in one entry of this name.
pub(super) const MASTER_WEIGHTS: &str = "master_weights";

impl Options {
    /// Whether half-precision parameters can be trained.
    pub fn keeps_small_updates(&self) -> bool {
        self.master_weights || self.compact_master.is_some()
    }

    pub(super) fn compact_master_setting(&self, name: &str) -> Option<Value> {
        self.compact_master.filter(|_| name == MASTER_WEIGHTS).map(|kind| kind.to_value())
    }
}
