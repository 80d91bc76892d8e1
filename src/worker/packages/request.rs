//! How a sandbox's worker asks the installer for a set of packages.

use std::net::Ipv4Addr;
use std::path::Path;

use tokio::net::TcpListener;

use super::interpreter::Interpreter;
use super::tree::cannot_store;
use crate::protocol::error::Result;
use crate::protocol::packages::{CACHE, Fetch, Fetched, SETS, SetId};
use crate::protocol::request::{broken, lost};
use crate::protocol::stream::Message;
use crate::protocol::worker::Outbound;
use crate::worker::jobs::Task;
use crate::worker::network::outbound;
use crate::worker::runner::Runner;

pub const CACHED: &str = "Taken from the cache.\n";

/// One attempt to install a list.
pub struct Install<'a> {
    pub task: &'a Task,
    pub runner: &'a Runner,
    pub interpreter: &'a Interpreter,
    /// The set that the sandbox goes on using if this fails.
    pub in_use: Option<SetId>,
}

impl Install<'_> {
    /// `None` if the cache has nothing for this workspace, as for an image. Adds to the job's log of the install.
    pub async fn fetch(&self, packages: &[String], is_resolved: bool) -> Result<Option<SetId>> {
        let Interpreter { ecosystem, id, .. } = self.interpreter;
        let request = Fetch {
            ecosystem: *ecosystem,
            packages: packages.into(),
            is_resolved,
            interpreter: Path::new(CACHE).join(SETS).exists().then(|| id.clone()),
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

    /// Runs `work` with the URL of a loopback port, at which the installer serves the registries.
    pub async fn with_index<T, F: Future<Output = Result<T>>>(&self, work: impl FnOnce(String) -> F) -> Result<T> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(cannot_store)?;
        let index = format!("http://{}/", listener.local_addr().map_err(cannot_store)?);
        tokio::select! {
            done = work(index) => done,
            _ = outbound::serve(listener, Outbound::Index, self.runner.clone()) => Err(lost()),
        }
    }

    pub fn log(&self, text: &str) {
        self.task.update(|outcome| outcome.install_log += text);
    }
}
