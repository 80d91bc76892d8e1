//! Picks the lines that match, with those around them, and makes one reply of the newest.

use std::collections::VecDeque;

use super::query::{Cursor, Query};
use super::stream::End;

const MAX_BYTES: usize = 24_000;

pub struct Line {
    /// Lines are numbered in the order of reading, which is either way in time.
    pub number: u64,
    pub text: Vec<u8>,
    /// The cursor for what is older than this line.
    pub cursor: Option<Cursor>,
    /// The line counts towards the query's `lines`, if it is picked for its own sake.
    pub counts: bool,
}

pub struct Picker<'a> {
    query: &'a Query,
    max_count: u64,
    /// The last lines that were not picked, which are context if a match follows.
    before: VecDeque<Line>,
    /// The lines and bytes of context that may still follow the last match.
    context_left: (usize, usize),
    is_narrowed: bool,
    pub picked: VecDeque<Line>,
    count: u64,
    bytes: usize,
}

/// The result of a search.
pub struct Found {
    pub page: Page,
    pub end: End,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The cursor of its oldest line.
    pub cursor: Option<Cursor>,
    pub has_older: bool,
    /// The page ended at the limit on bytes, and not at the limit on lines.
    pub is_cut: bool,
    /// A match has less context than was asked for.
    pub is_narrowed: bool,
}

impl<'a> Picker<'a> {
    pub fn new(query: &'a Query, max_count: u64) -> Self {
        Self {
            query,
            max_count,
            before: VecDeque::new(),
            context_left: (0, 0),
            is_narrowed: false,
            picked: VecDeque::new(),
            count: 0,
            bytes: 0,
        }
    }

    pub fn push(&mut self, mut line: Line) {
        let Some(pattern) = &self.query.pattern else { return self.pick(line) };
        let text = line.text.strip_suffix(b"\n").unwrap_or(&line.text);
        line.counts = pattern.is_match(text.strip_suffix(b"\r").unwrap_or(text));
        if line.counts {
            // A match and both sides of it must fit on one page.
            let room = MAX_BYTES.saturating_sub(line.text.len()) / 2;
            let mut size: usize = self.before.iter().map(|near| near.text.len()).sum();
            while let Some(near) = self.before.pop_front() {
                if size > room {
                    size -= near.text.len();
                    self.is_narrowed = true;
                } else {
                    self.pick(near);
                }
            }
            self.context_left = (self.query.context, room);
            self.pick(line);
        } else if let (lines @ 1.., bytes) = self.context_left
            && line.text.len() <= bytes
        {
            self.context_left = (lines - 1, bytes - line.text.len());
            self.pick(line);
        } else {
            self.is_narrowed |= std::mem::take(&mut self.context_left).0 > 0;
            self.before.push_back(line);
            if self.before.len() > self.query.context {
                self.before.pop_front();
            }
        }
    }

    /// Whether more lines are picked than fit on a page.
    pub fn is_full(&self) -> bool {
        self.count > self.max_count || self.bytes > MAX_BYTES
    }

    /// When reading from old to new: forgets what can no longer be on the page, but for the line that shows so.
    pub fn forget_oldest(&mut self) {
        while let Some(oldest) = self.picked.front() {
            let count = self.count - u64::from(oldest.counts);
            let bytes = self.bytes - oldest.text.len();
            if count <= self.max_count && bytes <= MAX_BYTES {
                return;
            }
            self.count = count;
            self.bytes = bytes;
            self.picked.pop_front();
        }
    }

    /// `picked` must have the newest line first.
    pub fn page(self) -> Page {
        let mut lines = Vec::from(self.picked);
        let mut count = 0;
        let mut bytes = 0;
        let overflow = lines.iter().position(|line| {
            count += u64::from(line.counts);
            bytes += line.text.len();
            count > self.max_count || bytes > MAX_BYTES
        });
        let is_cut = overflow.is_some() && count <= self.max_count;
        let is_gap = |pair: &[Line]| matches!(pair, [newer, older] if older.number.abs_diff(newer.number) > 1);
        if let Some(end) = overflow {
            lines.truncate(end + 1);
            match lines.windows(2).rposition(is_gap) {
                // A group that does not fit is left whole for the next page.
                Some(last_gap) if is_cut => lines.truncate(last_gap + 1),
                _ => lines.truncate(end),
            }
            if let Some(oldest) = lines.iter().rposition(|line| line.counts) {
                // The rest leads up to a match of the next page.
                lines.truncate(oldest + 1 + self.query.context);
            }
        }
        let mut text = Vec::new();
        for (index, line) in lines.iter().enumerate().rev() {
            let follows_gap = lines.get(index..index + 2).is_some_and(is_gap);
            if follows_gap && !text.ends_with(b"\n") {
                text.push(b'\n');
            }
            if follows_gap && self.query.context > 0 {
                text.extend(b"--\n");
            }
            text.extend(&line.text);
        }
        Page {
            text: String::from_utf8_lossy(&text).into(),
            cursor: lines.last().and_then(|oldest| oldest.cursor),
            has_older: overflow.is_some(),
            is_cut,
            is_narrowed: self.is_narrowed,
        }
    }

    fn pick(&mut self, line: Line) {
        self.count += u64::from(line.counts);
        self.bytes += line.text.len();
        self.picked.push_back(line);
    }
}

impl From<End> for Found {
    fn from(end: End) -> Self {
        Self { page: Page::default(), end, notes: Vec::new() }
    }
}
