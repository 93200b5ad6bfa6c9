//! What a framework says about a model, and what a user asks for.

use super::GeometryOptions;
use crate::options::{Algorithm, Dtype, choice};

choice! {
    /// What a parameter does in its model. Of a tied parameter's roles, the earliest here decides.
    Role {
        /// A lookup table.
        Embedding = "embedding",
        /// The weight of an output layer.
        Head = "head",
        /// Chooses among experts.
        Router = "router",
        /// The weight of a layer on raw input, such as a first convolution or a patch embedding.
        Input = "input",
        /// Added to activations, whatever its rank.
        Bias = "bias",
        /// Multiplies activations one by one, whatever its rank.
        Gain = "gain",
        /// May be a head: nothing shows that another layer reads its output.
        GuessedHead = "guessed_head",
        /// May be a router: it has as many rows as there are branches to choose from, or few.
        GuessedRouter = "guessed_router",
        /// A matrix of complex numbers, which Muon does not take.
        Complex = "complex",
        /// A hidden linear map: the only role that Muon takes unasked.
        Hidden = "hidden",
        /// Nothing is known.
        Unknown = "unknown",
    }
}

/// The fused parts down the rows of a weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parts {
    /// This many of one size, one after another.
    Equal(usize),
    /// These numbers of rows, one after another.
    Sizes(Vec<usize>),
    /// These numbers of rows, repeating. Like blocks form one part.
    Interleaved(Vec<usize>),
}

/// How a weight is stored. Rows are outputs and columns are inputs. The default is one matrix,
/// or one for each position of the leading axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightLayout {
    /// The parts of each matrix.
    pub parts: Parts,
    /// The stored rows hold this many independent blocks, each of which is cut into `parts`:
    /// a convolution's groups, or experts laid end to end.
    pub stack: usize,
    /// Storage is (…, in, out).
    pub transposed: bool,
    /// Storage is a convolution's (out, in, kernel…), so trailing axes belong to the columns.
    pub kernel: bool,
    /// The rows of one attention head, if the weight may be cut by head.
    pub head_dim: Option<usize>,
}

impl Default for WeightLayout {
    fn default() -> Self {
        Self { parts: Parts::Equal(1), stack: 1, transposed: false, kernel: false, head_dim: None }
    }
}

impl WeightLayout {
    /// A weight that holds several projections.
    pub fn fused(parts: Parts) -> Self {
        Self { parts, ..Self::default() }
    }

    /// The weight of a convolution with this many groups.
    pub fn convolution(groups: usize) -> Self {
        Self { stack: groups, kernel: true, ..Self::default() }
    }
}

/// One name of a trainable parameter. A tied parameter is described once under each name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// Equal for the names of one tensor, and different otherwise: an index or an address.
    pub id: usize,
    /// Its path in the model, with components joined by dots.
    pub name: String,
    /// Its shape as stored.
    pub shape: Vec<usize>,
    /// What it does under this name.
    pub role: Role,
    /// How to read it, should it go to Muon.
    pub layout: WeightLayout,
    /// The model asks that it not decay, whatever its role.
    pub no_decay: bool,
    /// The bytes of one stored element, for the memory figures.
    pub element_size: usize,
}

impl Description {
    /// A float32 parameter with the default layout.
    pub fn new(id: usize, name: impl Into<String>, shape: &[usize], role: Role) -> Self {
        let (name, shape, layout) = (name.into(), shape.to_vec(), WeightLayout::default());
        Self { id, name, shape, role, layout, no_decay: false, element_size: Dtype::Float32.size() }
    }

    /// The same parameter with another layout.
    pub fn with_layout(self, layout: WeightLayout) -> Self {
        Self { layout, ..self }
    }
}

/// A user's choice for some parameters. Where two disagree, the later one wins.
///
/// One that asks for Muon passes over its biases, gains and other vectors, if it has anything else.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Override {
    /// The parameters' [`Description::id`]s. Others, such as those of frozen ones, are ignored.
    pub ids: Vec<usize>,
    /// The side to use.
    pub algorithm: Option<Algorithm>,
    /// Whether to decay.
    pub decay: Option<bool>,
    /// The matrices, in place of the parts of the weight's layout. Giving them asks for Muon.
    pub geometry: Option<GeometryOptions<Option<bool>>>,
    /// Keep its parameters in groups of their own, because the caller has more options for them.
    pub own_group: bool,
}

impl Override {
    pub(super) fn side(&self) -> Option<Algorithm> {
        self.algorithm.or(self.geometry.as_ref().map(|_| Algorithm::Muon))
    }
}
