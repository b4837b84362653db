//! Runs the graphs that `torch.export` writes, through libtorch's dispatcher and under its autograd.

// From the bottom up: `schema` is the JSON, and `archive` the zip file around it. `symbolic` computes with sizes.
// `graph` resolves the nodes once, `fusion` joins some, and `interpreter` runs them. `signature` and `guards` say which
// inputs a graph takes. A `program` is one archive's graph with all that, `module` is both modes, and `layer` is what
// users hold.
mod archive;
mod fusion;
mod graph;
mod guards;
mod interpreter;
mod kernels;
mod layer;
mod layouts;
mod lora;
mod module;
mod program;
mod schema;
mod signature;
mod symbolic;

pub(super) use archive::is_exported;
pub use layer::Exported;
pub use lora::LoraConfig;
pub(in crate::nn) use module::EXPORTED_FILES;
pub(crate) use module::check_exported;
