//! The options that are chosen by name.

use super::choice;

choice! {
    /// Which side of the optimizer updates a group.
    Algorithm {
        /// Orthogonalised momentum, for hidden matrices.
        Muon = "muon",
        /// Adam with decoupled weight decay, for everything else.
        AdamW = "adamw",
    }
}

choice! {
    /// An element type. Only state has integers. As `ns_dtype` it is the least precision that is accepted.
    #[repr(usize)] // Leaves no padding in a view, which a step copies by the thousand.
    Dtype {
        /// The codes of a first moment.
        Int8 = "int8",
        /// The codes of a second moment.
        UInt8 = "uint8",
        /// The remainder of a master weight.
        Int16 = "int16",
        /// A counter.
        Int32 = "int32",
        /// 8 bits of precision.
        BFloat16 = "bfloat16",
        /// 11 bits of precision.
        Float16 = "float16",
        /// 24 bits of precision.
        Float32 = "float32",
        /// 53 bits of precision.
        Float64 = "float64",
    }
}

impl Dtype {
    /// The types that weights and gradients can have.
    pub const FLOATS: &[Self] = &[Self::BFloat16, Self::Float16, Self::Float32, Self::Float64];

    /// Whether it is one of the [`Self::FLOATS`].
    pub fn is_float(self) -> bool {
        self >= Self::BFloat16
    }

    /// Whether it is bfloat16 or float16.
    pub fn is_half(self) -> bool {
        matches!(self, Self::BFloat16 | Self::Float16)
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Int8 | Self::UInt8 => 1,
            Self::Int16 | Self::BFloat16 | Self::Float16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Float64 => 8,
        }
    }

    /// The type that elements of this type are computed in.
    pub fn widened(self) -> Self {
        self.max(Self::Float32)
    }
}

choice! {
    /// What runs Newton-Schulz.
    Backend {
        /// The fastest back end that is right for the device.
        Auto = "auto",
        /// This crate's kernels.
        Native = "native",
        /// This crate's recipe, as the framework's operations.
        Torch = "torch",
        /// The definition, operation by operation, in `ns_dtype`.
        Plain = "plain",
    }
}

choice! {
    /// What takes a matrix's singular values towards 1. Each method is an update of its own.
    Method {
        /// Newton-Schulz steps of degree five, as in Keller Jordan's Muon.
        Quintic = "quintic",
        /// One dynamically weighted Halley step (Nakatsukasa, Bai and Gygi).
        Halley = "halley",
        /// Zolotarev's function of type (5, 4) (Nakatsukasa and Freund).
        Zolotarev = "zolotarev",
    }
}

choice! {
    /// How an orthogonalised matrix is scaled for its shape.
    LrScale {
        /// 0.2·√max(rows, columns), so Muon can use AdamW's learning rate (Liu et al., Moonlight).
        MatchRmsAdamW = "match_rms_adamw",
        /// √max(1, rows / columns), as in Keller Jordan's Muon.
        Original = "original",
        /// √(rows / columns).
        Spectral = "spectral",
        /// None for the shape: each matrix gets about the descent that AdamW would make on it.
        GraftAdamW = "graft_adamw",
        /// No scaling.
        None = "none",
    }
}

impl LrScale {
    /// The factor for a matrix of `rows` outputs and `columns` inputs.
    pub fn factor(self, rows: usize, columns: usize) -> f64 {
        let aspect = rows as f64 / columns as f64;
        match self {
            Self::MatchRmsAdamW => 0.2 * (rows.max(columns) as f64).sqrt(),
            Self::Original => aspect.max(1.0).sqrt(),
            Self::Spectral => aspect.sqrt(),
            Self::GraftAdamW | Self::None => 1.0,
        }
    }
}
