//! The messages between server, runner and worker, and the framing that carries them.
//!
//! A runner outlives upgrades of the server. Within one [`VERSION`], a message may gain a field
//! that has a default, or a new variant, and may change in no other way.

pub mod link;
pub mod runner;
pub mod work;

pub const VERSION: u32 = 1;

/// Why a request has no result. Every reply is a JSON `Result<T, Failure>`.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// It is not sent again. The text says why, and what to do.
    Refused(String),
    /// The other side went away, before or after it acted.
    Lost,
}

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        Self::Refused(reason)
    }
}

pub fn encode<T: serde::Serialize>(reply: Result<T, impl Into<Failure>>) -> bytes::Bytes {
    serde_json::to_vec(&reply.map_err(Into::into)).unwrap_or_default().into()
}

pub fn decode<T: serde::de::DeserializeOwned>(reply: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(reply).unwrap_or_else(|_| {
        Err(Failure::Refused(
            "The workspace sent a reply that makes no sense. Check what happened before you repeat this.".into(),
        ))
    })
}

/// The reply to a request that this side cannot parse.
pub fn not_understood() -> bytes::Bytes {
    let reason = "The runner is older than the server and does not know this request. \
                  The owner can restart it: systemctl restart mcp-sandbox-runner";
    encode(Err::<(), _>(reason.to_owned()))
}
