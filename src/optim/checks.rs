//! Range checks of hyperparameters.

use crate::{Error, Result};

pub(crate) fn check_learning_rate(rate: f64) -> Result<()> {
    check_not_negative("the learning rate", rate)
}

pub(super) fn check_weight_decay(decay: f64) -> Result<()> {
    check_not_negative("the weight decay", decay)
}

pub(super) fn check_not_negative(name: &str, value: f64) -> Result<()> {
    check(name, value, value >= 0.0 && value.is_finite(), "from 0 up")
}

pub(crate) fn check_positive(name: &str, value: f64) -> Result<()> {
    check(name, value, value > 0.0 && value.is_finite(), "above 0")
}

pub(crate) fn check_fraction(name: &str, value: f64) -> Result<()> {
    check(name, value, (0.0..1.0).contains(&value), "from 0 to below 1")
}

fn check(name: &str, value: f64, fits: bool, range: &str) -> Result<()> {
    if fits { Ok(()) } else { Err(Error::settings(format!("{name} is {value}; choose a number {range}"))) }
}
