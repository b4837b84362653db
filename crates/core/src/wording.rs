//! Words that messages share.

use std::fmt::Display;

/// Returns "1 row" or "2 rows". The noun's plural must end in a plain s.
pub fn counted(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}
