//! What every later release must keep: the order of samples, the saved runs, and the flags.
//!
//! A failure here is a break for users. Mend the code, or add a migration; never these values.

mod flags;
mod order;
mod runs;

pub use runs::trainer;
