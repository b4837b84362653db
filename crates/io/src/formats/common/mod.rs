//! What several formats share: scanning files that have no index, text, and arrays stored as in memory.

mod encoding;
mod lines;
mod raw;
pub(super) mod scan;
mod text;
mod values;

pub(super) use self::encoding::NOT_UTF8;
pub(super) use self::lines::{count_lines, whole_lines};
pub(super) use self::raw::{Cell, RawColumn, RawTable};
pub(super) use self::text::Text;
pub(super) use self::values::{is_missing, to_nfc};
