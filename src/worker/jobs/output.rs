//! Cuts a job's two streams into replies, and looks for patterns in them.

use std::io;
use std::ops::Range;

use super::log::Log;
use super::terminal;
use crate::protocol::worker::Cursor;

/// Bytes of output in one reply, both streams together.
pub const BUDGET: u64 = 24_000;
/// Bytes that one look for a pattern reads, and the longest text that a pattern is sure to find.
const SCAN: u64 = 256 << 10;
const OVERLAP: u64 = 4 << 10;

pub struct Output {
    pub logs: [Log; 2],
    pub tty: bool,
    /// Some process can still print.
    pub open: bool,
}

#[derive(Default)]
pub struct Excerpt {
    pub text: [String; 2],
    pub cursor: Cursor,
    pub remaining: u64,
    pub omitted: Option<(u64, Cursor)>,
}

struct Part {
    text: String,
    end: u64,
    omitted: Range<u64>,
}

impl Output {
    pub fn end(&self) -> Cursor {
        self.logs.each_ref().map(|log| log.extent.len)
    }

    pub fn after(&self, cursor: Cursor) -> [u64; 2] {
        let [out, err] = self.end();
        [out.saturating_sub(cursor[0]), err.saturating_sub(cursor[1])]
    }

    /// What follows `from`. If that is too much: its next page, or else its head and its tail.
    pub fn excerpt(&self, from: Cursor, paged: bool) -> io::Result<Excerpt> {
        // Each stream may have half, and whatever the other does not need.
        let [out_len, err_len] = self.after(from);
        let budget = |other: u64| BUDGET - other.min(BUDGET / 2);
        let cut = if paged { Self::page } else { Self::ends };
        let out = cut(self, &self.logs[0], from[0], budget(err_len))?;
        let err = cut(self, &self.logs[1], from[1], budget(out_len))?;
        let omitted = (out.omitted.end - out.omitted.start) + (err.omitted.end - err.omitted.start);
        let cursor = [out.end, err.end];
        let left: u64 = self.after(cursor).iter().sum();
        Ok(Excerpt {
            cursor,
            // The few bytes of an unfinished character are not worth another call.
            remaining: if out_len + err_len > BUDGET { left } else { 0 },
            omitted: (omitted > 0).then_some((omitted, [out.omitted.start, err.omitted.start])),
            text: [out.text, err.text],
        })
    }

    /// Looks at one more stretch after `from`, and moves `from` on. Returns `None` if there is more to look at.
    pub fn find(&self, from: &mut Cursor, found: impl Fn(&str) -> bool) -> Option<bool> {
        let mut done = true;
        for (log, from) in self.logs.iter().zip(from) {
            let range = kept(log, *from, SCAN);
            let bytes = log.read(range.clone()).unwrap_or_default();
            if found(&terminal::render(&bytes, self.tty)) {
                return Some(true);
            }
            done &= range.end >= log.extent.len;
            // The next look starts a little earlier, at a line's start, as a match may be under way.
            let (_, last) = bytes.split_at(bytes.len().saturating_sub(OVERLAP as usize));
            let is_cut = last.len() < bytes.len();
            let skip = if is_cut { memchr::memchr(b'\n', last).map_or(0, |at| at + 1) } else { 0 };
            let again = if log.dropped().contains(&range.end) { 0 } else { last.len() - skip };
            *from = range.end - again as u64;
        }
        done.then_some(false)
    }

    fn page(&self, log: &Log, from: u64, budget: u64) -> io::Result<Part> {
        let range = kept(log, from, budget);
        let mut bytes = log.read(range.clone())?;
        if range.end < log.extent.len && !log.dropped().contains(&range.end) {
            let line_end = memchr::memrchr(b'\n', &bytes).map(|at| at + 1).filter(|&end| end > bytes.len() / 2);
            bytes.truncate(line_end.unwrap_or_else(|| terminal::whole(&bytes)));
        } else if self.open && range.end == log.extent.len {
            bytes.truncate(terminal::whole(&bytes));
        }
        let mut text = terminal::render(&bytes, self.tty);
        if range.start > from {
            text.insert_str(
                0,
                &format!("[… {} bytes were over the output limit, and are gone …]\n", range.start - from),
            );
        }
        let end = range.start + bytes.len() as u64;
        Ok(Part { text, end, omitted: end..end })
    }

