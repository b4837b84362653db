//! Metrics that merge exactly: each is a value of the whole evaluation set, never a mean of means.
//!
//! Declare one while building the model, and feed it in the loss:
//!
//! ```
//! use epochflow::metrics::Accuracy;
//! use epochflow::prelude::*;
//!
//! fn classifier(vars: &Vars) -> Result<impl Model + use<>> {
//!     let layer = Dense::new(vars / "layer", 784, 10)?;
//!     let accuracy = vars.metric("accuracy", Accuracy);
//!     Ok(move |batch: &MicroBatch| {
//!         let logits = layer.forward(&batch.floats("image", 784)?)?;
//!         let labels = batch.classes("label", 10)?;
//!         accuracy.update(&logits, &labels, batch)?;
//!         Loss::cross_entropy(&logits, &labels)
//!     })
//! }
//! ```

mod accuracy;
mod auc;
mod average_precision;
mod metric;
mod nse;
mod pairs;
mod perplexity;
mod rmse;

pub use accuracy::{Accuracy, BinaryAccuracy, TopK};
pub use auc::Auc;
pub use average_precision::MeanAveragePrecision;
pub use metric::Metric;
pub use nse::Nse;
pub(crate) use pairs::doubles;
pub use perplexity::Perplexity;
pub use rmse::Rmse;
