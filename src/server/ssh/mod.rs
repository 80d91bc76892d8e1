//! SSH keys and connections. Only this module knows the SSH library.

mod connection;
mod keys;

pub use connection::{Connection, Login, Session};
pub use keys::{HostKey, Key};
