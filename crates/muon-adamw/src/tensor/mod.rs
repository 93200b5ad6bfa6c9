//! Borrowed tensors in host memory: their element types, their strides, and whether they overlap.

mod element;
mod layout;
pub mod overlap;
mod view;

pub use element::Element;
pub(crate) use element::{convert, with_element};
pub(crate) use layout::offset;
pub use layout::{Axis, Layout};
pub(crate) use view::AnyView;
pub use view::{View, ViewMut};
