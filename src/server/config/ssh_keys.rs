//! The server's own SSH keys, and the pinned ones of other hosts.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::anyhow;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{Algorithm, PrivateKey, PublicKey};
use serde::Deserialize;

use crate::base::crypto::random;
use crate::base::toml::read_text;

pub struct Key {
    pub private: Arc<PrivateKey>,
    /// The file's content, which is secret.
    pub text: String,
}

impl Key {
    /// Reads a key, which is made first if there is none.
    pub fn read_or_generate(path: &Path) -> anyhow::Result<Self> {
        if !path.exists() {
            let key = PrivateKey::new(Ed25519Keypair::from_seed(&random()).into(), "mcp-sandbox")?;
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(key.to_openssh(LineEnding::LF)?.as_bytes())?;
            file.as_file().sync_all()?;
            // If another process was quicker, its key stands. Any other failure shows in the read.
            let _ = file.persist_noclobber(path);
        }
        Self::read(path)
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = read_text(path)?
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .fold(String::new(), |text, line| text + line + "\n");
        let private = russh::keys::decode_secret_key(&text, None).map_err(|cause| {
            anyhow!(
                "{} is not an SSH private key without a passphrase ({cause}). Make one with: ssh-keygen -t ed25519 -N ''",
                path.display()
            )
        })?;
        Ok(Self { private: Arc::new(private), text })
    }

    /// The line for production's authorized keys.
    pub fn public(&self) -> anyhow::Result<String> {
        Ok(PublicKey::new(self.private.public_key().key_data().clone(), "mcp-sandbox").to_openssh()?)
    }
}

/// The keys that a host may present. There is no trust on first use.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct HostKey(Vec<PublicKey>);

impl HostKey {
    pub fn accepts(&self, key: &PublicKey) -> bool {
        self.0.iter().any(|pinned| pinned.key_data() == key.key_data())
    }

    /// The lines of a `known_hosts` file in which the host has this name.
    pub fn known_hosts(&self, name: &str) -> anyhow::Result<String> {
        self.0.iter().map(|key| Ok(format!("{name} {}\n", key.to_openssh()?))).collect()
    }

    /// Only the pinned keys' algorithms are offered, or a host with several keys might present one that is not pinned.
    pub fn algorithms(&self) -> Vec<Algorithm> {
        let signing = |algorithm| match algorithm {
            Algorithm::Rsa { .. } => Algorithm::Rsa { hash: Some(russh::keys::HashAlg::Sha512) },
            other => other,
        };
        let mut algorithms: Vec<Algorithm> = self.0.iter().map(PublicKey::algorithm).map(signing).collect();
        algorithms.sort_by_key(|algorithm| *algorithm != Algorithm::Ed25519);
        algorithms
    }
}

/// Takes a `.pub` file's line, or `ssh-keyscan`'s output with its host names and comments.
impl TryFrom<String> for HostKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let key_in = |line: &str| {
            // Such as `@revoked` or `@cert-authority`, which give the key another meaning.
            if line.starts_with('@') {
                return None;
            }
            line.split_whitespace().find_map(|word| russh::keys::parse_public_key_base64(word).ok())
        };
        let keys = lines.map(key_in).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty());
        keys.map(Self)
            .ok_or("this is not an SSH public key. Paste the line from /etc/ssh/ssh_host_ed25519_key.pub on that host")
    }
}
