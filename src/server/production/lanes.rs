//! Which requests to a gate wait for which. A change never waits for a read, and no client takes all of a lane.
//!
//! sshd allows ten sessions on a connection, and frees one a moment after it is closed. So each connection carries at
//! most eight requests: one has the reads, and the other has the changes and the questions about jobs.

use crate::protocol::gate::{Catalogue, Request};

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Lane {
    /// Reads can be slow, as a search of a log is.
    Reads,
    /// Questions about a job, and the catalogue. The gate answers them at once, unless it is asked to wait.
    Jobs,
    /// The gate starts a job or takes a decision, and answers at once.
    Changes,
}

/// How many of [`Lane::Jobs`] may wait for a job to end: in all, and for one client.
pub const MAX_WAITS: usize = 3;
pub const MAX_OWN_WAITS: usize = 2;

impl Lane {
    pub fn of(request: &Request, catalogue: &Catalogue) -> Self {
        match request {
            Request::Deploy(_)
            | Request::Restart(_)
            | Request::Rollback(_)
            | Request::Cancel(_)
            | Request::Passkey(_) => Self::Changes,
            Request::Job(_) | Request::Catalogue => Self::Jobs,
            Request::Status(_)
            | Request::Logs(_)
            | Request::Changes(_)
            | Request::ReadFile(_)
            | Request::Diff(_)
            | Request::Check(_)
            | Request::Health(_) => Self::Reads,
            Request::Action(action) => {
                let listed = catalogue.actions.iter().find(|listed| listed.name == action.name);
                let is_job = listed.is_none_or(|listed| !listed.read_only || listed.approval);
                if is_job { Self::Changes } else { Self::Reads }
            }
        }
    }

    /// The semaphores that a request passes, each with its size. All clients together leave room for the server's own
    /// requests, by which the owner's pages work.
    pub fn shares(self, client: Option<&str>) -> Vec<(String, usize)> {
        let (own, clients, all) = match self {
            Self::Reads => (4, 6, 8),
            Self::Jobs => (3, 4, 5),
            Self::Changes => (1, 2, 3),
        };
        let of_client =
            client.map(|client| [(format!("{self} of {client}"), own), (format!("{self} of clients"), clients)]);
        of_client.into_iter().flatten().chain([(format!("{self}"), all)]).collect()
    }
}
