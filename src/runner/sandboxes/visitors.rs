//! Whose processes the host workspace may have. Tokens with different rights can share it.

use crate::protocol::rights::Rights;

/// By default, nothing is known of them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Visitors {
    /// The rights that all of them have.
    pub common: Rights,
    requests: u64,
}

impl Visitors {
    /// For a workspace that has no process yet.
    pub fn none() -> Self {
        Self { common: Rights::ALL, requests: 0 }
    }

    pub fn add(&mut self, rights: Rights) {
        *self = Self { common: self.common.intersection(rights), requests: self.requests + 1 };
    }
}
