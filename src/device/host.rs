//! What depends on the operating system or the processor.

/// Keeps freed tensors in the heap, so that the next step does not fault their pages in again.
///
/// This holds for the whole process. It does nothing outside glibc, or where the user has set
/// glibc's own variables.
pub(crate) fn keep_freed_memory() {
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

/// Has a loopback connection send as fast as it can. BBR, the default on many hosts, paces even there.
pub(crate) fn stop_pacing(socket: &std::net::TcpStream) {
    #[cfg(target_os = "linux")]
    if socket.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
        use std::os::fd::AsRawFd;
        let (level, option, name) = (libc::IPPROTO_TCP, libc::TCP_CONGESTION, b"reno");
        // SAFETY: the descriptor is open, and the name is as long as we say.
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, name.as_ptr().cast(), name.len() as _) };
    }
}

/// Has the system hold little that it cannot send yet, since an urgent message cannot pass that.
pub(crate) fn keep_send_queue_short(socket: &std::net::TcpStream) {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;
        let (level, option, bytes) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, 512_i32 << 10);
        // SAFETY: the descriptor is open, and the value is as long as we say.
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const bytes).cast(), 4) };
    }
}

/// The process's resident memory, where the system tells it.
pub(crate) fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}

/// Has the calling thread run mostly while others wait. Only Linux has a priority for each thread.
pub(crate) fn give_way() {
    #[cfg(target_os = "linux")]
    // SAFETY: `nice` takes an integer.
    unsafe {
        libc::nice(10);
    }
}

/// How many files the process may have open, once that is raised as far as it can be.
pub(crate) fn most_open_files() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to a live `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let raised =
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit }) == 0;
        if raised { limit.rlim_max } else { limit.rlim_cur }
    }
}

/// Runs an `#[inline(always)]` closure with the widest vector instructions that the processor has.
///
/// Rust never fuses a multiplication with an addition, so the results do not depend on the choice.
#[inline(always)]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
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

/// Without a branch for each value, so that it runs at the speed of memory.
pub(crate) fn all_finite(values: &[f32]) -> bool {
    const EXPONENT: u32 = 0x7F80_0000;
    let highest = vectorised(
        #[inline(always)]
        || values.iter().fold(0, |highest, value| (value.to_bits() & EXPONENT).max(highest)),
    );
    highest != EXPONENT
}
