//! What a job shows to use git. It says who started the job, and is signed, so the server stores nothing for a job.
//!
//! A job therefore keeps its access across a restart of the server.

use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::base::crypto::random;
use crate::base::encoding::{base64url, from_base64url, hex};
use crate::base::json::to_json;
use crate::server::store::{self, Store};

const SETTING: &str = "git_ticket_key";

#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub client: String,
    pub grant: Option<i64>,
    pub job: String,
    /// A repository that this job may read, although its sandbox was not given it.
    pub lent: Option<String>,
}

pub struct Tickets(hmac::Key);

impl Tickets {
    /// The key is in the store, so a job keeps its right while the server restarts. Unless it `is_needed`, none is
    /// stored.
    pub async fn open(store: &Store, is_needed: bool) -> anyhow::Result<Self> {
        let mut key = store.read(|db| store::setting(db, SETTING))?;
        if key.is_none() && is_needed {
            let made = store.write(|db| {
                db.execute("INSERT OR IGNORE INTO settings VALUES (?, ?)", [SETTING, &hex(&random::<32>())])?;
                store::setting(db, SETTING)
            });
            key = made.await?;
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, key.unwrap_or_else(|| hex(&random::<32>())).as_bytes())))
    }

    pub fn sign(&self, ticket: &Ticket) -> String {
        let content = base64url(to_json(ticket));
        format!("{content}.{}", base64url(hmac::sign(&self.0, content.as_bytes())))
    }

    pub fn verify(&self, text: &str) -> Option<Ticket> {
        let (content, signature) = text.split_once('.')?;
        hmac::verify(&self.0, content.as_bytes(), &from_base64url(signature)?).ok()?;
        serde_json::from_slice(&from_base64url(content)?).ok()
    }
}
