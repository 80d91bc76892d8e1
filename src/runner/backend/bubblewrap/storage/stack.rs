//! `layers.json`: the layers that a sandbox and its snapshots are made of.
//!
//! To save, restore or fork is to replace this one file. So a crash leaves the old state or the new.
//!
//! A new sandbox without an image has plain directories. Its first snapshot or fork moves them into `.layers`, and puts
//! an empty layer on top. A restore or a fork puts a new empty layer on a snapshot's layers. An image is a single
//! layer. The upper layer holds a copy of the stack, which protects the others while the sandbox's directory has been
//! moved away.

use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::time::Time;
use crate::protocol::image::ImageId;
use crate::protocol::names::SnapshotName;
use crate::runner::backend::kubernetes::has_claims;
use crate::runner::backend::state_file;

pub const FILE: &str = "layers.json";
const MAX_BYTES: u64 = 32 << 20;

/// The name of a layer's directory: 16 hexadecimal digits, or an image's 64.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LayerId(String);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stack {
    /// Read-only, and perhaps shared. The lowest first.
    pub lower: Vec<LayerId>,
    /// What the sandbox writes to. It is made when the sandbox starts.
    pub upper: LayerId,
    /// The layer that the sandbox's plain directories become. They are moved after this file has been saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first: Option<LayerId>,
    pub snapshots: Vec<Saved>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Saved {
    pub name: SnapshotName,
    pub created: Time,
    pub layers: Vec<LayerId>,
}

impl Stack {
    pub fn on(lower: Vec<LayerId>) -> Self {
        Self { lower, upper: LayerId::random(), first: None, snapshots: Vec::new() }
    }

    /// `None` for a sandbox that has plain directories.
    pub fn read(sandbox: &Path) -> io::Result<Option<Self>> {
        read_json(&sandbox.join(FILE))
    }

    /// Like [`Self::read`], but fails for a sandbox that has neither a stack nor plain directories. Its files are in
    /// layers that nothing names any more.
    pub fn read_unless_lost(sandbox: &Path) -> io::Result<Option<Self>> {
        // In this order, a sandbox that is created, gets its first stack or is deleted meanwhile is not taken for lost.
        let had_record = state_file::has_record(sandbox);
        let is_plain = sandbox.join("workspace").exists();
        let stack = Self::read(sandbox)?;
        if stack.is_none() && !is_plain && had_record && state_file::has_record(sandbox) && !has_claims(sandbox) {
            return Err(io::Error::other(format!(
                "{} is missing. The layers that it named are kept: the owner can restore it from a backup, \
                 or find them with `mcp-sandbox doctor`",
                sandbox.join(FILE).display()
            )));
        }
        Ok(stack)
    }

    /// What the sandbox shows, with the lowest layer first.
    pub fn current(&self) -> Vec<LayerId> {
        self.lower.iter().chain([&self.upper]).cloned().collect()
    }

    /// Some may come twice.
    pub fn all_layers(&self) -> impl Iterator<Item = &LayerId> {
        self.lower.iter().chain([&self.upper]).chain(self.snapshots.iter().flat_map(|saved| &saved.layers))
    }
}

/// Returns `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match state_file::read_json(path, MAX_BYTES) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        read => read,
    }
}

impl LayerId {
    pub fn random() -> Self {
        Self(hex(&random::<8>()))
    }

    pub fn of_image(image: &ImageId) -> Self {
        Self(image.to_string())
    }

    pub fn is_image(&self) -> bool {
        self.0.len() == 64
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for LayerId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_id = matches!(text.len(), 16 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_id { Ok(Self(text)) } else { Err("that is not the id of a layer") }
    }
}
