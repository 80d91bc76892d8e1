//! A sandbox's only way out: streams that its worker opens, which the runner serves as an HTTP proxy.

mod policy;
mod proxy;

pub use policy::Policy;
pub use proxy::{Capacity, Proxy, Traffic};
