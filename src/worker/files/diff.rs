//! The unified diff of an edit. It compares a window of lines at a time, so its memory does not grow with the file.

use std::fmt::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::charset::Charset;
use crate::base::text::clip;
use crate::protocol::worker::PAGE;

const CONTEXT: usize = 3;
/// A change of this many lines fills a reply, however short they are.
const WINDOW: usize = PAGE / 2;
const MAX_TIME: Duration = Duration::from_secs(2);

/// The part of a file that has yet to be compared.
struct Side<'a> {
    rest: &'a [u8],
    charset: Charset,
    lines_before: usize,
}

/// The diff is cut at the size of a reply. Neither text has a byte order mark.
pub fn unified(path: &str, before: &[u8], after: &[u8], charset: Charset) -> String {
    let [mut old, mut new] = [before, after].map(|rest| Side { rest, charset, lines_before: 0 });
    let deadline = Instant::now() + MAX_TIME;
    let mut text = format!("--- {path}\n+++ {path}\n");
    while text.len() <= PAGE && old.rest != new.rest {
        let unchanged = old.unchanged_lines(&new).saturating_sub(CONTEXT);
        old.skip(unchanged);
        new.skip(unchanged);
        let [old_lines, new_lines] = [&old, &new].map(|side| side.lines().take(WINDOW).collect::<Vec<_>>());
        let changes = capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, Some(deadline));
        let mut hunks = group_diff_ops(changes, CONTEXT);
        // The last hunk may come only from where the windows end. If it is real, the next round finds it again.
        if hunks.len() > 1 {
            hunks.pop();
        }
        for hunk in &hunks {
            let (old_range, new_range) = span(hunk);
            // Writing to a string cannot fail.
            let _ = writeln!(text, "@@ -{} +{} @@", old.numbers(old_range), new.numbers(new_range));
            for (tag, old_range, new_range) in hunk.iter().map(DiffOp::as_tag_tuple) {
                let sign = if tag == DiffTag::Equal { ' ' } else { '-' };
                print(&mut text, sign, old_lines.get(old_range), charset);
                print(&mut text, '+', new_lines.get(new_range).filter(|_| tag != DiffTag::Equal), charset);
            }
        }
        let Some((old_range, new_range)) = hunks.last().map(|hunk| span(hunk)) else { break };
        old.skip(old_range.end);
        new.skip(new_range.end);
    }
    clip(&text, PAGE)
}

/// The old lines and the new lines that a hunk covers.
fn span(hunk: &[DiffOp]) -> (Range<usize>, Range<usize>) {
    let cover = |range_of: fn(&DiffOp) -> Range<usize>| {
        let start = hunk.first().map_or(0, |change| range_of(change).start);
        start..start + hunk.iter().map(|change| range_of(change).len()).sum::<usize>()
    };
    (cover(DiffOp::old_range), cover(DiffOp::new_range))
}

fn print(text: &mut String, sign: char, lines: Option<&[&[u8]]>, charset: Charset) {
    for line in lines.unwrap_or_default() {
        if text.len() > PAGE {
            return;
        }
        text.push(sign);
        // No more than this of a line can be shown.
        text.push_str(&charset.decode(line.get(..4 * PAGE).unwrap_or(line)));
        if !text.ends_with('\n') {
            text.push_str("\n\\ No newline at end of file\n");
        }
    }
}

impl<'a> Side<'a> {
    fn lines(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let rest = self.rest;
        let ends = self.charset.line_ends(rest).chain([rest.len()]);
        let lines = ends.scan(0, move |start, end| rest.get(std::mem::replace(start, end)..end));
        lines.filter(|line| !line.is_empty())
    }

    /// How many lines at the start are the same on the other side.
    fn unchanged_lines(&self, other: &Self) -> usize {
        const BLOCK: usize = 4096;
        let blocks = self.rest.chunks_exact(BLOCK).zip(other.rest.chunks_exact(BLOCK));
        let start = BLOCK * blocks.take_while(|(own, other)| own == other).count();
        let bytes = self.rest.split_at(start).1.iter().zip(other.rest.split_at(start).1);
        let same = start + bytes.take_while(|(own, other)| own == other).count();
        self.charset.line_ends(self.rest).take_while(|&end| end <= same).count()
    }

    fn skip(&mut self, lines: usize) {
        if let Some(last) = lines.checked_sub(1) {
            let end = self.charset.line_ends(self.rest).nth(last).unwrap_or(self.rest.len());
            self.rest = self.rest.split_at(end).1;
            self.lines_before += lines;
        }
    }

    /// Lines of the window, as a hunk's header names them.
    fn numbers(&self, lines: Range<usize>) -> String {
        let first = self.lines_before + lines.start + usize::from(!lines.is_empty());
        if lines.len() == 1 { first.to_string() } else { format!("{first},{}", lines.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_windows_give_the_diff_of_the_whole_file() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let count = [1, 5, 40, 3 * WINDOW][rng.usize(..4)];
            let mut lines: Vec<String> = (0..count).map(|number| format!("{number}\n")).collect();
            let before = lines.concat();
            for change in 0..rng.usize(1..5) {
                let new = ["", "new A\n", "new B\nnew C\n"][rng.usize(..3)];
                lines[rng.usize(..count)] = new.replace(' ', &change.to_string());
            }
            let after = lines.concat();
            let after = if rng.bool() { after.trim_end() } else { &after };
            let whole =
                similar::TextDiff::from_lines(before.as_str(), after).unified_diff().header("f", "f").to_string();
            let charset = Charset { encoding: encoding_rs::UTF_8, bom: 0 };
            assert_eq!(unified("f", before.as_bytes(), after.as_bytes(), charset), whole, "seed {seed}");
        }
    }
}
