//! Tells a file's encoding from its bytes, and converts to and from it.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::protocol::error::{Error, Result};

/// Bytes that are enough to tell the encoding.
pub const SAMPLE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Charset {
    pub encoding: &'static Encoding,
    /// Length of the byte order mark.
    pub bom: usize,
}

impl Charset {
    /// `None` for bytes that are not text.
    pub fn detect(bytes: &[u8]) -> Option<Self> {
        if let Some((encoding, bom)) = Encoding::for_bom(bytes) {
            // The mark of UTF-32LE starts with that of UTF-16LE.
            return (!bytes.starts_with(b"\xff\xfe\0\0")).then_some(Self { encoding, bom });
        }
        let start = bytes.get(..8192).unwrap_or(bytes);
        let encoding = if start.contains(&0) {
            unmarked_utf16(bytes).or_else(|| is_text_with_nuls(start).then_some(UTF_8))?
        } else if is_mostly_utf8(bytes) {
            UTF_8
        } else {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            let rest = bytes.split_at(Encoding::ascii_valid_up_to(bytes).saturating_sub(100)).1;
            detector.feed(rest.get(..64 << 10).unwrap_or(rest), false);
            detector.guess(None, Utf8Detection::Deny)
        };
        Some(Self { encoding, bom: 0 })
    }

    pub fn name(self) -> &'static str {
        self.encoding.name()
    }

    /// Bytes in a code unit.
    pub fn unit(self) -> usize {
        if self.encoding == UTF_16LE || self.encoding == UTF_16BE { 2 } else { 1 }
    }

    pub fn decode(self, bytes: &[u8]) -> Cow<'_, str> {
        self.encoding.decode_without_bom_handling(bytes).0
    }

    pub fn encode(self, text: &str) -> Result<Vec<u8>> {
        if self.unit() == 2 {
            let order = if self.encoding == UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
            return Ok(text.encode_utf16().flat_map(order).collect());
        }
        // Some encoders swap a character for a look-alike without complaint, so check the way back.
        let exact =
            |text: &str| Some(self.encoding.encode(text).0.into_owned()).filter(|bytes| self.decode(bytes) == text);
        exact(text).ok_or_else(|| {
            let misfit = text.chars().find(|c| exact(c.encode_utf8(&mut [0; 4])).is_none()).unwrap_or_default();
            let name = self.name();
            Error::invalid(format!(
                "The file is in {name}, which cannot hold {misfit:?}. Leave that out, or convert the file first: \
                 iconv -f {name} -t UTF-8"
            ))
        })
    }

    /// The offset just after each line feed. `bytes` must start on a code unit.
    pub fn line_ends(self, bytes: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
        memchr::memchr_iter(b'\n', bytes).filter_map(move |at| match self.unit() {
            1 => Some(at + 1),
            _ if self.encoding == UTF_16LE => (at % 2 == 0 && bytes.get(at + 1) == Some(&0)).then_some(at + 2),
            _ => (at % 2 == 1 && bytes.get(at - 1) == Some(&0)).then_some(at + 1),
        })
    }

    /// The length of `bytes` without a character that is cut short at the end.
    pub fn whole(self, bytes: &[u8]) -> usize {
        let ends_well = |&len: &usize| !self.decode(bytes.split_at(len).0).ends_with('\u{fffd}');
        (bytes.len().saturating_sub(3)..=bytes.len()).rev().find(ends_well).unwrap_or(bytes.len())
    }
}

/// A UTF-8 file with a stray byte is still a UTF-8 file.
fn is_mostly_utf8(bytes: &[u8]) -> bool {
    if std::str::from_utf8(bytes).err().is_none_or(|error| error.error_len().is_none() && bytes.len() >= SAMPLE) {
        return true;
    }
    let (good, bad) = bytes.utf8_chunks().fold((0, 0), |(good, bad), chunk| {
        (
            good + chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count(),
            bad + usize::from(!chunk.invalid().is_empty()),
        )
    });
    good >= 2 * bad
}

/// Source code can have a NUL in a string. Binary formats have many, or runs of them, or other bytes that no text has.
fn is_text_with_nuls(start: &[u8]) -> bool {
    let nuls = memchr::memchr_iter(0, start).count();
    let is_utf8 = str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none());
    is_utf8
        && nuls * 8 <= start.len()
        && memchr::memmem::find(start, &[0; 8]).is_none()
        && start.iter().all(|byte| matches!(byte, 0 | 9..=13 | 27 | 32..))
}

/// Without a mark, UTF-16 is recognised only when it is mostly ASCII.
fn unmarked_utf16(bytes: &[u8]) -> Option<&'static Encoding> {
    let (units, _) = bytes.get(..4096).unwrap_or(bytes).as_chunks::<2>();
    let is_text = |order: fn([u8; 2]) -> u16| {
        let units = || units.iter().map(|&unit| order(unit));
        units().len() > 1
            && units().all(|unit| unit >= 0x20 || matches!(unit, 9..=13 | 27))
            && units().filter(|&unit| unit < 0x7f).count() * 3 > units().len() * 2
    };
    is_text(u16::from_le_bytes).then_some(UTF_16LE).or_else(|| is_text(u16::from_be_bytes).then_some(UTF_16BE))
}
