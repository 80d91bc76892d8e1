//! Takes secret values and colour codes out of output.
//!
//! This guards against a script or an app that prints a secret by mistake. Code that means to leak one can encode it.

use std::cmp::Reverse;
use std::ops::Range;

use base64::Engine;
use regex::bytes::{Regex, RegexBuilder};

use super::parts::{MIN_LENGTH, parts};
use crate::base::text::without_escapes;

const REPLACEMENT: &[u8] = b"[redacted]";
/// Output is held until its line ends, or is this long.
const MAX_HELD: usize = 64 << 10;
/// How many bytes of output may stand for one of a secret.
const MAX_GROWTH: usize = 8;
/// Base64 is often broken into lines, which a log may then part further. So it is also found by pieces of this length,
/// and by half as much of its two ends.
const PIECE: usize = 8;

#[derive(Clone, Default)]
pub struct Mask {
    secrets: Option<Regex>,
    base64_pieces: Option<Regex>,
    /// How far past a piece of output one must look to see a secret that starts in it.
    pub reach: usize,
}

impl Mask {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a String>) -> Result<Self, String> {
        let mut texts: Vec<String> = values.into_iter().flat_map(|value| parts(value)).collect();
        // Of two that start alike, the longer must win.
        texts.sort_by_key(|text| Reverse(text.len()));
        let Some(reach) = texts.first().map(|longest| longest.len() * MAX_GROWTH) else { return Ok(Self::default()) };
        let encoded: Vec<String> = texts.iter().flat_map(|text| base64_forms(text)).collect();
        let forms =
            texts.iter().map(|text| escaped_forms(text)).chain(encoded.iter().map(|form| either_alphabet(form)));
        let mut pieces: Vec<&str> = encoded.iter().flat_map(|form| pieces(form)).collect();
        pieces.sort_by_key(|piece| Reverse(piece.len()));
        let base64_pieces = any_of(pieces.into_iter().map(either_alphabet))?;
        Ok(Self { secrets: any_of(forms)?, base64_pieces, reach })
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_none()
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.window(text.as_bytes(), 0..text.len())).into()
    }

    /// One part of `bytes`, without any secret that touches it.
    pub fn window(&self, bytes: &[u8], part: Range<usize>) -> Vec<u8> {
        let mut masked = Vec::new();
        let mut at = part.start;
        for secret in self.find(bytes).filter(|secret| secret.end > part.start && secret.start < part.end) {
            masked.extend(bytes.get(at..secret.start).unwrap_or_default());
            masked.extend(REPLACEMENT);
            at = secret.end;
        }
        masked.extend(bytes.get(at..part.end).unwrap_or_default());
        masked
    }

    /// Finds the secrets in `bytes`, in order and without overlaps.
    fn find(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let whole = self.secrets.iter().flat_map(|secrets| secrets.find_iter(bytes)).map(|found| found.range());
        let mut all: Vec<Range<usize>> = whole.chain(self.base64_runs(bytes)).collect();
        all.sort_by_key(|found| found.start);
        all.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(later.end);
            }
            overlaps
        });
        all.into_iter()
    }

    /// The runs of base64 that have a piece of a secret. The short piece from one of its ends counts only at the end of a
    /// line, which is where a line break can have parted it from the rest.
    fn base64_runs(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
        let mut runs = Vec::new();
        let mut run = 0..0;
        for piece in self.base64_pieces.iter().flat_map(|pieces| pieces.find_iter(bytes)) {
            if piece.start() >= run.end {
                let before = bytes.split_at(piece.start()).0.iter().rev().take_while(is_base64).count();
                let after = bytes.split_at(piece.end()).1.iter().take_while(is_base64).count();
                run = piece.start() - before..piece.end() + after;
            }
            let ends_line = bytes.get(run.end).is_none_or(|next| b"=\r\n".contains(next));
            if (piece.len() == PIECE || ends_line) && runs.last() != Some(&run) {
                runs.push(run.clone());
            }
        }
        runs
    }
}

fn any_of(patterns: impl Iterator<Item = String>) -> Result<Option<Regex>, &'static str> {
    let pattern = patterns.collect::<Vec<_>>().join("|");
    let compiled = (!pattern.is_empty()).then(|| RegexBuilder::new(&pattern).size_limit(256 << 20).build());
    // The error would quote the values.
    compiled.transpose().or(Err("the secrets are too long to mask"))
}

