//! Container images: the server pulls them, since it has the credentials, and the runner unpacks and keeps them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// The image's full name, such as `docker.io/library/python:3.12-slim`.
    pub name: String,
    /// What the registry had under that name. It may be that of an index of several architectures.
    pub digest: String,
    pub id: ImageId,
    /// Each as `NAME=value`.
    pub env: Vec<String>,
    /// An image of format 2 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// Its files have the owners that its layers name. Otherwise all are root's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_owners: bool,
}

/// What a container engine would run. The agent is told, and decides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// For a shell. It enters the image's working directory first.
    pub command: Option<String>,
    pub user: Option<String>,
    /// The TCP ports that it exposes.
    pub ports: Vec<u16>,
}

/// Names an unpacked image. It is a SHA-256, from the manifest for this host's architecture.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct ImageId(String);

/// The image that was last stored under this name.
#[derive(Serialize, Deserialize)]
pub struct FindImage(pub String);

/// The reply says whether the layers are needed. If so, the caller sends them, one after the other. The image is kept
/// only if they end cleanly, and a second reply says whether it has been.
#[derive(Serialize, Deserialize)]
pub struct ImportImage {
    pub image: Image,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

/// A tar archive.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layer {
    pub bytes: u64,
    pub compression: Compression,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl TryFrom<String> for ImageId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_hash = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash { Ok(Self(text)) } else { Err("that is not the id of an image") }
    }
}
