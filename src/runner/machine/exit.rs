//! How a workspace's connections leave it.

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    /// Any TCP connection goes through the runner, and programs need not know.
    Direct,
    /// Only what is sent to the HTTP proxy does, so programs are told of that.
    Proxy,
    /// It has the machine's own network.
    Machine,
}
