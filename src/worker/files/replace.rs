//! Replaces text inside a file's bytes. The file is never decoded and written back, so every byte
//! outside a match stays as it is, whatever the encoding and however the lines end.

use std::iter::Peekable;
use std::ops::Range;

use memchr::memmem;

use super::charset::Charset;
use crate::base::text::{clip, list};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::Edit;

pub const MAX_FILE: usize = 64 << 20;
const MAX_PLACES: usize = 1_000_000;
const MAX_NAMED: usize = 10;

/// Returns the new bytes and the number of places changed. `body` has no byte order mark.
pub fn apply(body: &[u8], charset: Charset, edit: &Edit) -> Result<(Vec<u8>, usize)> {
    if edit.old.is_empty() {
        return Err(Error::invalid("`old` is empty. Quote the text to replace.").hint(Hint::WriteFile));
    }
    if edit.old == edit.new {
        return Err(Error::invalid("`old` and `new` are the same."));
    }
    charset.encode(&edit.new)?;
    // Unless `old` spells out a CR, its line feeds match either ending.
    let literal = edit.old.contains('\r');
    let matches = find(body, charset, edit, literal)
        .ok_or_else(|| Error::invalid("`old` stands in too many places.").hint(Hint::RunCommand))?;
    if matches.is_empty() {
        return Err(Error::invalid(nearest(&charset.decode(body), &edit.old)));
    }
    if matches.len() > 1 && !edit.all {
        let line = |found: &Range<usize>| (charset.line_ends(body.split_at(found.start).0).count() + 1).to_string();
        let count = if matches.len() > MAX_NAMED { "many".into() } else { matches.len().to_string() };
        let lines = list(matches.iter().map(line));
        return Err(Error::invalid(format!(
            "`old` matches {count} places, first at lines {lines}. Quote more of the text around it, or set all=true."
        )));
    }

    let mut edited = Vec::with_capacity(body.len());
    let mut position = 0;
    let adapts = !literal && !edit.new.contains('\r') && edit.new.contains('\n');
    let mut endings = Endings { lines: line_endings(body, charset).peekable(), last_is_crlf: false };
    for found in &matches {
        edited.extend(body.get(position..found.start).unwrap_or_default());
        edited.extend(charset.encode(&if adapts { endings.adapt(&edit.new, found) } else { edit.new.clone() })?);
        position = found.end;
        if edited.len() > MAX_FILE {
            return Err(
                Error::invalid(format!("The file would grow past {} MiB.", MAX_FILE >> 20)).hint(Hint::RunCommand)
            );
        }
    }
    edited.extend(body.split_at(position).1);
    Ok((edited, matches.len()))
}

/// Where each line ends, and whether with CRLF.
fn line_endings(body: &[u8], charset: Charset) -> impl Iterator<Item = (usize, bool)> {
    let crlf = charset.encode("\r\n").unwrap_or_default();
    charset.line_ends(body).map(move |end| (end, body.split_at(end).0.ends_with(&crlf)))
}

/// The line endings of the rest of a file. A list of all would take several times the file's size.
struct Endings<I: Iterator> {
    lines: Peekable<I>,
    last_is_crlf: bool,
}

impl<I: Iterator<Item = (usize, bool)>> Endings<I> {
    /// Gives the new text the endings of the lines that it replaces, in order, and then the last of them. Each call
    /// must be for a later place than the one before.
    fn adapt(&mut self, new: &str, found: &Range<usize>) -> String {
        let mut replaced = Vec::new();
        while let Some((end, is_crlf)) = self.lines.next_if(|&(end, _)| end <= found.end) {
            self.last_is_crlf = is_crlf;
            replaced.extend((end > found.start).then_some(is_crlf));
        }
        let surrounding = self.lines.peek().map_or(self.last_is_crlf, |&(_, is_crlf)| is_crlf);
        let mut text = String::new();
        for (index, line) in new.split_inclusive('\n').enumerate() {
            match (line.strip_suffix('\n'), replaced.get(index).or(replaced.last()).unwrap_or(&surrounding)) {
                (Some(line), true) => text.extend([line, "\r\n"]),
                _ => text.push_str(line),
            }
        }
        text
    }
}

