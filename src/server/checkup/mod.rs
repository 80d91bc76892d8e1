//! What `doctor`'s checks work with: the report, and a client of the running server.

pub mod client;

use std::io::Write;

use crate::base::text::one_line;
use crate::protocol::gate::Level;

#[derive(Default)]
pub struct Report {
    pub failures: usize,
}

impl Report {
    /// Prints one line, and returns whether the check passed.
    pub fn line(&mut self, check: &str, result: anyhow::Result<String>) -> bool {
        match &result {
            Ok(seen) => self.print(Level::Ok, check, seen),
            Err(error) => self.print(Level::Fail, check, &format!("{error:#}")),
        }
        result.is_ok()
    }

    pub fn print(&mut self, level: Level, check: &str, text: &str) {
        print_line(&format!("{:4}  {check}: {}", level.label(), one_line(text, 1500)));
        self.failures += usize::from(level == Level::Fail);
    }
}

pub fn print_line(line: &str) {
    // Whoever reads the output, such as `head`, may have gone. The checks must still end, and remove their client.
    if let Err(error) = writeln!(std::io::stdout(), "{line}")
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        tracing::warn!("cannot print the report: {error}");
    }
}
