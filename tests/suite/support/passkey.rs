//! A software passkey, for the assertions that a real authenticator would never make.

use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};

use super::*;

pub const ORIGIN: &str = "https://sandbox.example.com";

pub struct Passkey {
    key: Ed25519KeyPair,
    pub credential: String,
    pub origin: &'static str,
    pub relying_party: &'static str,
    pub flags: u8,
}

impl Passkey {
    pub fn new(credential: &str) -> Self {
        let key =
            Ed25519KeyPair::from_pkcs8(Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).unwrap().as_ref()).unwrap();
        Self {
            key,
            credential: base64url(credential),
            origin: ORIGIN,
            relying_party: "sandbox.example.com",
            flags: 0b101,
        }
    }

    pub fn line(&self) -> String {
        let info = [b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00", self.key.public_key().as_ref()].concat();
        format!("passkey {ORIGIN} {} {} phone", self.credential, base64url(info))
    }

    /// The gate's request that carries a signature over `challenge`.
    pub fn sign(&self, job: &Value, decision: &str, challenge: &Value) -> String {
        let client = json!({ "type": "webauthn.get", "challenge": challenge, "origin": self.origin }).to_string();
        let authenticator = [&sha256(self.relying_party)[..], &[self.flags, 0, 0, 0, 0]].concat();
        let signature = base64url(self.key.sign(&[authenticator.clone(), sha256(&client)].concat()));
        let job = job["job"].str();
        let credential = &self.credential;
        let authenticator = base64url(authenticator);
        let client = base64url(client);
        format!(
            "passkey job={job} decision={decision} credential={credential} authenticator_data={authenticator} \
             client_data={client} signature={signature}"
        )
    }

    pub fn approve(&self, job: &Value) -> String {
        self.sign(job, "approve", &job["approval"]["approve"])
    }
}
