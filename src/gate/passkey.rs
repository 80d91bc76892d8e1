//! Verifies a WebAuthn assertion against the owner's listed passkeys (WebAuthn Level 3, §7.2).
//!
//! The signature counter is not checked: synced passkeys keep none, and a challenge is good for one
//! decision on one job.

use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ED25519, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey, VerificationAlgorithm,
};
use serde::Deserialize;

use super::jobs::Decision;
use super::ledger::Job;
use crate::common::{base64url, clip, from_base64url, hex, one_line, sha256};

const USER_PRESENT_AND_VERIFIED: u8 = 0b101;

/// `passkey ORIGIN CREDENTIAL PUBLIC_KEY [COMMENT]`, with the key as SubjectPublicKeyInfo, both in base64url.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Approver {
    pub origin: String,
    pub credential: Vec<u8>,
    relying_party: String,
    key: UnparsedPublicKey<Vec<u8>>,
    label: String,
}

#[derive(Debug)]
pub struct Assertion {
    pub credential: Vec<u8>,
    pub authenticator_data: Vec<u8>,
    pub client_data: Vec<u8>,
    pub signature: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientData {
    r#type: String,
    challenge: String,
    origin: String,
    #[serde(default)]
    cross_origin: bool,
}

/// Binds a signature to this decision on this job, and to all that the job would do.
pub fn challenge(job: &Job, decision: Decision) -> String {
    base64url(sha256(
        serde_json::json!([
            "mcp-sandbox approval",
            job.nonce,
            job.id,
            decision.name(),
            job.action,
            job.revision,
            job.params
        ])
        .to_string(),
    ))
}

impl Assertion {
    /// Answers whose passkey signed `challenge`, or why this is no proof.
    pub fn verify(&self, approvers: &[Approver], challenge: &str) -> Result<String, String> {
        let approver = approvers
            .iter()
            .find(|approver| approver.credential == self.credential)
            .ok_or("This passkey is not in the gate's approvers.")?;
        let signed = [&self.authenticator_data[..], &sha256(&self.client_data)].concat();
        approver.key.verify(&signed, &self.signature).map_err(|_| "The signature is not from the listed key.")?;
        let client: ClientData =
            serde_json::from_slice(&self.client_data).map_err(|_| "The client data is malformed.")?;
        if client.r#type != "webauthn.get" || client.challenge != challenge {
            return Err("The signature is for another job, commit or decision.".into());
        }
        if client.origin != approver.origin
            || client.cross_origin
            || !self.authenticator_data.starts_with(&sha256(&approver.relying_party))
        {
            return Err(format!(
                "The signature was made at another origin, {}, or in a frame.",
                one_line(&client.origin, 100)
            ));
        }
        if self
            .authenticator_data
            .get(32)
            .is_none_or(|flags| flags & USER_PRESENT_AND_VERIFIED != USER_PRESENT_AND_VERIFIED)
        {
            return Err("The passkey did not verify its user by PIN or biometrics.".into());
        }
        Ok(format!("passkey {}", approver.label))
    }
}

impl TryFrom<String> for Approver {
    type Error = &'static str;

    fn try_from(line: String) -> Result<Self, Self::Error> {
        let parse = || {
            let words: Vec<&str> = line.split_whitespace().collect();
            let ["passkey", origin, credential, key, comment @ ..] = words.as_slice() else { return None };
            let url = url::Url::parse(origin).ok()?;
            let label = if comment.is_empty() { clip(credential, 8) } else { comment.join(" ") };
            let origin = url.origin().ascii_serialization();
            let relying_party = url.domain()?.to_owned();
            Some(Self {
                origin,
                relying_party,
                credential: from_base64url(credential)?,
                key: public_key(&from_base64url(key)?)?,
                label,
            })
        };
        parse().ok_or("this is not a passkey. Paste the whole line that the server shows at /admin/passkeys")
    }
}

/// DER has one encoding for each value, so each of the three key types has a fixed header.
fn public_key(info: &[u8]) -> Option<UnparsedPublicKey<Vec<u8>>> {
    let text = hex(info);
    let (algorithm, header): (&'static dyn VerificationAlgorithm, _) = match info.len() {
        91 if text.starts_with("3059301306072a8648ce3d020106082a8648ce3d030107034200") => (&ECDSA_P256_SHA256_ASN1, 26),
        44 if text.starts_with("302a300506032b6570032100") => (&ED25519, 12),
        length
            if text.starts_with(&format!("3082{:04x}300d06092a864886f70d01010105000382", length.checked_sub(4)?)) =>
        {
            (&RSA_PKCS1_2048_8192_SHA256, 24)
        }
        _ => return None,
    };
    Some(UnparsedPublicKey::new(algorithm, info.get(header..)?.to_vec()))
}
