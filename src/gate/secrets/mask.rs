//! Takes secret values and colour codes out of output.
//!
//! This guards against a script or an app that prints a secret by mistake. Code that means to leak one can encode it.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regex::bytes::{Regex, RegexBuilder};

const REPLACEMENT: &[u8] = b"[redacted]";
/// To mask a shorter value would garble the output, and give the value away.
const MIN_LENGTH: usize = 4;
/// Output is held until its line ends, or is this long.
const MAX_HELD: usize = 64 << 10;
const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

static ESCAPES: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B])").ok());

#[derive(Default)]
pub struct Mask {
    secrets: Option<Regex>,
    /// How far past a piece of output one must look to see a secret that starts in it.
    pub reach: usize,
}

impl Mask {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a String>) -> Result<Self, String> {
        let mut forms: Vec<String> = values.into_iter().flat_map(|value| forms(value)).collect();
        // Of two that start alike, the longer must win.
        forms.sort_by_key(|form| Reverse(form.len()));
        let Some(reach) = forms.first().map(String::len) else { return Ok(Self::default()) };
        let pattern = forms.iter().map(|form| regex::escape(form)).collect::<Vec<_>>().join("|");
        // The error would quote the values.
        let secrets =
            RegexBuilder::new(&pattern).size_limit(256 << 20).build().or(Err("the secrets are too long to mask"))?;
        Ok(Self { secrets: Some(secrets), reach })
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.window(text.as_bytes(), 0..text.len())).into()
    }

    /// One part of `bytes`, without any secret that touches it.
    pub fn window(&self, bytes: &[u8], part: Range<usize>) -> Vec<u8> {
        let (mut masked, mut at) = (Vec::new(), part.start);
        for secret in self.find(bytes).filter(|secret| secret.end > part.start && secret.start < part.end) {
            masked.extend(bytes.get(at..secret.start).unwrap_or_default());
            masked.extend(REPLACEMENT);
            at = secret.end;
        }
        masked.extend(bytes.get(at..part.end).unwrap_or_default());
        masked
    }

    fn find(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.secrets.iter().flat_map(move |secrets| secrets.find_iter(bytes)).map(|found| found.range())
    }
}

/// The ways in which programs commonly print a value. None has a line break.
fn forms(value: &str) -> Vec<String> {
    let mut plain: Vec<String> = value.split(['\n', '\r']).map(|line| line.trim().into()).collect();
    if let Some(password) = url::Url::parse(value).ok().as_ref().and_then(url::Url::password) {
        plain.extend([password.into(), percent_decode_str(password).decode_utf8_lossy().into()]);
    }
    plain.retain(|text| text.chars().count() >= MIN_LENGTH);
    let encodings = |text: &String| {
        let json = serde_json::Value::from(text.as_str()).to_string();
        [
            json.get(1..json.len() - 1).unwrap_or(text).to_owned(),
            utf8_percent_encode(text, URL_RESERVED).to_string(),
            base64::prelude::BASE64_STANDARD_NO_PAD.encode(text),
            // As `set -x` prints it.
            text.replace('\'', r"'\''"),
            text.clone(),
        ]
    };
    let mut all: Vec<String> = plain.iter().flat_map(encodings).collect();
    all.sort();
    all.dedup();
    all
}

/// Cleans output that arrives in pieces, which may part anywhere.
pub struct Scrubber<'a> {
    mask: &'a Mask,
    held: Vec<u8>,
}

impl<'a> Scrubber<'a> {
    pub fn new(mask: &'a Mask) -> Self {
        Self { mask, held: Vec::new() }
    }

    /// Returns what is safe to pass on by now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend(bytes);
        if let Some(last) = bytes.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')) {
            let rest = self.held.split_off(self.held.len() - bytes.len() + last + 1);
            let lines = self.finish();
            self.held = rest;
            return lines;
        }
        if self.held.len() < MAX_HELD + self.mask.reach {
            return Vec::new();
        }
        let plain = without_escapes(&self.held).into_owned();
        // The margin also keeps a colour code whole.
        let cut = plain.len().saturating_sub(self.mask.reach + 100);
        let cut = self.mask.find(&plain).find(|secret| secret.contains(&cut)).map_or(cut, |secret| secret.end);
        self.held = plain.split_at(cut).1.into();
        self.mask.window(&plain, 0..cut)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        // Colours go first, since a highlighter may put them in the middle of a value.
        let plain = without_escapes(&held);
        self.mask.window(&plain, 0..plain.len())
    }
}

fn without_escapes(bytes: &[u8]) -> Cow<'_, [u8]> {
    ESCAPES.as_ref().map_or(bytes.into(), |escapes| escapes.replace_all(bytes, b""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrub(secret: &str, output: &str, piece: usize) -> String {
        let mask = Mask::new([&secret.to_owned()]).unwrap();
        let mut scrubber = Scrubber::new(&mask);
        let mut clean: Vec<u8> = output.as_bytes().chunks(piece).flat_map(|piece| scrubber.push(piece)).collect();
        clean.extend(scrubber.finish());
        String::from_utf8(clean).unwrap()
    }

    #[test]
    fn a_secret_is_masked_wherever_the_pieces_part() {
        for piece in 1..12 {
            assert_eq!(scrub("hunter2", "a hun\x1b[1mter2\x1b[0m\nhunter2", piece), "a [redacted]\n[redacted]");
        }
        for piece in [1000, 4099, 16 << 10] {
            assert_eq!(scrub("hunter2", &"hunter2 ".repeat(40_000), piece), "[redacted] ".repeat(40_000));
        }
    }

    #[test]
    fn its_usual_forms_are_masked_too() {
        assert_eq!(scrub("db://me:p%40ss1@host/x", "p@ss1 p%40ss1", 99), "[redacted] [redacted]");
        assert_eq!(scrub("it's \"x\"", r#"it'\''s "x", it's \"x\""#, 99), "[redacted], [redacted]");
        assert_eq!(scrub("first\nsecond", "1: first\n2: second\n", 99), "1: [redacted]\n2: [redacted]\n");
        assert_eq!(scrub("on", "once", 99), "once");
    }
}
