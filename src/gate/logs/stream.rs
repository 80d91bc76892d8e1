//! The lines that a log's command prints, without secrets or colour codes.

use std::io::{BufRead, BufReader, Read};
use std::time::Instant;

use crate::base::text::one_line;
use crate::gate::command::Ending;
use crate::gate::config::Config;
use crate::gate::helper::Call;
use crate::gate::step::Step;

/// A longer line comes in pieces.
const MAX_LINE: u64 = 16 << 10;

pub struct Stream {
    reader: BufReader<Call>,
    deadline: Instant,
    last: Vec<u8>,
}

pub enum End {
    Whole,
    OutOfTime,
    /// The command failed. The fields are the error, and the last line that it printed.
    Failed(String, String),
}

impl Stream {
    pub fn start(config: &Config, target: &str, step: &Step, deadline: Instant) -> Result<Self, Ending> {
        let mut call = Call::start(config, target, step)?;
        call.set_deadline(deadline);
        Ok(Self { reader: BufReader::with_capacity(64 << 10, call), deadline, last: Vec::new() })
    }

    /// Returns the next line, with its line break.
    pub fn next_line(&mut self) -> Option<&[u8]> {
        if Instant::now() > self.deadline || self.reader.fill_buf().ok()?.is_empty() {
            return None;
        }
        self.last.clear();
        self.reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut self.last).ok()?;
        Some(&self.last)
    }

    /// Returns why there is no next line.
    pub fn end(self) -> End {
        if Instant::now() >= self.deadline {
            return End::OutOfTime;
        }
        let ending = self.reader.into_inner().finish(&mut |_| ());
        let last = one_line(String::from_utf8_lossy(&self.last).trim_end(), 1000);
        ending.failure().map_or(End::Whole, |how| End::Failed(format!("The command {how}."), last))
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        Self::Failed(format!("The command {}.", ending.failure().unwrap_or_default()), String::new())
    }
}