/// Programs differ in which characters they escape for JSON, a URL or a shell. So each may be escaped, or not.
fn escaped_forms(text: &str) -> String {
    let forms = |c: char| {
        let plain = regex::escape(c.encode_utf8(&mut [0; 4]));
        if c.is_ascii_alphanumeric() {
            return plain;
        }
        let bytes: String = c.to_string().bytes().map(|byte| format!(r"(?:%|\\x){byte:02x}")).collect();
        let units: String = c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\\u{unit:04x}")).collect();
        let special = match c {
            ' ' => r"\+|",
            '\t' => r"\\t|",
            '\'' => r#"'\\''|'"'"'|"#,
            _ => "",
        };
        format!(r"(?:(?i-u:{bytes}|{units})|{special}\\?{plain})")
    };
    // A file is shown with its colour codes.
    text.chars().map(forms).collect::<Vec<_>>().join(r"(?:\x1b\[[0-9;]*m)*")
}

/// Base64 depends on where in a longer text the value starts, as it does after a user's name in a header.
fn base64_forms(text: &str) -> impl Iterator<Item = String> {
    let own_characters = move |offset: usize| {
        let encoded = base64::prelude::BASE64_STANDARD.encode([&vec![0; offset], text.as_bytes()].concat());
        let own = encoded.get((offset * 4).div_ceil(3)..(offset + text.len()) * 4 / 3)?;
        // A shorter one would be found in ordinary words.
        (own.len() > MIN_LENGTH).then(|| own.to_owned())
    };
    (0..3).filter_map(own_characters)
}

fn pieces(form: &str) -> impl Iterator<Item = &str> {
    let ends = [0..PIECE / 2, form.len().saturating_sub(PIECE / 2)..form.len()];
    let ends = ends.into_iter().filter(|_| form.len() >= 2 * PIECE);
    (0..form.len()).step_by(PIECE).map(|start| start..start + PIECE).chain(ends).filter_map(|piece| form.get(piece))
}

/// Matches base64 in its standard alphabet, and in that for URLs.
fn either_alphabet(form: &str) -> String {
    form.replace('+', "[+-]").replace('/', "[/_]")
}

/// Cleans output that arrives in pieces, which may be split anywhere.
pub struct Scrubber {
    mask: Mask,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(mask: &Mask) -> Self {
        Self { mask: mask.clone(), held: Vec::new() }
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
        if self.held.len() < MAX_HELD + 2 * self.mask.reach {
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
    fn base64_that_is_broken_into_lines_is_masked_wherever_the_secret_starts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let secret: String = std::iter::repeat_with(|| rng.alphanumeric()).take(99).collect();
        for (width, offset) in [64, 76].into_iter().flat_map(|width| (0..60).map(move |offset| (width, offset))) {
            let encoded = base64::prelude::BASE64_STANDARD.encode(format!("{}{secret}\n", ".".repeat(offset)));
            let lines =
                encoded.as_bytes().chunks(width).map(|line| format!("app: {}\n", str::from_utf8(line).unwrap()));
            let shown = scrub(&secret, &lines.collect::<String>(), 7);
            // A line that is left has the dots before the secret, and at most three bytes of it.
            let left = shown.lines().filter(|line| !line.contains("[redacted]")).map(|line| line.replace("Li4u", ""));
            assert!(left.into_iter().all(|line| line.len() <= "app: ".len() + 8), "{width} {offset}: {shown}");
        }
    }

    #[test]
    fn its_usual_forms_are_masked_too() {
        assert_eq!(scrub("db://me:p%40ss1@host/x", "p@ss1 p%40ss1", 99), "[redacted] [redacted]");
        assert_eq!(scrub("it's \"x\"", r#"it'\''s "x", it's \"x\""#, 99), "[redacted], [redacted]");
        assert_eq!(scrub("first\nsecond", "1: first\n2: second\n", 99), "1: [redacted]\n2: [redacted]\n");
        for printed in [
            r"p@ss/w&rd<1>\u00e9'x y",
            r"p@ss/w\u0026rd\u003c1\u003eé'x y",
            r"p@ss\/w&rd<1>\xc3\xa9\'x y",
            "p%40ss/w%26rd%3C1%3E%C3%A9%27x%20y",
            "p%40ss%2fw%26rd%3C1%3E%C3%A9'x+y",
        ] {
            assert_eq!(scrub("p@ss/w&rd<1>é'x y", printed, 99), "[redacted]");
        }
        for user in ["", "a:", "me:", "api:"] {
            let header = base64::prelude::BASE64_STANDARD.encode(format!("{user}sk_live_abc123XYZ"));
            assert!(scrub("sk_live_abc123XYZ", &header, 99).replace("[redacted]", "").len() <= 9, "{user}");
        }
        assert_eq!(Mask::new([&"hunter2".to_owned()]).unwrap().text("hun\x1b[1mter2"), "[redacted]");
        assert_eq!(scrub("on", "once", 99), "once");
    }
}
