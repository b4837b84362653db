//! What Linux reports about this process in `/proc/self/status`.

/// Returns the text after a field's name, or `None` on a system without that file.
pub(super) fn field(name: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// Returns the process's resident memory, if the system reports it.
pub(crate) fn resident_bytes() -> Option<u64> {
    Some(field("VmRSS")?.strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
