//! A workspace's only way out: streams that its worker opens, each of which passes one policy.

mod connections;
mod peers;
mod policy;
mod proxy;
mod traffic;

pub use connections::{Capacity, Egress};
pub use peers::{PeerConnection, Peers};
pub use policy::{Policy, Refusal};
pub use traffic::Traffic;
