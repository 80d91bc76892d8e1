//! The listed repositories: their credentials, their mirrors, and the rules for a push. Stock git does the transport.

mod commit;
mod lfs;
mod mirror;
mod names;
mod process;
mod quarantine;
mod read;
mod refs;
mod repositories;
mod rules;
mod scratch;
mod ticket;
mod upstream;
mod views;
mod workflows;

pub use commit::{Change, Commit, NewCommit, lfs_refusal};
pub use lfs::{LfsObject, MEDIA_TYPE, Operation, POINTER_START, Plan};
pub use names::{check_branch, check_path, is_id};
pub use quarantine::{Checked, Quarantine};
pub use read::{Entry, MAX_FILE};
pub use refs::{NO_ID, Refs, Update};
pub use repositories::{Repositories, Repository};
pub use ticket::{Ticket, Tickets};
pub use upstream::read_token;
pub use views::View;
