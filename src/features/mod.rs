//! Feature columns: from a table's numbers, ids and words to the inputs of a model.
//!
//! ```
//! use epochflow::features::{DeepInput, Features, Wide};
//! use epochflow::prelude::*;
//!
//! let features: Features = r#"
//!     age = { kind = "numeric", scale = "standardize" }
//!     decade = { kind = "bucketized", column = "age", boundaries = [20, 30, 40, 50, 60] }
//!     city = { kind = "hashed", buckets = 1000, embedding = 8 }
//!     city_by_decade = { kind = "crossed", keys = ["city", "decade"], buckets = 5000, deep = false }
//! "#.parse()?;
//! let trainer = features.prepare(Pipeline::read("people.csv")).train(
//!     move |vars| {
//!         let wide = Wide::new(vars / "wide", &features)?;
//!         let input = DeepInput::new(vars / "input", &features)?;
//!         let head = Dense::new(vars / "head", input.width(), 1)?;
//!         let features = features.clone();
//!         Ok(move |batch: &MicroBatch| {
//!             let values = features.encode(batch)?;
//!             let logits = wide.forward(&values, batch)? + head.forward(&input.forward(&values, batch)?)?;
//!             Loss::binary_cross_entropy(&logits, &batch.floats("label", 1)?)
//!         })
//!     },
//!     Adagrad::new(0.1),
//! );
//! # Ok::<(), Error>(())
//! ```
//!
//! `docs/features.md` lists the kinds and their settings.

mod description;
mod encode;
mod feature;
mod hash;
mod label;
mod layers;
mod prepare;
mod word;

pub use encode::Encoded;
pub use feature::Features;
pub use label::Label;
pub use layers::{DeepInput, Wide};
