//! Hugging Face models in the folders that `epochflow import` makes.

// From the bottom up: `folder` reads the files, `pretrained` is what users hold, and `model` is its layer.
mod folder;
mod model;
mod pretrained;

pub use folder::Task;
pub use model::PretrainedModel;
pub use pretrained::Pretrained;
