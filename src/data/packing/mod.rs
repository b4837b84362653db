//! Documents to sequences of a fixed length.
//!
//! `documents` decides which tokens of each row are packed, and cuts them into `segments`. Those travel to the worker
//! that joins them into sequences, from which `packed` makes the model's tensors and the audit's sums.

mod documents;
mod packed;
mod segments;
mod settings;
mod tokens;

pub(crate) use self::documents::Documents;
pub(crate) use self::packed::IGNORED;
pub use self::packed::Packed;
pub(crate) use self::segments::Segments;
pub use self::settings::Packing;
pub(crate) use self::tokens::TokenSum;
