//! The heap's settings, thread priorities and the choice of vector instructions.

/// Keeps freed tensors in the heap, so that the next step does not fault their pages in again.
///
/// This holds for the whole process. It does nothing outside glibc, or where the user has set
/// glibc's own variables.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (variable, parameter, bytes) in [
        ("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, 32 << 20),
        ("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, 1 << 30),
        // A thread's heap comes in pieces of this size, and an empty piece is unmapped without it.
        ("MALLOC_TOP_PAD_", libc::M_TOP_PAD, 64 << 20),
    ] {
        if std::env::var_os(variable).is_none() {
            // SAFETY: `mallopt` takes two integers and locks the allocator itself.
            unsafe { libc::mallopt(parameter, bytes) };
        }
    }
}

/// Gives free pages back to the system. Each thread has its own heap, so what one has freed is no use to another.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes an integer and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes the calling thread run mostly while others wait. Only Linux has a priority for each thread.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: `nice` takes an integer.
    unsafe {
        libc::nice(10);
    }
}

/// Runs an `#[inline(always)]` closure with the widest vector instructions that the processor has.
///
/// Rust never fuses a multiplication with an addition, so the results do not depend on the choice.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Checks the values without a branch for each, so that it runs at the speed of memory.
#[inline]
pub fn all_finite(values: &[f32]) -> bool {
    const EXPONENT: u32 = 0x7F80_0000;
    let highest = vectorised(
        #[inline(always)]
        || values.iter().fold(0, |highest, value| (value.to_bits() & EXPONENT).max(highest)),
    );
    highest != EXPONENT
}
