//! Steps given weights with given gradients, for the Python tests and benchmarks.
//!
//! `replay JOB.json TENSORS.safetensors` builds the optimizer on slices, on candle in place, and on
//! candle's operations. It then answers each line of its input with the seconds that it took:
//! `ENGINE step K` applies the tensors `K/NAME` to the tensors `NAME`, and `ENGINE save PATH`
//! writes the weights. An engine is `slices`, `candle` or `operations`.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var, safetensors};
use candle_nn::{Optimizer, VarMap};
use muon_adamw::options::{Backend, Dtype, Settings};
use muon_adamw::routing::Description;
use muon_adamw::{OnNonFinite, Options, Update};
use muon_adamw_candle::{Config, MuonAdamW, Parts, Role, WeightLayout};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Tensors = HashMap<String, Tensor>;

#[derive(serde::Deserialize)]
struct Job {
    options: Settings,
    threads: usize,
    checks_gradients: bool,
    /// Each parameter's role, and how many equal matrices it holds.
    parameters: BTreeMap<String, (String, usize)>,
}

impl Job {
    fn model(&self, tensors: &Tensors) -> Result<Vec<Description>> {
        let described = self.parameters.iter().enumerate().map(|(id, (name, (role, parts)))| {
            let role = Role::from_name(role).ok_or("unknown role")?;
            let shape = tensors.get(name).ok_or("missing weight")?.dims();
            let layout = WeightLayout::fused(Parts::Equal(*parts));
            Ok(Description::new(id, name, shape, role).with_layout(layout))
        });
        described.collect()
    }

    fn settings(&self) -> muon_adamw::Config {
        let on_nonfinite =
            if self.checks_gradients { OnNonFinite::Skip } else { OnNonFinite::Ignore };
        muon_adamw::Config { on_nonfinite, threads: Some(self.threads), ..Default::default() }
    }
}

enum Engine {
    Slices {
        optimizer: muon_adamw::MuonAdamW,
        weights: BTreeMap<String, Vec<f32>>,
        /// The tensors as vectors, so that a step's time includes no copy.
        inputs: HashMap<String, Vec<f32>>,
    },
    Candle(MuonAdamW, VarMap),
}

impl Engine {
    fn new(name: &str, job: &Job, tensors: &Tensors) -> Result<Self> {
        let (model, options) = (job.model(tensors)?, Options::from_settings(&job.options)?);
        let ns_backend = match name {
            "candle" => Backend::Auto,
            "operations" => Backend::Torch,
            "slices" => {
                let flat = |(key, all): (&String, &Tensor)| {
                    Ok((key.clone(), all.flatten_all()?.to_vec1()?))
                };
                let mut inputs: HashMap<_, _> = tensors.iter().map(flat).collect::<Result<_>>()?;
                let weights = model.iter().filter_map(|it| inputs.remove_entry(&it.name)).collect();
                let optimizer = muon_adamw::MuonAdamW::from_model(
                    &model,
                    Dtype::Float32,
                    &options,
                    job.settings(),
                )?;
                return Ok(Self::Slices { optimizer, weights, inputs });
            }
            _ => return Err(format!("unknown engine {name:?}").into()),
        };
        let varmap = VarMap::new();
        let mut config =
            Config::new(&varmap, Options { ns_backend, ..options }).settings(job.settings());
        for Description { name, role, layout, .. } in model {
            config = match role {
                Role::Hidden => config.hidden(&name, layout),
                _ => config.role(&name, role),
            };
            let var = Var::from_tensor(&tensors[&name])?;
            varmap.data().lock().expect("no other thread has the map").insert(name, var);
        }
        Ok(Self::Candle(MuonAdamW::new(varmap.all_vars(), config)?, varmap))
    }

    fn step(&mut self, step: &str, tensors: &Tensors) -> Result<()> {
        match self {
            Self::Slices { optimizer, weights, inputs } => {
                // The tests give it gradients to skip.
                let _ = optimizer.step(weights.iter_mut().filter_map(|(name, weight)| {
                    Some(Update::new(name, weight, inputs.get(&format!("{step}/{name}"))?))
                }))?;
            }
            Self::Candle(optimizer, varmap) => {
                let mut grads = GradStore::default();
                for (name, var) in varmap.data().lock().expect("no other thread has the map").iter()
                {
                    if let Some(gradient) = tensors.get(&format!("{step}/{name}")) {
                        grads.insert(var, gradient.clone());
                    }
                }
                optimizer.step(&grads)?;
            }
        }
        Ok(())
    }

    fn save(&self, path: &str, tensors: &Tensors) -> Result<()> {
        match self {
            Self::Slices { weights, .. } => {
                let shaped = weights.iter().map(|(name, values)| {
                    Ok((name, Tensor::from_slice(values, tensors[name].shape(), &Device::Cpu)?))
                });
                Ok(safetensors::save(&shaped.collect::<Result<_>>()?, path)?)
            }
            Self::Candle(_, varmap) => Ok(varmap.save(path)?),
        }
    }
}

fn main() -> Result<()> {
    let [_, job, tensors] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: replay JOB.json TENSORS.safetensors".into());
    };
    let job: Job = serde_json::from_slice(&std::fs::read(job)?)?;
    let tensors = safetensors::load(tensors, &Device::Cpu)?;
    let mut engines = HashMap::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        let [name, action, argument] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return Err(format!("cannot read the command {line:?}").into());
        };
        let mut engine =
            engines.remove(name).map_or_else(|| Engine::new(name, &job, &tensors), Ok)?;
        let start = Instant::now();
        match action {
            "step" => engine.step(argument, &tensors)?,
            "save" => engine.save(argument, &tensors)?,
            _ => return Err(format!("unknown action {action:?}").into()),
        }
        println!("{}", start.elapsed().as_secs_f64());
        engines.insert(name.to_owned(), engine);
    }
    Ok(())
}
