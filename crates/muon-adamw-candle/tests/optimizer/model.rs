//! A model with every kind of variable, and seeded gradients for it.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use muon_adamw::options::Backend;
use muon_adamw_candle::{Config, MuonAdamW, Options, Parts, Role, WeightLayout};

pub const BACKENDS: [Backend; 2] = [Backend::Native, Backend::Torch];
pub const SHAPES: [(&str, &[usize]); 11] = [
    ("bias", &[7]),
    ("conv", &[6, 2, 3, 3]),
    ("embed", &[10, 6]),
    ("empty", &[0]),
    ("experts", &[2, 7, 12]),
    ("hidden.0", &[8, 20]),
    ("hidden.1", &[8, 20]),
    ("hidden.tall", &[20, 8]),
    ("qkv.0", &[18, 9]),
    ("qkv.1", &[18, 9]),
    ("scalar", &[]),
];

/// Seeded values in [−1, 1), which candle's CPU generator does not offer.
pub fn noise(shape: &[usize], seed: usize) -> Result<Tensor> {
    let value = |at| ((at * at + 977 * seed) as f64).sin().mul_add(1e4, 2e4).rem_euclid(2.0) - 1.0;
    let values: Vec<f64> = (1..=shape.iter().product()).map(value).collect();
    Tensor::from_vec(values, shape, &Device::Cpu)
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

pub struct Model {
    pub varmap: VarMap,
    pub vars: Vec<Var>,
}

impl Model {
    pub fn new(shapes: &[(&str, &[usize])], dtype: DType) -> Result<Self> {
        let (varmap, mut vars) = (VarMap::new(), Vec::new());
        for (seed, (name, shape)) in shapes.iter().enumerate() {
            vars.push(Var::from_tensor(&noise(shape, seed)?.to_dtype(dtype)?)?);
            varmap.data().lock().unwrap().insert(name.to_string(), vars[seed].clone());
        }
        Ok(Self { varmap, vars })
    }

    pub fn config(&self, ns_backend: Backend, options: &Options) -> Config {
        let experts = WeightLayout::fused(Parts::Interleaved(vec![2, 1]));
        Config::new(&self.varmap, Options { ns_backend, lr: 0.02, ..options.clone() })
            .role("embed", Role::Embedding)
            .role("hidden.*", Role::Hidden)
            .hidden("conv", WeightLayout::convolution(1))
            .hidden("experts", WeightLayout { transposed: true, ..experts })
            .hidden("qkv.?", WeightLayout::fused(Parts::Sizes(vec![8, 5, 5])))
            .adamw_lr(0.005)
    }

    pub fn optimizer(&self, backend: Backend, options: &Options) -> Result<MuonAdamW> {
        MuonAdamW::new(self.varmap.all_vars(), self.config(backend, options))
    }

    /// A quarter are missing, and matrices have transposed storage with an offset.
    pub fn gradients(&self, step: usize) -> Result<GradStore> {
        let mut grads = GradStore::default();
        for (at, var) in self.vars.iter().enumerate().filter(|(at, _)| (at + step) % 4 != 3) {
            let draw = |shape: &[usize]| noise(shape, 100 * step + 50 + at)?.to_dtype(var.dtype());
            let gradient = match *var.dims() {
                [rows, columns] => draw(&[columns + 1, rows])?.narrow(0, 1, columns)?.t()?,
                _ => draw(var.dims())?,
            };
            grads.insert(var, gradient);
        }
        Ok(grads)
    }

    pub fn train(&self, optimizer: &mut MuonAdamW, steps: std::ops::Range<usize>) -> Result<()> {
        steps.into_iter().try_for_each(|step| optimizer.step(&self.gradients(step)?))
    }

    pub fn values(&self) -> Vec<Vec<f64>> {
        self.vars.iter().map(|var| values(var)).collect()
    }
}

pub fn distance(first: &[Vec<f64>], second: &[Vec<f64>]) -> f64 {
    let pairs = first.iter().flatten().zip(second.iter().flatten());
    pairs.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}
