//! Columns of images to pixels of one shape.
//!
//! `pixels` has the settings. For each row, `geometry` chooses what part of the image goes where, `decoding` gives that
//! image at the scale that this needs, and `colors` changes the result. `column` does all that for a chunk.

mod colors;
mod column;
mod decoding;
mod geometry;
mod pixels;

pub(crate) use self::column::{Findings, check_images, holds_images, spans_unit_range};
pub use self::pixels::Pixels;
