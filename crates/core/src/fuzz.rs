//! Seeded mutations of a valid input, for the tests of the workspace's parsers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;
use std::{env, thread};

use crate::order::{Key, Rng};

const DEFAULT_CASES: u64 = 300;
const DEADLINE: Duration = Duration::from_secs(30);
/// Bytes that mean something to a text format.
const WORDS: [&str; 24] = [
    ",",
    ";",
    "\t",
    "\"",
    "\\",
    "\n",
    "\r",
    " ",
    "[",
    "]",
    "{",
    "}",
    "(",
    ")",
    ":",
    "'",
    "-",
    "0",
    "NaN",
    "null",
    "1e999",
    "99999999999999999999",
    "4294967296",
    "\u{feff}é",
];
/// Values at which a length overflows.
const LENGTHS: [u64; 8] = [0, 1, 0x7f, 0xff, 1 << 31, u32::MAX as u64, 1 << 62, u64::MAX];

/// Gives `parse` the `valid` input, which it must accept, and then mutations, on which it must neither panic nor hang.
///
/// `EPOCHFLOW_FUZZ_CASES` and `EPOCHFLOW_FUZZ_SEED` choose them.
pub fn fuzz(name: &str, valid: &[u8], parse: impl Fn(&[u8]) -> bool) {
    let setting = |name| env::var(name).ok().map(|text| text.parse().expect("it is a number"));
    let seed = setting("EPOCHFLOW_FUZZ_SEED").unwrap_or(0);
    let cases = setting("EPOCHFLOW_FUZZ_CASES").unwrap_or(DEFAULT_CASES);
    assert!(parse(valid), "{name} is refused as it is");

    let (begun, watched) = sync_channel::<String>(16);
    thread::spawn(move || {
        let mut last = String::new();
        loop {
            match watched.recv_timeout(DEADLINE) {
                Ok(case) => last = case,
                Err(RecvTimeoutError::Timeout) => crate::Error::user(format!("{last} hangs")).exit(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    });
    let mut accepted = 0;
    for case in 0..cases {
        let mut rng = Key::new(seed).named(name).with(case).rng();
        let mut bytes = valid.to_vec();
        (0..=rng.below(4)).for_each(|_| mutate(&mut bytes, &mut rng));
        let title = format!("case {case} of {name} with the seed {seed}");
        begun.send(title.clone()).expect("the watchdog lives");
        let parsed = catch_unwind(AssertUnwindSafe(|| parse(&bytes)));
        accepted += u64::from(parsed.unwrap_or_else(|_| panic!("{title}: {}", bytes.escape_ascii())));
    }
    println!("{name}: {accepted} of {cases} mutations were accepted");
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let mut below = |bound: usize| rng.below(bound as u64) as usize;
    // Headers are at the start.
    let reach = if below(2) == 0 { bytes.len().min(128) } else { bytes.len() };
    let start = below(reach + 1);
    let end = bytes.len().min(start + 1 + below(16));
    let (replaced, new) = match below(8) {
        0 => (bytes.len(), Vec::new()),
        1 => (end, Vec::new()),
        2 => (start, bytes[start..end].repeat(1 + below(200))),
        3 => (start + below(2), WORDS[below(WORDS.len())].into()),
        4 => (start + 8, LENGTHS[below(LENGTHS.len())].to_le_bytes().into()),
        5 => (start + 4, (LENGTHS[below(LENGTHS.len())] as u32).to_be_bytes().into()),
        6 => (start + 1, bytes.get(start).map(|byte| byte ^ (1 << below(8))).into_iter().collect()),
        _ => (start + 1, vec![below(256) as u8]),
    };
    bytes.splice(start..replaced.min(bytes.len()), new);
}
