//! The cluster in which sandboxes run as pods. It is the only module, beside its configuration, that knows Kubernetes.
//!
//! The runner asks for each step. It may share its user with the agent, so it names only ids, a size and an allowed image.
//!
//! The worker's connection is an `exec`, since `attach` would copy every reply into the node's log.

mod api;
mod checks;
mod claims;
mod manifests;
mod pods;
mod policy;
mod service;
mod stage;
mod start;
mod supplies;

pub use api::{Cluster, client};
