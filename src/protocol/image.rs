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
}

/// The SHA-256 of the manifest for this host's architecture.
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
