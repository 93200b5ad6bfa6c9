//! A small transformer that predicts the next byte.

use candle_core::{D, DType, Result, Tensor};
use candle_nn::{Embedding, Init, Linear, Module, VarBuilder, embedding, linear_no_bias, ops};

pub const CONTEXT: usize = 32;
const VOCABULARY: usize = 256;
const WIDTH: usize = 64;
const HEADS: usize = 4;
const DEPTH: usize = 2;

struct Norm(Tensor);

impl Norm {
    fn new(builder: VarBuilder) -> Result<Self> {
        builder.get_with_hints(WIDTH, "weight", Init::Const(1.0)).map(Self)
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm_slow(x, &self.0, 1e-6) // The fast one has no backward pass.
    }
}

struct Block {
    norms: [Norm; 2],
    qkv: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(builder: VarBuilder) -> Result<Self> {
        Ok(Self {
            norms: [Norm::new(builder.pp("norm1"))?, Norm::new(builder.pp("norm2"))?],
            qkv: linear_no_bias(WIDTH, 3 * WIDTH, builder.pp("qkv"))?,
            out: linear_no_bias(WIDTH, WIDTH, builder.pp("out"))?,
            up: linear_no_bias(WIDTH, 4 * WIDTH, builder.pp("up"))?,
            down: linear_no_bias(4 * WIDTH, WIDTH, builder.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let qkv = self.qkv.forward(&self.norms[0].forward(x)?)?;
        let heads = |part: usize| {
            let part = qkv.narrow(2, part * WIDTH, WIDTH)?;
            part.reshape((batch, length, HEADS, ()))?.transpose(1, 2)?.contiguous()
        };
        let scores = (heads(0)?.matmul(&heads(1)?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?;
        let mixed = ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&heads(2)?)?;
        let x = (x + self.out.forward(&mixed.transpose(1, 2)?.reshape(x.shape())?)?)?;
        &x + self.down.forward(&self.up.forward(&self.norms[1].forward(&x)?)?.relu()?)?
    }
}

pub struct Transformer {
    embed: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    mask: Tensor,
}

impl Transformer {
    pub fn new(builder: VarBuilder) -> Result<Self> {
        let blocks = (0..DEPTH).map(|index| Block::new(builder.pp("blocks").pp(index)));
        Ok(Self {
            embed: embedding(VOCABULARY, WIDTH, builder.pp("embed"))?,
            positions: embedding(CONTEXT, WIDTH, builder.pp("positions"))?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: Norm::new(builder.pp("norm"))?,
            head: linear_no_bias(WIDTH, VOCABULARY, builder.pp("head"))?,
            mask: Tensor::tril2(CONTEXT, DType::F32, builder.device())?.log()?,
        })
    }

    /// The cross-entropy on windows of `CONTEXT` + 1 bytes.
    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let inputs = self.embed.forward(&windows.narrow(1, 0, CONTEXT)?.contiguous()?)?;
        let mut x = inputs.broadcast_add(self.positions.embeddings())?;
        for block in &self.blocks {
            x = block.forward(&x, &self.mask)?;
        }
        let logits = self.head.forward(&self.norm.forward(&x)?)?.flatten_to(1)?;
        candle_nn::loss::cross_entropy(&logits, &windows.narrow(1, 1, CONTEXT)?.flatten_all()?)
    }
}
