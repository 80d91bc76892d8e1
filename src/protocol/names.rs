//! Names and ids, checked once where they are made.

use serde::{Deserialize, Serialize};

use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::text::{is_name, one_line};
use crate::protocol::error::{Error, Result};

/// A sandbox's peers reach it at its name with this ending.
pub const PEER_DOMAIN: &str = ".sandbox";

/// Safe as a file's name. A later sandbox can have the same one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct SandboxName(String);

impl SandboxName {
    pub fn parse(name: &str) -> Result<Self> {
        if !is_name(name, 64) {
            return Err(Error::not_found(format!(
                "There is no sandbox `{}`. A name has only letters, digits, - and _.",
                one_line(name, 64)
            )));
        }
        Ok(Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SandboxName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::parse(&name)
    }
}

/// Safe as a part of a file's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct SnapshotName(String);

impl TryFrom<String> for SnapshotName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        if !is_name(&name.replace('.', "-"), 40) {
            return Err(Error::invalid(format!(
                "`{}` cannot be a snapshot's name. Use up to 40 letters, digits, dots, - and _, starting with a letter or digit.",
                one_line(&name, 64)
            )));
        }
        Ok(Self(name))
    }
}

/// One sandbox, and no later one of the same name: 16 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct SandboxId(String);

impl SandboxId {
    pub fn random() -> Self {
        Self(hex(&random::<8>()))
    }

    /// Derives an id for a sandbox whose record has none. It is the same at every start of the runner.
    pub fn from_name(name: &str) -> Self {
        Self(hex(sha256(name).split_at(8).0))
    }
}

impl TryFrom<String> for SandboxId {
    type Error = &'static str;

    fn try_from(id: String) -> std::result::Result<Self, Self::Error> {
        let is_id = id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_id { Ok(Self(id)) } else { Err("an id has 16 hexadecimal digits") }
    }
}

/// 48 random bits, written as 12 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[display("{_0:012x}")]
pub struct JobId(pub u64);

impl JobId {
    pub const MAX: u64 = crate::base::process::MAX_MARK;

    pub fn random() -> Self {
        Self(u64::from_be_bytes(random()) & Self::MAX)
    }

    pub fn parse(text: &str) -> Option<Self> {
        if text.len() != 12 {
            return None;
        }
        u64::from_str_radix(text, 16).ok().map(Self)
    }
}
