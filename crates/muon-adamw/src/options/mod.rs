//! The options of a parameter group: defaults, ranges and messages.

mod choices;
mod coefficients;
mod names;
mod storage;
mod value;

pub use choices::{Algorithm, Backend, Dtype, LrScale, Method};
use coefficients::DEFAULT_STEPS;
pub use coefficients::{Coefficients, Triple};
pub use names::mistaken_name;
pub use storage::{CompactMaster, StateDtype};
pub(crate) use value::{Setting, choice};
pub use value::{Settings, Value};

use self::storage::MASTER_WEIGHTS;
use crate::{Error, Result};

/// Declares [`Options`]. A row is `name: type = default, what is accepted, range check;`.
macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr, $accepted:expr, $check:expr;)+) => {
        /// The options of one parameter group. Each side ignores those of the other.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Options {
            $($(#[$doc])* pub $name: $type,)+
            /// Train half-precision parameters without float32 copies. It overrides
            /// `master_weights`, and is that option's value in untyped settings.
            pub compact_master: Option<CompactMaster>,
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($name: $default,)+ compact_master: None }
            }
        }

        impl Options {
            /// The name of every option.
            pub const NAMES: &[&str] = &[$(stringify!($name)),+];

            /// Every option, untyped.
            pub fn settings(&self) -> Settings {
                Self::NAMES.iter().filter_map(|&name| Some((name.into(), self.get(name)?))).collect()
            }

            /// One option, untyped.
            pub fn get(&self, name: &str) -> Option<Value> {
                self.compact_master_setting(name).or_else(|| match name {
                    $(stringify!($name) => Some(self.$name.to_value()),)+
                    _ => None,
                })
            }

            fn set(&mut self, name: &str, value: &Value, faults: &mut Vec<String>) {
                match name {
                    MASTER_WEIGHTS if CompactMaster::from_value(value).is_some() => {
                        self.compact_master = CompactMaster::from_value(value);
                    }
                    $(stringify!($name) => match Setting::from_value(value) {
                        Some(typed) => self.$name = typed,
                        None => faults.push(refusal(name, value, $accepted)),
                    },)+
                    _ => {}
                }
            }

            fn check_ranges(&self, faults: &mut Vec<String>) {
                $(let in_range: fn(&$type) -> bool = $check;
                if !in_range(&self.$name) {
                    faults.push(refusal(stringify!($name), &self.$name.to_value(), $accepted));
                })+
            }
        }
    };
}

const FLAG: &str = "True or False";
const NOT_NEGATIVE: &str = "a finite number of at least 0";
const LIMIT: &str = "a positive integer, or None";

options! {
    /// The side that updates the group. Untyped settings must name it.
    algorithm: Algorithm = Algorithm::Muon, "'muon' or 'adamw'", any;
    /// The learning rate.
    lr: f64 = 3e-4, NOT_NEGATIVE, not_negative;
    /// Each step multiplies the weight by 1 − `lr`·`weight_decay`.
    weight_decay: f64 = 0.1, NOT_NEGATIVE, not_negative;
    /// Climb instead of descending.
    maximize: bool = false, FLAG, any;
    /// Train half-precision parameters through float32 copies.
    master_weights: bool = false, "True, False, 'remainder', 'stochastic' or 'auto'", any;
    /// Store the moments in bfloat16, or in 8 bits with a scale for each block.
    state_dtype: Option<StateDtype> = None, "None, float32, bfloat16, int8 or 'auto'", any;
    /// Keep the framework's step on the device, so that a graph can capture it.
    capturable: bool = false, FLAG, any;
    /// Muon: μ in M ← μM + G.
    momentum: f64 = 0.95, "a number in [0, 1)", fraction;
    /// Muon: orthogonalise G + μM instead of M.
    nesterov: bool = true, FLAG, any;
    /// Muon: the scale for a matrix's shape.
    lr_scale: LrScale = LrScale::MatchRmsAdamW,
        "'match_rms_adamw', 'original', 'spectral', 'graft_adamw' or 'none'", any;
    /// Muon: β₂ of NorMuon's row normalisation (Li et al.), or `None` for none.
    normuon_beta2: Option<f64> = None, "a number in [0, 1), or None",
        |beta| beta.iter().all(fraction);
    /// Muon: decay only elements that the update already shrinks (Chen et al.).
    cautious_decay: bool = false, FLAG, any;
    /// Muon: view each parameter as (…, rows, columns), a stack of independent matrices.
    muon_shape: Option<Vec<usize>> = None, "two or more positive integers, or None",
        |shape| positive_sizes(shape, 2);
    /// Muon: cut each matrix into independent blocks of this many rows.
    muon_split_sizes: Option<Vec<usize>> = None, "a sequence of positive integers, or None",
        |sizes| positive_sizes(sizes, 1);
    /// Muon: `muon_split_sizes` repeats down the rows, and like blocks form one matrix.
    muon_interleaved: bool = false, FLAG, any;
    /// Muon: storage is (…, in, out), so its last two axes are swapped before the view.
    muon_transposed: bool = false, FLAG, any;
    /// Newton-Schulz, or a rational function in its place.
    ns_method: Method = Method::Quintic, "'quintic', 'halley' or 'zolotarev'", any;
    /// The number of Newton-Schulz steps. A named table of another length brings its own.
    ns_steps: usize = DEFAULT_STEPS, "an integer from 1 to 100", |steps| (1..=100).contains(steps);
    /// Added to the norm that a matrix is divided by.
    ns_eps: f64 = 1e-7, NOT_NEGATIVE, not_negative;
    /// The least precision accepted for Newton-Schulz.
    ns_dtype: Dtype = Dtype::BFloat16, "bfloat16, float16, float32 or float64",
        |dtype| dtype.is_float();
    /// The coefficients of Newton-Schulz.
    ns_coefficients: Coefficients = Coefficients::Jordan,
        "'jordan', 'polar_express', 'you', 'cubic5', 'deepseek_v4', one (a, b, c) triple, or a \
         triple per step", any;
    /// What runs Newton-Schulz.
    ns_backend: Backend = Backend::Auto, "'auto', 'native', 'torch' or 'plain'", any;
    /// Compile the framework's operations on CUDA.
    ns_compile: bool = false, FLAG, any;
    /// Work on several parameters at once.
    ns_batched: bool = true, FLAG, any;
    /// The most parameters in flight.
    ns_batch_size: Option<usize> = None, LIMIT, |limit| *limit != Some(0);
    /// The most scratch bytes in flight. One parameter always fits.
    ns_batch_max_bytes: Option<usize> = None, LIMIT, |limit| *limit != Some(0);
    /// AdamW: the decay rates of its two moments. The graft uses the second.
    betas: [f64; 2] = [0.9, 0.95], "two numbers in [0, 1)", |betas| betas.iter().all(fraction);
    /// AdamW and the graft: added to the root of the second moment.
    eps: f64 = 1e-8, NOT_NEGATIVE, not_negative;
    /// AdamW: divide by the largest second moment so far.
    amsgrad: bool = false, FLAG, any;
}

