//! This crate is empty on purpose. Its manifest says why it exists.
