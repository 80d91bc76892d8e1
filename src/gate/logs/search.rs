//! The reply to `logs`.

use std::time::{Duration, Instant};

use super::page::Found;
use super::query::Query;
use super::stream::End;
use super::{journal, own};
use crate::gate::config::{Config, Project};
use crate::protocol::gate::Output;

pub fn search(config: &Config, target: &str, query: &Query, limit: Duration) -> Output {
    let is_journal = config.project(target).is_some_and(Project::reads_journal);
    let search = if is_journal { journal::search } else { own::search };
    let Found { page, end, mut notes } = search(config, target, query, Instant::now() + limit);
    let mut output = page.text;
    let error = match end {
        End::Failed(error, last) => {
            if query.pattern.is_some() || output.is_empty() {
                output += &last;
            }
            Some(error)
        }
        End::OutOfTime if !is_journal => {
            Some(format!("The command did not finish in {} s, so the newest lines may be missing.", limit.as_secs()))
        }
        End::OutOfTime | End::Whole => None,
    };
    let cursor = if page.has_older && error.is_none() { page.cursor } else { None };
    if page.is_cut {
        notes.push("Earlier output is cut, for its size.".into());
    }
    if page.is_narrowed {
        notes.push("A match has less context than was asked for, so that it fits.".into());
    }
    if output.is_empty() && error.is_none() {
        let unit = config.project(target).and_then(|project| project.unit.as_ref());
        notes.push(match (query.pattern.is_some() || query.has_times(), query.cursor, unit) {
            (true, ..) => "No line matches.".into(),
            (_, Some(_), _) => "There are no older lines.".into(),
            (.., Some(unit)) if is_journal => format!("The journal has no line of {unit}."),
            _ => "The log is empty.".into(),
        });
    }
    if cursor.is_some() && !notes.is_empty() {
        notes.push("For older lines, ask the same again with `cursor`.".into());
    }
    Output {
        error,
        cursor: cursor.map(|cursor| cursor.to_string()),
        message: (!notes.is_empty()).then(|| notes.join(" ")),
        output: Some(output),
        ..Output::default()
    }
}
