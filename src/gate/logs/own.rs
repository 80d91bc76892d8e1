//! Searches what the owner's `logs` command prints, which is from old to new.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use super::page::{Found, Line, Picker};
use super::query::{Cursor, Query};
use super::stream::{End, Stream};
use super::times::TimeReader;
use crate::gate::config::Config;
use crate::gate::step::Step;

/// What `{lines}` is for a search.
const WINDOW: u64 = 5_000_000;

/// A line's place in the log.
#[derive(Clone, Copy)]
struct Position {
    index: u64,
    /// How many lines there are from this one on.
    from_end: u64,
}

struct Scan {
    found: Found,
    /// How many lines the log has.
    total: u64,
}

pub fn search(config: &Config, target: &str, query: &Query, deadline: Instant) -> Found {
    let takes_lines =
        config.project(target).and_then(|project| project.logs.as_ref()).is_some_and(|logs| logs.uses("lines"));
    let start = |lines| Stream::start(config, target, &Step::Logs { lines }, deadline).map_err(End::from);
    let found = || {
        if query.pattern.is_none() && !query.has_times() && query.cursor.is_none() {
            // What `lines` means is then the command's own business.
            let Scan { mut found, total } = scan(start(query.lines)?, query, None, u64::MAX);
            if takes_lines && let Some(Cursor::Own { index, .. }) = &mut found.page.cursor {
                *index = None;
                found.page.has_older |= total >= query.lines;
            }
            return Ok(found);
        }
        let stop = query.cursor.map(|cursor| locate(start(WINDOW)?, cursor)).transpose()?;
        let Scan { mut found, total } = scan(start(WINDOW)?, query, stop, query.lines);
        if takes_lines && total >= WINDOW && !found.page.has_older {
            found.notes.push(format!("Only the log's last {WINDOW} lines were searched."));
        }
        Ok(found)
    };
    found().unwrap_or_else(|end: End| end.into())
}

/// Searches the lines before `stop`, or all of them.
fn scan(mut stream: Stream, query: &Query, stop: Option<Position>, max_count: u64) -> Scan {
    let mut picker = Picker::new(query, max_count);
    let mut times = TimeReader::default();
    // The time of the last line that had one, and how many lines without a time have followed it.
    let mut time = None;
    let mut untimed = 0;
    let mut total = 0;
    let has_stopped = |total| stop.is_some_and(|stop| total >= stop.index);
    while !has_stopped(total)
        && let Some(text) = stream.next_line()
    {
        total += 1;
        // A line without a time belongs to the one before it, as those of a traceback do.
        let own = if query.has_times() { times.read(text) } else { None };
        untimed = if own.is_some() { 0 } else { untimed + 1 };
        // The lines before the first time were picked unchecked. They are dropped if they may be out of range.
        if let Some(own) = own
            && time.replace(own).is_none()
            && (query.since.is_some() || !query.is_in_range(own))
        {
            picker = Picker::new(query, max_count);
        }
        if time.is_none_or(|time| query.is_in_range(time)) {
            picker.push(Line { number: total - 1, text: text.into(), cursor: None, counts: true });
            picker.forget_oldest();
        }
    }
    let end = if has_stopped(total) { End::Whole } else { stream.end() };

    let after = stop.map_or(0, |stop| stop.from_end);
    for line in &mut picker.picked {
        let from_end = after + total - line.number;
        line.cursor = Some(Cursor::Own { index: Some(line.number), from_end, hash: hash(&line.text) });
    }
    picker.picked.make_contiguous().reverse();
    let page = picker.page();
    let mut notes = Vec::new();
    if query.has_times() && time.is_none() && total > 0 {
        notes.push(
            "This log's lines have no times that the gate can read, so `since` and `until` were NOT applied.".into(),
        );
    }
    if untimed > 0 && stop.is_none() && time.zip(query.since).is_some_and(|(time, since)| time < since) {
        notes.push(format!(
            "The log's last {untimed} line(s) have no time, so `since` has left them out, but they may be new. \
             Ask without `since` to see them."
        ));
    }
    Scan { found: Found { page, end, notes }, total: total + after }
}

/// Finds the cursor's line again. Among equal lines it errs towards the newer, so that none is skipped.
fn locate(mut stream: Stream, cursor: Cursor) -> Result<Position, End> {
    let lost =
        || End::Failed("The log no longer has that cursor's line. Ask again without `cursor`.".into(), String::new());
    let Cursor::Own { index, from_end, hash: wanted } = cursor else { return Err(lost()) };
    // `near` has the equal lines that may yet turn out to be too near the end. `best` is the newest that is not.
    let mut near = VecDeque::new();
    let mut best = None;
    let mut total = 0;
    while let Some(text) = stream.next_line() {
        if hash(text) == wanted {
            if index == Some(total) {
                return Ok(Position { index: total, from_end });
            }
            near.push_back(total);
        }
        total += 1;
        best = near.pop_front_if(|&mut candidate| total - candidate >= from_end.min(WINDOW)).or(best);
    }
    match stream.end() {
        End::Whole => best.map(|index| Position { index, from_end: total - index }).ok_or_else(lost),
        end => Err(end),
    }
}

/// Ignores the end of the line, since the log's last line may get its line break later.
fn hash(text: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.trim_ascii_end());
    hasher.finish() >> 24
}
