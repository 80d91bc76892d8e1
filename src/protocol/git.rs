//! How a job's git is led to the server.

use serde::{Deserialize, Serialize};

/// Tells a sandbox's worker the names of the repositories that it has now.
#[derive(Serialize, Deserialize)]
pub struct GiveRepositories(pub Vec<String>);

/// The header in which git sends a job's ticket.
pub const TICKET_HEADER: &str = "mcp-sandbox-job";
/// Goes before a remote's address where git was given an SSH URL.
pub const SSH_MARK: &str = "ssh/";

/// Has a job's git ask the server for some repositories, by way of a port of the worker. This only shows git the way:
/// the server decides what it gets.
#[derive(Serialize, Deserialize)]
pub struct GitRoute {
    /// Tells the server which job asks. It is of no use outside this workspace, or once the job has ended.
    pub ticket: String,
    pub remotes: Vec<Remote>,
}

#[derive(Serialize, Deserialize)]
pub struct Remote {
    pub name: String,
    /// The repository's path at the worker's port.
    pub address: String,
    /// The ways to write its URL, each without `.git`.
    pub spellings: Vec<String>,
    /// The repository's URLs are redirected only if [`GiveRepositories`] has named it.
    pub must_be_given: bool,
}
