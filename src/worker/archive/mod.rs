//! Files and trees as tar streams, for copies between workspaces and for downloads.

mod pack;
mod thread;
pub mod unpack;

pub use pack::pack;
pub use unpack::unpack;
