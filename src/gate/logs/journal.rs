//! Searches a unit's journal from new to old, and stops once the page is full.

use std::time::Instant;

use super::page::{Found, Line, Picker};
use super::query::{Cursor, Query};
use super::stream::{End, Stream};
use crate::gate::config::Config;
use crate::gate::step::Step;

/// The journal seeks by the time at which it got an entry, but shows the time at which that was sent. This much may lie
/// between the two.
const LAG_SECONDS: u64 = 10;
const MAX_ENTRY: usize = 1 << 20;

/// One entry of the journal, with its lines in the order in which they were written.
#[derive(Default)]
struct Entry {
    micros: u64,
    lines: Vec<Vec<u8>>,
    bytes: usize,
}

struct Search<'a> {
    query: &'a Query,
    picker: Picker<'a>,
    /// The `position` of the query's cursor, until that line has gone by.
    skip_to: Option<(u64, u64)>,
    /// The time of the last line, and how many lines have had it.
    position: (u64, u64),
    number: u64,
}

pub fn search(config: &Config, target: &str, query: &Query, deadline: Instant) -> Found {
    let skip_to = match query.cursor {
        Some(Cursor::Journal { micros, shown }) => Some((micros, shown)),
        _ => None,
    };
    let ends = [query.until.map(|until| until as u64 + 1), skip_to.map(|(micros, _)| micros / 1_000_000 + LAG_SECONDS)];
    let step = Step::Journal { since: query.since.map(|since| since as u64), until: ends.into_iter().flatten().min() };
    let mut stream = match Stream::start(config, target, &step, deadline) {
        Ok(stream) => stream,
        Err(ending) => return End::from(ending).into(),
    };
    let mut search = Search { query, picker: Picker::new(query, query.lines), skip_to, position: (0, 0), number: 0 };
    let mut entry = Entry::default();
    while !search.picker.is_full()
        && let Some(line) = stream.next_line()
    {
        let is_whole = entry.lines.last().is_none_or(|last| last.ends_with(b"\n"));
        // journalctl indents a message's further lines. Anything else without a time is its own remark.
        if is_whole && !line.starts_with(b" ") {
            let micros = micros(line).unwrap_or(entry.micros);
            search.add(std::mem::replace(&mut entry, Entry { micros, ..Entry::default() }));
        }
        entry.push(line);
    }
    let end = if search.picker.is_full() { End::Whole } else { stream.end() };
    if matches!(end, End::Whole) {
        search.add(entry);
    }
    let Search { picker, skip_to, position: (micros, shown), .. } = search;
    let mut page = picker.page();
    let mut notes = Vec::new();
    if matches!(end, End::OutOfTime) && !page.has_older {
        page.has_older = true;
        page.cursor =
            if skip_to.is_none() && micros > 0 { Some(Cursor::Journal { micros, shown }) } else { query.cursor };
        notes.push("The time ran out before the oldest lines were searched.".into());
    }
    Found { page, end, notes }
}

impl Entry {
    fn push(&mut self, line: &[u8]) {
        let had_room = self.bytes <= MAX_ENTRY;
        self.bytes += line.len();
        if had_room {
            self.lines
                .push(if self.bytes <= MAX_ENTRY { line } else { "[… the rest is over 1 MB …]\n".as_bytes() }.into());
        }
    }
}

impl Search<'_> {
    /// Gives an entry's lines to the picker, last line first.
    fn add(&mut self, Entry { micros, lines, .. }: Entry) {
        for (index, text) in lines.into_iter().enumerate().rev() {
            let shown = if self.position.0 == micros { self.position.1 + 1 } else { 1 };
            self.position = (micros, shown);
            // That line may have been vacuumed since.
            self.skip_to.take_if(|(wanted, _)| micros + LAG_SECONDS * 1_000_000 < *wanted);
            if self.skip_to.is_some() {
                self.skip_to.take_if(|wanted| *wanted == self.position);
                continue;
            }
            // journalctl is asked in whole seconds, and goes by another clock than the one that it shows.
            if micros > 0 && !self.query.is_in_range((micros / 1_000_000) as i64) {
                continue;
            }
            self.number += 1;
            let cursor = (micros > 0).then_some(Cursor::Journal { micros, shown });
            self.picker.push(Line { number: self.number, text, cursor, counts: index == 0 });
        }
    }
}

fn micros(line: &[u8]) -> Option<u64> {
    let word = std::str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?;
    // Before version 255, systemd writes the zone without a colon.
    let time: chrono::DateTime<chrono::FixedOffset> = word.parse().ok()?;
    time.timestamp_micros().try_into().ok()
}
