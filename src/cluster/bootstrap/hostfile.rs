//! Files that list hosts, as any editor saves them.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// Returns each line that is neither blank nor a comment, with its number from 1.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<(usize, String)>> {
    let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
    lines(&bytes).map_err(|error| error.within(format!("{path:?}")))
}

fn lines(bytes: &[u8]) -> Result<Vec<(usize, String)>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Error::settings("the hostfile is not UTF-8 text; save it as that"));
    }
    let text = text.replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim().to_owned());
    Ok((1..).zip(lines).filter(|(_, line)| !line.is_empty()).collect())
}

/// Splits `host:port`. An IPv6 address keeps its brackets.
pub(crate) fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let port = port.parse().ok().filter(|&port| port > 0)?;
    (!host.is_empty() && !host.contains(char::is_whitespace)).then_some((host, port))
}

/// Reads Timely's form, in which each of the first `processes` lines is `host:port`.
pub(super) fn addresses(lines: Vec<(usize, String)>, processes: usize) -> Result<Vec<String>> {
    let lines = lines.get(..processes).unwrap_or(&lines);
    if let Some((number, line)) = lines.iter().find(|(_, line)| split_address(line).is_none()) {
        return Err(Error::settings(format!("line {number} is {line:?}; write it as host:port")));
    }
    if lines.len() < processes {
        return Err(Error::settings(format!(
            "-n is {processes}, and the hostfile has addresses for {}; add a host:port line for each process",
            lines.len()
        )));
    }
    Ok(lines.iter().map(|(_, line)| line.clone()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostfile_may_come_from_any_editor() {
        let parse = |text: &str| addresses(lines(text.as_bytes())?, 2);
        for text in ["a:1\nb:2", "\u{feff}a:1\r\nb:2\r\n", "# hosts\r\r a:1 # first\rb:2\rspare"] {
            assert_eq!(parse(text).unwrap(), ["a:1", "b:2"], "{text:?}");
        }
        let utf16: Vec<_> = "\u{feff}a:1\r\nb:2".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(addresses(lines(&utf16).unwrap(), 2).unwrap(), ["a:1", "b:2"]);
        assert!(lines(b"caf\xe9:1").unwrap_err().to_string().contains("not UTF-8"));
        let error = parse("a:1\n\nb slots=4\n").unwrap_err().to_string();
        assert_eq!(error, "line 3 is \"b slots=4\"; write it as host:port");
    }
}