    fn ends(&self, log: &Log, from: u64, budget: u64) -> io::Result<Part> {
        let len = log.extent.len;
        if len.saturating_sub(from) <= budget {
            return self.page(log, from, budget);
        }
        let head = self.page(log, from, budget / 3)?;
        let room = budget - budget / 3;
        let near = kept(log, len - room, room);
        let bytes = log.read(near.clone())?;
        let line_start = memchr::memchr(b'\n', &bytes).map(|at| at + 1).filter(|&start| start < bytes.len() / 2);
        let skip = line_start.unwrap_or_else(|| bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count());
        let start = (near.start + skip as u64).max(head.end);
        let tail = self.page(log, start, room)?;
        let line_break = if head.text.ends_with('\n') { "" } else { "\n" };
        let text = format!("{}{line_break}[… {} bytes omitted …]\n{}", head.text, start - head.end, tail.text);
        Ok(Part { text, end: tail.end, omitted: head.end..start })
    }
}

/// The first stretch of at most `max` kept bytes at or after `from`.
fn kept(log: &Log, from: u64, max: u64) -> Range<u64> {
    let len = log.extent.len;
    let dropped = log.dropped();
    let start = if dropped.contains(&from) { dropped.end } else { from }.min(len);
    let limit = if start < dropped.start && !dropped.is_empty() { dropped.start } else { len };
    start..limit.min(start + max)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(directory: &tempfile::TempDir) -> Output {
        let logs = ["out", "err"].map(|name| Log::new(directory.path().join(name), Default::default()));
        Output { logs, tty: false, open: true }
    }

    fn text(rng: &mut fastrand::Rng) -> String {
        let lines = rng.bool();
        let pieces =
            ["a", "word ", "é", "日本語", "🦀", "\t", if lines { "\n" } else { "-" }, if lines { "\r\n" } else { "+" }];
        (0..rng.usize(..40_000)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
    }

    #[test]
    fn following_the_cursor_loses_and_repeats_nothing() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let directory = tempfile::tempdir().unwrap();
            let mut output = output(&directory);
            let printed = [text(&mut rng), text(&mut rng)];
            let mut unsent = printed.each_ref().map(String::as_bytes);
            let mut seen = [String::new(), String::new()];
            let mut cursor = [0, 0];
            while output.open || cursor != output.end() {
                let stream = rng.usize(..2);
                let (chunk, rest) = unsent[stream].split_at(rng.usize(..50_000).min(unsent[stream].len()));
                output.logs[stream].append(chunk);
                unsent[stream] = rest;
                output.open = unsent.iter().any(|rest| !rest.is_empty());
                let page = output.excerpt(cursor, true).unwrap();
                assert_eq!(page.text, output.excerpt(cursor, true).unwrap().text, "seed {seed}");
                assert!(page.text.concat().len() as u64 <= BUDGET, "seed {seed}");
                seen.iter_mut().zip(page.text).for_each(|(seen, text)| seen.push_str(&text));
                cursor = page.cursor;
            }
            assert!(seen == printed, "seed {seed}");
        }
    }

    #[test]
    fn head_gap_and_tail_add_up_to_the_whole() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let directory = tempfile::tempdir().unwrap();
            let mut output = output(&directory);
            let printed = text(&mut rng) + &"x".repeat(BUDGET as usize + 1);
            output.logs[0].append(printed.as_bytes());
            let excerpt = output.excerpt([0, 0], false).unwrap();
            let (count, [start, _]) = excerpt.omitted.unwrap();
            assert!(excerpt.text[0].starts_with(printed.split_at(start as usize).0), "seed {seed}");
            let tail = format!("[… {count} bytes omitted …]\n{}", printed.split_at((start + count) as usize).1);
            assert!(excerpt.text[0].ends_with(&tail), "seed {seed}");
        }
    }

    #[test]
    fn a_pattern_is_found_across_chunks_and_past_dropped_output() {
        let directory = tempfile::tempdir().unwrap();
        let mut output = output(&directory);
        let mut from = [0, 0];
        output.logs[0].stop_growing();
        let mut look =
            |output: &Output| (0..99).find_map(|_| output.find(&mut from, |text| text.contains("ready now")));
        output.logs[0].append(&b"noise\n".repeat(100_000));
        output.logs[0].append(b"\x1b[32mrea");
        assert_eq!(look(&output), Some(false));
        output.logs[0].append(b"dy\x1b[0m now");
        assert_eq!(look(&output), Some(true));
    }
}
