//! Newton-Schulz coefficient tables.

use super::{Method, Setting, Value};

/// (a, b, c) of one step, which maps a singular value x to ax + bx³ + cx⁵.
pub type Triple = [f64; 3];

pub(super) const DEFAULT_STEPS: usize = 5;

const JORDAN: Triple = [3.4445, -4.7750, 2.0315];
const POLAR_EXPRESS: [Triple; 5] = [
    [8.156554524902461, -22.48329292557795, 15.878769915207462],
    [4.042929935166739, -2.808917465908714, 0.5000178451051316],
    [3.8916678022926607, -2.772484153217685, 0.5060648178503393],
    [3.285753657755655, -2.3681294933425376, 0.46449024233003106],
    [2.3465413258596377, -1.7097828382687081, 0.42323551169305323],
];
const YOU: [Triple; 5] = [
    [4.0848, -6.8946, 2.9270],
    [3.9505, -6.3029, 2.6377],
    [3.7418, -5.5913, 2.3037],
    [2.8769, -3.1427, 1.2046],
    [2.8366, -3.0525, 1.2012],
];
const CUBIC5: [Triple; 5] = [
    [3.3656576, -3.3420992, 0.0],
    [2.5744352, -1.4957376, 0.0],
    [2.5368962, -1.4312570, 0.0],
    [2.4418906, -1.2764040, 0.0],
    [2.2230472, -0.9630650, 0.0],
];
/// Converges to 1.
const SETTLING: Triple = [2.0, -1.5, 0.5];
const NAMED: [(&str, Coefficients); 5] = [
    ("jordan", Coefficients::Jordan),
    ("polar_express", Coefficients::PolarExpress),
    ("you", Coefficients::You),
    ("cubic5", Coefficients::Cubic5),
    ("deepseek_v4", Coefficients::DeepSeekV4),
];

/// Polar Express, the boldest table in use, takes singular values up to 2 on its way.
const LARGEST_SINGULAR_VALUE: f64 = 2.5;

/// The coefficients of the iteration.
#[derive(Clone, Debug, PartialEq)]
pub enum Coefficients {
    /// Keller Jordan's triple, at every step.
    Jordan,
    /// The five steps of Polar Express (Amsel et al.).
    PolarExpress,
    /// Jiacheng You's five steps.
    You,
    /// Five cubic steps (arXiv 2606.00371), which take one product less each.
    Cubic5,
    /// DeepSeek-V4's ten steps: eight of Keller Jordan's, and two that converge to 1.
    DeepSeekV4,
    /// One triple, at every step.
    Repeated(Triple),
    /// A triple for each step.
    Table(Vec<Triple>),
}

impl Coefficients {
    /// The triple of each step. Only a repeated triple depends on `steps`.
    pub fn table(&self, steps: usize) -> Vec<Triple> {
        match self {
            Self::Jordan => vec![JORDAN; steps],
            Self::PolarExpress => POLAR_EXPRESS.to_vec(),
            Self::You => YOU.to_vec(),
            Self::Cubic5 => CUBIC5.to_vec(),
            Self::DeepSeekV4 => [&[JORDAN; 8][..], &[SETTLING; 2]].concat(),
            Self::Repeated(triple) => vec![*triple; steps],
            Self::Table(triples) => triples.clone(),
        }
    }

    /// The input is divided by this many times its norm, plus `ns_eps`.
    pub fn norm_margin(&self) -> f64 {
        if *self == Self::PolarExpress { 1.02 } else { 1.0 }
    }

    /// Why these coefficients cannot run for `steps` steps under this method, if they cannot.
    pub(super) fn fault(&self, method: Method, steps: usize) -> Option<String> {
        if method != Method::Quintic {
            let given = match self {
                Self::Jordan if steps == DEFAULT_STEPS => return None,
                Self::Jordan => format!("ns_steps={steps}"),
                _ => format!("ns_coefficients={}", self.to_value()),
            };
            return Some(format!(
                "{given} does not apply to ns_method={}, which is one fixed step; leave it out, \
                 or use ns_method='quintic'",
                method.to_value()
            ));
        }
        let (table, is_named) =
            (self.table(steps), !matches!(self, Self::Repeated(_) | Self::Table(_)));
        let problem = if table.len() != steps && !(is_named && steps == DEFAULT_STEPS) {
            let length = table.len();
            format!("has {length} steps but ns_steps={steps}; set ns_steps={length}")
        } else if !is_named {
            let (start, value) = escape(&table)?;
            format!(
                "diverges on [0, 1]: it takes a singular value of {start:.3} to {value:.3e}; \
                 use coefficients that stay within {LARGEST_SINGULAR_VALUE}"
            )
        } else {
            return None;
        };
        Some(format!("ns_coefficients={} {problem}", self.to_value()))
    }
}

/// A singular value in [0, 1] that the table throws out of bounds, and where it lands.
fn escape(table: &[Triple]) -> Option<(f64, f64)> {
    const SAMPLES: u32 = 1024;
    (1..=SAMPLES).rev().find_map(|sample| {
        let start = (f64::from(sample) / f64::from(SAMPLES)).powi(2);
        let mut x = start;
        table.iter().find_map(|[a, b, c]| {
            x *= a + x * x * (b + c * x * x);
            (x.is_nan() || x.abs() > LARGEST_SINGULAR_VALUE).then_some((start, x))
        })
    })
}

impl Setting for Coefficients {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Text(text) = value {
            return NAMED.into_iter().find(|(name, _)| name == text).map(|(_, named)| named);
        }
        Triple::from_value(value)
            .map(Self::Repeated)
            .or_else(|| Vec::from_value(value).filter(|rows| !rows.is_empty()).map(Self::Table))
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Repeated(triple) => triple.to_value(),
            Self::Table(triples) => triples.to_value(),
            _ => NAMED
                .iter()
                .find(|(_, named)| named == self)
                .map_or(Value::None, |(name, _)| Value::Text((*name).into())),
        }
    }
}
