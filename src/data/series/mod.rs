//! Time series in memory: a long table as a grid, and stretches of series as samples.

mod panel;
mod sequences;

pub use self::panel::Panel;
pub use self::sequences::Sequences;
