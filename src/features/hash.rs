//! TensorFlow's hashes, so that a value falls in the same bucket here and there.

use crate::data::Code;

/// The default `hash_key` of `tf.sparse.cross_hashed`, with which every cross starts.
pub(super) const CROSS_KEY: u64 = 0xDE_CAFC_AFFE;

/// The hash of `tf.strings.to_hash_bucket_fast`.
pub(super) fn fingerprint(code: Code) -> u64 {
    code.with_bytes(farmhash2::fingerprint64)
}

/// The hash that a cross uses. It takes a number as it is, rather than hashing its digits.
pub(super) fn for_cross(code: Code) -> u64 {
    match code {
        Code::Whole(number) => number as u64,
        Code::Text(_) => fingerprint(code),
    }
}

/// TensorFlow's `FingerprintCat64`.
pub(super) fn join(first: u64, second: u64) -> u64 {
    const FACTOR: u64 = 0xC6A4_A793_5BD1_E995;
    let fold = |bits: u64| bits ^ (bits >> 47);
    let mixed = first ^ FACTOR ^ fold(second.wrapping_mul(FACTOR)).wrapping_mul(FACTOR);
    fold(fold(mixed.wrapping_mul(FACTOR)).wrapping_mul(FACTOR))
}
