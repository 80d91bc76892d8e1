//! What the gate and the server agree on: the requests, how one is written, and the replies.

mod line;
mod reply;
pub mod request;

pub use line::{Line, Params};
pub use reply::*;
pub use request::{Request, RequestKind};

/// Rises when a server needs something that earlier gates lack, or the other way round.
pub const PROTOCOL: u32 = 2;
/// The exit status of a request that was refused. It is `EX_NOPERM`.
pub const REFUSED: u8 = 77;
