//! A text file's encoding: the one that it declares, or else the one that chardetng detects.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::lines::whole_lines;
use super::scan;
use crate::storage::{Blob, Spill};
use crate::{Error, Result};

/// The detector is slow, so it sees only this much of the words that are not ASCII.
const SAMPLE_BYTES: usize = 16 << 10;

/// chardetng takes its prior as a top-level domain. Without a Western one, it reads a lone £ as the Polish Ł.
const WESTERN_DOMAIN: &[u8] = b"uk";

pub(crate) const NOT_UTF8: &str = "is not UTF-8 like the rest of the file; mend it, or give --encoding";

/// Returns the file as UTF-8, if a byte order mark or else `label` declares its encoding.
pub(super) fn decode_declared(file: &Blob, label: Option<&str>, spill: &Spill) -> Result<Option<Blob>> {
    let given = label.map(by_label).transpose()?;
    let declared = Encoding::for_bom(&file.read_up_to(0, 3)?).or(given.map(|encoding| (encoding, 0)));
    let Some((encoding, mark_len)) = declared else { return Ok(None) };
    let content = file.slice(mark_len as u64..file.len())?;
    if encoding == UTF_8 {
        return Ok(Some(content));
    }
    spill.keep(DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(content.stream())).map(Some)
}

fn by_label(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label(label.as_bytes()).ok_or_else(|| {
        Error::settings(format!(
            "{label:?} is no encoding; give one such as utf-8, windows-1251 or shift_jis"
        ))
    })
}

/// Asks chardetng about a file that declares no encoding and is not all UTF-8.
///
/// Only UTF-8 and Windows-1252 are accepted. chardetng always answers, with no measure of confidence, and
/// it takes some short Western texts for other scripts. So any other answer is only named in the error.
pub(super) fn detect(file: &Blob) -> Result<&'static Encoding> {
    let mut sample = Vec::new();
    let mut has_utf8 = false;
    for block in scan::blocks(file, whole_lines) {
        let block = block?;
        // No encoding that the detector knows has a byte below '0' within a character.
        for word in block.split_inclusive(|&byte| byte < b'0').filter(|word| !word.is_ascii()) {
            has_utf8 |= str::from_utf8(word).is_ok();
            if sample.len() < SAMPLE_BYTES {
                sample.extend_from_slice(word);
            }
        }
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, true);
    let detected = detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Allow);
    if detected == UTF_8 {
        return Ok(UTF_8);
    }
    // Several encodings agree on letters such as é and ü, and then the detector's choice among them is moot.
    let [as_detected, as_western] =
        [detected, WINDOWS_1252].map(|one| one.decode_without_bom_handling(&sample).0);
    // The detector rules UTF-8 out at one damaged byte, and the sound rest would then be garbled.
    if as_detected == as_western && !has_utf8 {
        return Ok(WINDOWS_1252);
    }
    let damaged = if has_utf8 { ", or UTF-8 with damaged rows" } else { "" };
    Err(Error::data(format!(
        "is not valid UTF-8, and may be {}{damaged}; name its encoding with --encoding",
        detected.name()
    )))
}
