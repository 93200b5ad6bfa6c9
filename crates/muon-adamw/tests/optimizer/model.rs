//! Weights and gradients of any type and layout, made from seeds.

use half::{bf16, f16};
use muon_adamw::options::Dtype;
use muon_adamw::tensor::{Element, Layout, View, ViewMut};
use muon_adamw::{Group, MuonAdamW, Outcome, Parameter, Result, Update};

/// SplitMix64, so that the fixture's inputs never change with a library.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    /// Uniform in [−1, 1).
    pub fn values(&mut self, count: usize) -> Vec<f64> {
        (0..count).map(|_| (self.next() >> 11) as f64 / (1_u64 << 52) as f64 - 1.0).collect()
    }

    /// The axes in any order, with gaps between elements and between lines.
    fn layout(&mut self, shape: &[usize]) -> Layout {
        let (mut axes, mut strides): (Vec<_>, _) = ((0..shape.len()).collect(), shape.to_vec());
        let mut stride = 1 + self.below(4) / 3;
        while !axes.is_empty() {
            let axis = axes.remove(self.below(axes.len()));
            strides[axis] = stride;
            stride *= shape[axis].max(1) + self.below(3) / 2;
        }
        Layout::new(shape, &strides)
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Storage {
    BFloat16(Vec<bf16>),
    Float16(Vec<f16>),
    Float32(Vec<f32>),
    Float64(Vec<f64>),
}

macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        match $storage {
            Storage::BFloat16($values) => $body,
            Storage::Float16($values) => $body,
            Storage::Float32($values) => $body,
            Storage::Float64($values) => $body,
        }
    };
}

/// The offset of the element that comes `index`-th in row-major order.
fn offset(layout: &Layout, mut index: usize) -> usize {
    let mut offset = 0;
    for axis in layout.0.iter().rev() {
        offset += index % axis.size * axis.stride;
        index /= axis.size;
    }
    offset
}

/// A tensor with NaN in its gaps, which spoils any result that reads one.
#[derive(Clone, Debug)]
pub struct Tensor {
    storage: Storage,
    layout: Layout,
}

impl Tensor {
    pub fn new(values: &[f64], dtype: Dtype, layout: Layout) -> Self {
        let mut room = vec![f64::NAN; layout.span()];
        values.iter().enumerate().for_each(|(at, &value)| room[offset(&layout, at)] = value);
        // `half` looks at only the upper bits of an `f64`, and so misrounds near a tie.
        let single = room.iter().map(|&value| value as f32);
        let storage = match dtype {
            Dtype::BFloat16 => Storage::BFloat16(single.map(Element::cast).collect()),
            Dtype::Float16 => Storage::Float16(single.map(Element::cast).collect()),
            Dtype::Float32 => Storage::Float32(single.collect()),
            _ => Storage::Float64(room),
        };
        Self { storage, layout }
    }

    /// The elements in row-major order. The gaps must be as they were.
    pub fn values(&self) -> Vec<f64> {
        let room: Vec<f64> =
            with_values!(&self.storage, all => all.iter().map(|x| x.cast()).collect());
        let count = self.layout.elements();
        assert!(room.iter().filter(|value| value.is_nan()).count() >= room.len() - count);
        (0..count).map(|at| room[offset(&self.layout, at)]).collect()
    }
}

pub struct Model {
    pub parameters: Vec<Parameter>,
    pub weights: Vec<Tensor>,
    /// Draws the layouts, which are row-major without it.
    layouts: Option<Random>,
}

impl Model {
    pub fn new(groups: &[Group], layout_seed: Option<u64>) -> Self {
        let parameters: Vec<_> = groups.iter().flat_map(|group| group.parameters.clone()).collect();
        let mut model = Self { parameters, weights: Vec::new(), layouts: layout_seed.map(Random) };
        model.weights = model.draw(u64::MAX);
        model
    }

    fn draw(&mut self, seed: u64) -> Vec<Tensor> {
        let mut random = Random(seed);
        let tensor = |Parameter { shape, dtype, .. }: &Parameter| {
            let layouts = self.layouts.as_mut();
            let layout = layouts.map_or(Layout::contiguous(shape), |random| random.layout(shape));
            Tensor::new(&random.values(layout.elements()), *dtype, layout)
        };
        self.parameters.iter().map(tensor).collect()
    }

    /// A gradient for each parameter whose bit in `active` is set.
    pub fn gradients(&mut self, seed: u64, active: u32) -> Vec<Option<Tensor>> {
        let drawn = self.draw(seed).into_iter().enumerate();
        drawn.map(|(at, gradient)| (active >> (at % 32) & 1 == 1).then_some(gradient)).collect()
    }

    pub fn step(
        &mut self,
        optimizer: &mut MuonAdamW,
        gradients: &[Option<Tensor>],
    ) -> Result<Outcome> {
        let all = self.parameters.iter().zip(&mut self.weights).zip(gradients);
        optimizer.step(all.rev().filter_map(|((parameter, weight), gradient)| {
            let Tensor { storage, layout } = gradient.as_ref()?;
            let gradient = with_values!(storage, all => View::new(all, layout.clone()));
            let layout = weight.layout.clone();
            let weight = with_values!(&mut weight.storage, all => ViewMut::new(all, layout));
            Some(Update::strided(&parameter.name, weight.unwrap(), gradient.unwrap()))
        }))
    }

    /// A step on the gradients of [`Model::gradients`].
    pub fn train(&mut self, optimizer: &mut MuonAdamW, seed: u64, active: u32) {
        let gradients = self.gradients(seed, active);
        assert_eq!(self.step(optimizer, &gradients), Ok(Outcome::Taken));
    }

    pub fn values(&self) -> Vec<Vec<f64>> {
        self.weights.iter().map(Tensor::values).collect()
    }
}
