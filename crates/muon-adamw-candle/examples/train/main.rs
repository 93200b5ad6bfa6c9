//! Trains a small language model, saves it half way, and shows that a resumed run ends the same.
//!
//! `cargo run --release -p muon-adamw-candle --example train [TEXT_FILE]`

mod model;

use std::ops::Range;
use std::path::Path;
use std::process::ExitCode;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use model::{CONTEXT, Transformer};
use muon_adamw_candle::{Config, MuonAdamW, Options, Parts, Role, WeightLayout};

const STEPS: usize = if cfg!(test) { 30 } else { 200 };
const DEFAULT_TEXT: &[u8] = include_bytes!("model.rs");
const BATCH: usize = 8;
const PEAK_LR: f64 = 0.01;

struct Run {
    varmap: VarMap,
    model: Transformer,
    optimizer: MuonAdamW,
}

impl Run {
    fn new(device: &Device) -> Result<Self> {
        let varmap = VarMap::new();
        let model = Transformer::new(VarBuilder::from_varmap(&varmap, DType::F32, device))?;
        let config = Config::new(&varmap, Options { lr: PEAK_LR, ..Options::default() })
            .role("embed.weight", Role::Embedding)
            .role("positions.weight", Role::Embedding)
            .role("head.weight", Role::Head)
            .role("blocks.*", Role::Hidden)
            .role("*norm*", Role::Gain)
            .hidden("blocks.*.qkv.weight", WeightLayout::fused(Parts::Equal(3)));
        let optimizer = MuonAdamW::new(varmap.all_vars(), config)?;
        Ok(Self { varmap, model, optimizer })
    }

    /// Returns the last loss.
    fn train(&mut self, text: &Tensor, steps: Range<usize>) -> Result<f32> {
        let mut last = f32::NAN;
        for step in steps {
            self.optimizer.set_learning_rate(PEAK_LR * (1.0 - step as f64 / STEPS as f64));
            let loss = self.model.loss(&batch(text, step)?)?;
            self.optimizer.backward_step(&loss)?;
            last = loss.to_scalar()?;
            if step == 0 || (step + 1) % 25 == 0 {
                println!("step {:3}  loss {last:.4}", step + 1);
            }
        }
        Ok(last)
    }

    fn save(&self, folder: &Path) -> Result<()> {
        self.varmap.save(folder.join("model.safetensors"))?;
        self.optimizer.save(folder.join("optimizer.safetensors"))
    }

    fn load(&mut self, folder: &Path) -> Result<()> {
        self.varmap.load(folder.join("model.safetensors"))?;
        self.optimizer.load(folder.join("optimizer.safetensors"))
    }
}

/// Windows that depend on the step alone, so that a resumed run sees the same ones.
fn batch(text: &Tensor, step: usize) -> Result<Tensor> {
    const PRIME: usize = 1_000_003;
    let starts = text.dim(0)? - CONTEXT;
    let window = |row| text.narrow(0, (step * BATCH + row) * PRIME % starts, CONTEXT + 1);
    Tensor::stack(&(0..BATCH).map(window).collect::<Result<Vec<_>>>()?, 0)?.to_dtype(DType::U32)
}

/// Returns the last loss of the unbroken run and of the resumed one.
fn train_and_resume(text: &[u8], device: &Device) -> Result<(f32, f32)> {
    if text.len() <= CONTEXT {
        bail!("the text has {} bytes; give one with more than {CONTEXT}", text.len())
    }
    let (text, folder) = (Tensor::new(text, device)?, tempfile::tempdir()?);
    let mut run = Run::new(device)?;
    run.train(&text, 0..STEPS / 2)?;
    run.save(folder.path())?;
    let unbroken = run.train(&text, STEPS / 2..STEPS)?;

    println!("resuming from step {}", STEPS / 2);
    let mut run = Run::new(device)?;
    run.load(folder.path())?;
    let resumed = run.train(&text, STEPS / 2..STEPS)?;
    println!("{}\nlast loss: {unbroken} unbroken, {resumed} resumed", run.optimizer.report());
    Ok((unbroken, resumed))
}

fn read_text() -> Result<Vec<u8>> {
    let Some(path) = std::env::args_os().nth(1) else { return Ok(DEFAULT_TEXT.into()) };
    std::fs::read(&path).or_else(|error| bail!("cannot read {path:?}: {error}"))
}

fn main() -> ExitCode {
    match read_text().and_then(|text| train_and_resume(&text, &Device::cuda_if_available(0)?)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn it_learns_and_resumes_exactly() {
    let text = b"the quick brown fox jumps over the lazy dog. ".repeat(9);
    let (unbroken, resumed) = train_and_resume(&text, &Device::Cpu).unwrap();
    assert_eq!(unbroken, resumed);
    assert!(unbroken < 1.5, "the letters' frequencies alone give 3, and it reached {unbroken}");
}
