//! The schedule that changes nothing.

use super::progress::Progress;
use super::traits::Schedule;

/// Keeps the base rate in every step.
#[derive(Clone, Copy, Debug)]
pub struct Constant;

impl Schedule for Constant {
    fn rate(&self, base: f64, _: &Progress) -> f64 {
        base
    }
}