/// The places where `old` stands. Without `all`, overlapping ones count too, as they make the edit ambiguous.
fn find(body: &[u8], charset: Charset, edit: &Edit, literal: bool) -> Option<Vec<Range<usize>>> {
    let Ok(needle) = charset.encode(&edit.old) else { return Some(Vec::new()) };
    let unit = charset.unit();
    // Search a copy without the CR of each CRLF.
    let carriage_returns =
        || line_endings(body, charset).filter(|&(_, is_crlf)| is_crlf && !literal).map(|(end, _)| end - 2 * unit);
    let mut copy = Vec::with_capacity(body.len());
    let mut position = 0;
    for at in carriage_returns() {
        copy.extend(body.get(position..at).unwrap_or_default());
        position = at + unit;
    }
    copy.extend(body.split_at(position).1);
    // Each of these turns rising offsets in the copy into those in the file.
    let to_original = || {
        let mut cuts = carriage_returns().peekable();
        let mut removed = 0;
        move |at: usize| {
            while cuts.next_if(|&cut| cut < at + removed).is_some() {
                removed += unit;
            }
            at + removed
        }
    };
    let mut start_of = to_original();
    let mut end_of = to_original();

    let finder = memmem::Finder::new(&needle);
    let mut boundaries = Boundaries { bytes: &copy, charset, known: 0 };
    let mut matches = Vec::new();
    let mut from = 0;
    let mut looks = 0;
    let began = std::time::Instant::now();
    while let Some(at) = copy.get(from..).and_then(|rest| finder.find(rest)).map(|at| from + at) {
        let found = boundaries.has(at);
        matches.extend(found.then(|| start_of(at)..end_of(at + needle.len())));
        from = at + if found && edit.all { needle.len() } else { 1 };
        looks += 1;
        if looks > MAX_PLACES || (!edit.all && matches.len() > MAX_NAMED) || began.elapsed().as_secs() > 10 {
            return (!edit.all && matches.len() > 1).then_some(matches);
        }
    }
    Some(matches)
}

/// Tells, for rising offsets, which start a character. In Shift_JIS, a second byte can look like ASCII.
struct Boundaries<'a> {
    bytes: &'a [u8],
    charset: Charset,
    known: usize,
}

impl Boundaries<'_> {
    fn has(&mut self, at: usize) -> bool {
        let encoding = self.charset.encoding;
        if self.charset.unit() == 2 || encoding.is_single_byte() || encoding == encoding_rs::UTF_8 {
            return at.is_multiple_of(self.charset.unit());
        }
        let starts = !self.charset.decode(self.bytes.get(self.known..at).unwrap_or_default()).ends_with('\u{fffd}');
        if starts {
            self.known = at;
        }
        starts
    }
}

/// Says that `old` was not found, and shows the lines that are most like it.
fn nearest(text: &str, old: &str) -> String {
    let squeeze = |line: &str| line.split_whitespace().collect::<String>();
    let wanted: Vec<String> = old.trim().lines().take(30).map(squeeze).collect();
    let lines: Vec<&str> = text.lines().take(100_000).collect();
    let squeezed: Vec<String> = lines.iter().map(|line| squeeze(line)).collect();
    // Bytes that a line shares with its counterpart, at its start and its end.
    let shared = |(have, want): (&String, &String)| {
        let start = have.bytes().zip(want.bytes()).take_while(|(a, b)| a == b).count();
        let end = have.bytes().rev().zip(want.bytes().rev()).take_while(|(a, b)| a == b).count();
        if have.contains(want.as_str()) { want.len() } else { (start + end).min(want.len().saturating_sub(1)) }
    };
    let score = |at: usize| squeezed.split_at(at).1.iter().zip(&wanted).map(shared).sum::<usize>();
    let full: usize = wanted.iter().map(String::len).sum();
    match (0..lines.len()).rev().map(|at| (score(at), at)).max_by_key(|&(score, _)| score) {
        Some((score, at)) if score * 2 >= full && score > 0 => {
            let how =
                if score == full { "This differs from it only in tabs and spaces" } else { "The nearest text is" };
            let shown: Vec<&str> = lines.iter().skip(at).take(wanted.len()).copied().collect();
            format!("`old` was not found. {how}, at line {}:\n{}", at + 1, clip(&shown.join("\n"), 4000))
        }
        _ => "`old` was not found, nor anything like it. Read the file again.".into(),
    }
}

