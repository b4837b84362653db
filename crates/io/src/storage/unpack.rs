//! Compressed streams, which are unpacked once so that their rows can be read in any order.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;

use flate2::CrcReader;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::blob::Blob;
use super::spill::Spill;
use crate::limits::{UNPACKED_BYTES, UNPACKED_RATIO};
use crate::{Error, Result};

pub(crate) struct Unpacked {
    pub(crate) blob: Blob,
    pub(crate) codec: &'static str,
    /// The reason why the content ends early, if it does.
    pub(crate) damage: Option<Error>,
}

/// Unpacks `blob`. Returns `None` if `head`, its first bytes, are those of no compressed stream.
pub(crate) fn unpack(blob: &Blob, head: &[u8], spill: &Spill) -> Result<Option<Unpacked>> {
    let packed = blob.stream();
    let progress = packed.consumed.clone();
    let (codec, content): (_, Box<dyn Read>) = match head {
        [0x1f, 0x8b, ..] => ("gzip", Box::new(MultiGzDecoder::new(packed))),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => ("zlib", Box::new(ZlibDecoder::new(packed))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("zstd", Box::new(zstd::Decoder::with_buffer(packed)?)),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1' | 0x17, ..] => {
            ("bzip2", Box::new(bzip2::bufread::MultiBzDecoder::new(packed)))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => ("xz", Box::new(lzma_rust2::XzReader::new(packed, true))),
        _ => return Ok(None),
    };
    let (blob, damage) = spill.salvage(Bounded { content, progress, produced: 0 })?;
    // The header of zlib's levels 2 to 5 is also the start of a text.
    let is_text = head.starts_with(b"x^") && damage.is_some();
    Ok((!is_text).then_some(Unpacked { blob, codec, damage }))
}

impl Spill {
    /// Inflates a member of a zip archive, and stores it as [`keep`](Self::keep) does.
    pub(crate) fn keep_inflated(&self, deflated: &Blob, checksum: u32) -> Result<Blob> {
        let packed = deflated.stream();
        let mut content = CrcReader::new(Bounded {
            progress: packed.consumed.clone(),
            content: DeflateDecoder::new(packed),
            produced: 0,
        });
        let blob = self.keep(&mut content)?;
        if content.crc().sum() != checksum {
            return Err(Error::data("it does not match its checksum; replace the file or leave it out"));
        }
        Ok(blob)
    }
}

/// Ends a decompression bomb with an error.
struct Bounded<R> {
    content: R,
    /// The packed bytes that have been read so far.
    progress: Rc<Cell<u64>>,
    produced: u64,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.content.read(target)?;
        self.produced += len as u64;
        if self.produced > UNPACKED_BYTES + UNPACKED_RATIO * self.progress.get() {
            let advice = "if that is right, unpack it yourself";
            return Err(io::Error::other(Error::data(format!(
                "it unpacks to over {UNPACKED_RATIO} times its size; {advice}"
            ))));
        }
        Ok(len)
    }
}
