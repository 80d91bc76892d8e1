//! Tries a project's health check until it passes or its time is up.
//!
//! Each try has all the time that is left. One that takes long may hang, so another starts beside it.

use std::net::Shutdown;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use super::log::Log;
use crate::gate::command::{Ending, Tail};
use crate::gate::config::Config;
use crate::gate::helper::Call;
use crate::gate::step::Step;

/// Between a failed try and the next.
const PAUSE: Duration = Duration::from_millis(500);
/// A try runs alone for a third of the time limit, and for at least this long.
const MIN_TIME_ALONE: Duration = Duration::from_secs(10);

/// Returns why the project is not healthy. The log gets the output of one try.
pub fn failure(config: &Config, target: &str, log: &Log) -> Option<String> {
    let seconds = config.project(target).filter(|project| project.health.is_some())?.health_timeout_seconds.0 as u64;
    let (ending, printed) = try_for(config, target, Duration::from_secs(seconds))?;
    log.write(format!("== health check {}\n{}\n", ending.failure().unwrap_or("passed"), printed.trim_end()));
    ending.failure().map(|how| format!("The health check did not pass in {seconds} s; it last {how}."))
}

/// Returns the ending and the output of the try that passed, or else of the most telling one that failed.
fn try_for(config: &Config, target: &str, limit: Duration) -> Option<(Ending, String)> {
    let deadline = Instant::now() + limit;
    let (sender, results) = channel();
    // The tries that have not ended, each with its number and the socket by which to end it.
    let mut running = Vec::new();
    let mut started = 0;
    let mut next_start = Instant::now();
    let mut outcome: Option<(Ending, String)> = None;
    while outcome.as_ref().is_none_or(|(ending, _)| ending.failure().is_some()) {
        let now = Instant::now();
        if now >= next_start && (now < deadline || started == 0) {
            started += 1;
            next_start = now + (limit / 3).max(MIN_TIME_ALONE);
            let step = Step::Health { seconds: deadline.saturating_duration_since(now).as_secs_f64().ceil() as u64 };
            let call = Call::start(config, target, &step);
            let sender = sender.clone();
            running.push((started, call.as_ref().ok().and_then(|call| call.socket().ok())));
            std::thread::spawn(move || {
                let mut printed = Tail::new(2000);
                let ending = call.map_or_else(|ending| ending, |call| call.finish(&mut |bytes| printed.push(bytes)));
                sender.send((started, ending, printed.text()))
            });
        }
        if running.is_empty() && next_start >= deadline {
            break;
        }
        // A try always ends, by its own limit.
        let wait =
            if next_start < deadline && now < deadline { next_start.saturating_duration_since(now) } else { PAUSE };
        match results.recv_timeout(wait) {
            Ok((number, ending, printed)) => {
                running.retain(|(other, _)| *other != number);
                if number == started {
                    next_start = Instant::now() + PAUSE;
                }
                // One that the deadline has cut off says less than one that had failed before it.
                if ending.failure().is_none() || outcome.is_none() || Instant::now() < deadline {
                    outcome = Some((ending, printed));
                }
            }
            Err(_) if running.is_empty() && now >= deadline => break,
            Err(_) => {}
        }
    }
    for socket in running.into_iter().filter_map(|(_, socket)| socket) {
        // It may have just ended.
        let _ = socket.shutdown(Shutdown::Both);
    }
    outcome
}