#[cfg(test)]
mod tests {
    use encoding_rs::{EUC_KR, GBK, SHIFT_JIS, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1251, WINDOWS_1252};

    use super::*;

    fn edit(body: &[u8], encoding: &'static encoding_rs::Encoding, old: &str, new: &str) -> Result<Vec<u8>> {
        let edit = Edit { old: old.into(), new: new.into(), all: false };
        apply(body, Charset { encoding, bom: 0 }, &edit).map(|(bytes, _)| bytes)
    }

    #[test]
    fn bytes_outside_an_edit_never_change() {
        let samples = [
            (UTF_8, "é日🦀"),
            (UTF_16LE, "é\u{a0d}\u{d0a}🦀"),
            (UTF_16BE, "é\u{a00}🦀"),
            (WINDOWS_1252, "é€"),
            (WINDOWS_1251, "жя"),
            (SHIFT_JIS, "表ソ日"),
            (GBK, "中乗"),
            (EUC_KR, "한글"),
        ];
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (encoding, letters) = samples[rng.usize(..samples.len())];
            let charset = Charset { encoding, bom: 0 };
            let ending = ["\n", "\r\n"][rng.usize(..2)];
            let others = [vec![ending], vec!["\n", "\r\n", "\r"]][rng.usize(..2)].clone();
            let letters: Vec<char> = letters.chars().chain("ab \t\\".chars()).collect();
            let word = |rng: &mut fastrand::Rng| {
                (0..rng.usize(..6)).map(|_| letters[rng.usize(..letters.len())]).collect::<String>()
            };
            let around = |rng: &mut fastrand::Rng| {
                let text: String = (0..rng.usize(..6)).map(|_| word(rng) + others[rng.usize(..others.len())]).collect();
                let mut bytes = charset.encode(&text).unwrap();
                if encoding == UTF_8 && rng.bool() {
                    bytes.extend(b"\xe9\xff");
                }
                bytes
            };
            let before = around(&mut rng);
            let after = around(&mut rng);
            let lines =
                |rng: &mut fastrand::Rng| (0..rng.usize(1..4)).map(|_| word(rng)).collect::<Vec<_>>().join("\n");
            let old = format!("<{}\n>", lines(&mut rng));
            let new = lines(&mut rng);
            let file = |middle: &str| {
                [before.clone(), charset.encode(&middle.replace('\n', ending)).unwrap(), after.clone()].concat()
            };
            assert_eq!(edit(&file(&old), encoding, &old, &new), Ok(file(&new)), "seed {seed}");
        }
    }

    #[test]
    fn line_endings_follow_the_lines_replaced() {
        for (file, old, new, expected) in [
            ("a\r\nb\r\n", "b", "b\nc", "a\r\nb\r\nc\r\n"),
            ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
            ("a\r\nb\nc\r\n", "a\nb\nc", "A\nb\nC", "A\r\nb\nC\r\n"),
            ("a\r\nb\r\n", "\nb", "", "a\r\n"),
            ("a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n"),
        ] {
            assert_eq!(edit(file.as_bytes(), UTF_8, old, new).unwrap(), expected.as_bytes());
        }
    }

    #[test]
    fn half_a_character_is_no_match() {
        // The second byte of 表 is a backslash.
        assert_eq!(edit(b"\x95\x5c \\", SHIFT_JIS, "\\", "/").unwrap(), b"\x95\x5c /");
        assert!(edit(b"\x00a\x00b", UTF_16LE, "a", "x").unwrap_err().message.contains("not found"));
    }

    #[test]
    fn overlapping_matches_are_ambiguous() {
        assert!(edit(b"aaa", UTF_8, "aa", "b").unwrap_err().message.contains("matches 2 places"));
    }
}
