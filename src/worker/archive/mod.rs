//! Files and trees as tar streams, for copies between workspaces and for downloads.

mod pack;
mod thread;
mod unpack;

pub use pack::pack;
pub use unpack::unpack;