fn any<T>(_: &T) -> bool {
    true
}

fn not_negative(number: &f64) -> bool {
    number.is_finite() && *number >= 0.0
}

fn fraction(number: &f64) -> bool {
    (0.0..1.0).contains(number)
}

fn positive_sizes(sizes: &Option<Vec<usize>>, fewest: usize) -> bool {
    sizes.iter().all(|sizes| sizes.len() >= fewest && !sizes.contains(&0))
}

fn refusal(name: &str, value: &Value, accepted: &str) -> String {
    format!("{name}={value} is invalid: use {accepted}")
}

impl Options {
    /// Reads and checks a group's entries, and reports every fault at once. Options that are
    /// absent take their defaults, and other entries are passed over.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let (mut options, mut faults) = (Self::default(), Vec::new());
        for (name, value) in settings {
            options.set(name, value, &mut faults);
        }
        if !settings.contains_key("algorithm") {
            faults.push("algorithm is missing: add algorithm='muon' or algorithm='adamw'".into());
        }
        options.check_after(faults).map(|()| options)
    }

    /// Checks that every option is in range, and reports every fault at once.
    pub fn check(&self) -> Result<()> {
        self.check_after(Vec::new())
    }

    fn check_after(&self, mut faults: Vec<String>) -> Result<()> {
        self.check_ranges(&mut faults);
        if faults.is_empty() && self.algorithm == Algorithm::Muon {
            faults.extend(self.ns_coefficients.fault(self.ns_method, self.ns_steps));
        }
        if faults.is_empty() { Ok(()) } else { Err(Error::Options(faults)) }
    }

    /// Whether Muon takes the size of its steps from AdamW.
    pub fn grafts(&self) -> bool {
        self.algorithm == Algorithm::Muon && self.lr_scale == LrScale::GraftAdamW
    }

    /// What Newton-Schulz adds to the norm. The graft damps small gradients by `eps` alone.
    pub fn norm_eps(&self) -> f64 {
        if self.grafts() { 0.0 } else { self.ns_eps }
    }

    /// The largest gradient element that cannot overflow the state of a parameter of this type.
    pub fn gradient_limit(&self, parameter: Dtype) -> f64 {
        let largest = if parameter == Dtype::Float64 { f64::MAX } else { f64::from(f32::MAX) };
        // Rounding may go up, and the reciprocal of a block's scale must stay a normal number.
        let is_compact = self.state_dtype.is_some_and(|dtype| dtype != StateDtype::Float32);
        let largest = if is_compact { largest / 4.0 } else { largest };
        // Summed momentum tends to G / (1 − μ). Half of the range is left for rounding.
        let summed = largest * (1.0 - self.momentum) / 2.0;
        let squared = largest.sqrt() * (1.0 - f64::from(f32::EPSILON));
        match self.algorithm {
            Algorithm::Muon if self.grafts() => summed.min(squared),
            Algorithm::Muon => summed,
            Algorithm::AdamW => squared,
        }
    }
}
