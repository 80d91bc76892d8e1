//! What is asked of a log.

use std::fmt;
use std::time::Duration;

use regex::bytes::{Regex, RegexBuilder};

use crate::base::text::one_line;
use crate::base::time::Time;

pub const MAX_CONTEXT: u64 = 200;
const MAX_PATTERN: usize = 500;
/// Matching takes time in proportion to this, times the length of the text.
const MAX_COMPILED: usize = 200_000;

#[derive(Debug)]
pub struct Query {
    /// How many lines to return. With a pattern, only the matches count.
    pub lines: u64,
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub pattern: Option<Regex>,
    pub context: usize,
    pub cursor: Option<Cursor>,
}

/// The oldest line that was shown. A log grows between two calls, so a count from its end would not do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cursor {
    /// The last line's time in microseconds, and how many lines of that time were shown.
    Journal { micros: u64, shown: u64 },
    /// The last line's index if that is known, how many lines there were from it on, and its hash.
    Own { index: Option<u64>, from_end: u64, hash: u64 },
}

impl Query {
    pub fn last(lines: u64) -> Self {
        Self { lines, since: None, until: None, pattern: None, context: 0, cursor: None }
    }

    pub fn has_times(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    pub fn is_in_range(&self, time: Time) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time <= until)
    }
}

impl Cursor {
    pub fn parse(text: &str) -> Option<Self> {
        let number = |digits| u64::from_str_radix(digits, 16).ok().filter(|&number| number < 1 << 60);
        Some(match text.split('-').collect::<Vec<_>>().as_slice() {
            ["j", micros, shown] => Self::Journal { micros: number(micros)?, shown: number(shown)? },
            ["t", from_end, hash] => Self::Own { index: None, from_end: number(from_end)?, hash: number(hash)? },
            ["i", index, from_end, hash] => {
                Self::Own { index: Some(number(index)?), from_end: number(from_end)?, hash: number(hash)? }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Journal { micros, shown } => write!(f, "j-{micros:x}-{shown:x}"),
            Self::Own { index: None, from_end, hash } => write!(f, "t-{from_end:x}-{hash:x}"),
            Self::Own { index: Some(index), from_end, hash } => write!(f, "i-{index:x}-{from_end:x}-{hash:x}"),
        }
    }
}

/// A time ago, such as `15m`, or one in RFC 3339.
pub fn parse_time(text: &str, now: Time) -> Option<Time> {
    let ago = |duration: Duration| now.saturating_sub_unsigned(duration.as_secs());
    let exact = || Some(chrono::DateTime::parse_from_rfc3339(text).ok()?.timestamp());
    // `15M` would be months.
    humantime::parse_duration(&text.to_ascii_lowercase()).ok().map(ago).or_else(exact).map(|time| time.max(0))
}

pub fn parse_pattern(text: &str) -> Result<Regex, String> {
    if text.len() > MAX_PATTERN {
        return Err(format!("`match` is over {MAX_PATTERN} bytes."));
    }
    // With Unicode, a class such as \w is a thousand times the size.
    let is_unicode = !text.is_ascii() || text.contains("\\p") || text.contains("\\P");
    RegexBuilder::new(text).unicode(is_unicode).size_limit(MAX_COMPILED).build().map_err(|error| match error {
        regex::Error::CompiledTooBig(_) => "`match` would be too slow. Use fewer or smaller repetitions.".into(),
        error => {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!(
                "`match` is not a regular expression: {}. Put \\ before a ( [ {{ * + or ? that is meant as text.",
                one_line(cause, 200)
            )
        }
    })
}
