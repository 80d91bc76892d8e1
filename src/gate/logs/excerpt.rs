//! What a project has logged since a job began, for the reply if that job fails.

use std::time::Duration;

use super::query::Query;
use super::search::search;
use crate::base::time::{Time, now};
use crate::gate::command::Tail;
use crate::gate::config::Config;
use crate::protocol::gate::RequestKind;

/// Short, since the rollback after a failed deploy waits for the excerpt.
const LIMIT: Duration = Duration::from_secs(5);
const LINES: u64 = 100;
const MAX_BYTES: usize = 4000;

pub struct Excerpt<'a> {
    config: &'a Config,
    target: &'a str,
    began: Time,
    /// The end of the owner's own log at that time. Its lines need have no times.
    before: Option<String>,
}

impl<'a> Excerpt<'a> {
    /// When it `is_urgent`, no command runs now, and the excerpt may have older lines too.
    pub fn begin(config: &'a Config, target: &'a str, is_urgent: bool) -> Self {
        let has_own = config.project(target).is_some_and(|project| project.logs.is_some());
        let before = (has_own && !is_urgent).then(|| search(config, target, &Query::last(LINES), LIMIT));
        Self { config, target, began: now(), before: before.and_then(|log| log.output) }
    }

    /// The excerpt, below a heading. `None` if the project has no log.
    pub fn text(&self) -> Option<String> {
        let project =
            self.config.project(self.target).filter(|project| project.offers().contains(&RequestKind::Logs))?;
        let query = Query { since: project.reads_journal().then_some(self.began), ..Query::last(LINES) };
        let log = search(self.config, self.target, &query, LIMIT);
        let all = log.output.unwrap_or_default();
        let mut tail = Tail::new(MAX_BYTES);
        tail.push(new_part(self.before.as_deref().unwrap_or_default(), &all).as_bytes());
        let heading = match (log.error, tail.text().is_empty(), query.since.is_some() || self.before.is_some()) {
            (Some(error), ..) => format!("the app's log could not be read. {error}"),
            (None, true, _) => "the app has logged nothing since the job began".into(),
            (None, false, true) => "the app's log since the job began".into(),
            (None, false, false) => "the end of the app's log".into(),
        };
        Some(format!("== {heading}\n{}", tail.text()).trim_end().to_owned() + "\n")
    }
}

/// `after`, without the lines at its start that `before` ends with.
fn new_part<'a>(before: &str, after: &'a str) -> &'a str {
    let mut starts = [0].into_iter().chain(before.match_indices('\n').map(|(at, _)| at + 1));
    starts.find_map(|start| after.strip_prefix(before.get(start..)?)).unwrap_or(after)
}
