//! Every step runs in a helper, `mcp-sandbox-gate step`, at the other end of a socket.
//!
//! If the configuration names a socket, systemd starts the helper as the project's user, so deployed code
//! never runs as the gate's account, and the gate needs no privilege. If not, it is a child process.

mod call;
mod filter;
mod order;
mod probe;
mod serve;
mod sources;

pub use call::{Call, capture, run};
pub use order::{Order, SourceOrder};
pub use serve::serve;
pub use sources::new_name as new_source_name;
