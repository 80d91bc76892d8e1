//! How a sandbox's worker asks the installer for a set of packages.

use std::sync::Arc;

use super::interpreter::Interpreter;
use crate::protocol::connection::Connection;
use crate::protocol::error::Result;
use crate::protocol::packages::{Fetch, Fetched, SetId};
use crate::protocol::request::broken;
use crate::protocol::stream::Message;
use crate::protocol::worker::Outbound;
use crate::worker::jobs::Task;

pub const CACHED: &str = "Taken from the cache.\n";

/// One attempt to install a list.
pub struct Install<'a> {
    pub task: &'a Task,
    pub runner: &'a Arc<Connection>,
    pub interpreter: &'a Interpreter,
    /// The set that the sandbox goes on using if this fails.
    pub in_use: Option<SetId>,
}

impl Install<'_> {
    /// Adds to the job's log of the install.
    pub async fn fetch(&self, packages: &[String], is_resolved: bool) -> Result<Option<SetId>> {
        let Interpreter { ecosystem, id, .. } = self.interpreter;
        let request = Fetch {
            ecosystem: *ecosystem,
            packages: packages.into(),
            is_resolved,
            interpreter: id.clone(),
            in_use: self.in_use.clone(),
        };
        let exchange = async {
            let send = async {
                let mut stream = self.runner.open().await?;
                stream.writer.send(Message::encode(&Outbound::Fetch)?)?;
                stream.writer.send_last(Message::encode(&request)?).map(|()| stream)
            };
            send.await.map_err(broken)?.reply_to::<Fetch>().await
        };
        let Some(Fetched { set, log }) = self.task.unless_ended(exchange).await?? else { return Ok(None) };
        self.log(log.as_deref().unwrap_or(CACHED));
        Ok(Some(set))
    }

    pub fn log(&self, text: &str) {
        self.task.update(|outcome| outcome.install_log += text);
    }
}
