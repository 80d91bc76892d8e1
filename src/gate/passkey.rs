//! Verifies a WebAuthn assertion against the owner's listed passkeys (WebAuthn Level 3, §7.2).
//!
//! The signature counter is not checked: synced passkeys keep none, and a challenge is good for one
//! decision on one job.

use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ED25519, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey, VerificationAlgorithm,
};
use serde::Deserialize;
use spki::{ObjectIdentifier, SubjectPublicKeyInfoRef};

use crate::base::crypto::sha256;
use crate::base::encoding::from_base64url;
use crate::base::text::{clip, one_line};

const USER_PRESENT_AND_VERIFIED: u8 = 0b101;
const ELLIPTIC_CURVE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");
const P256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7");
const EDWARDS_25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");
const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");

/// `passkey ORIGIN CREDENTIAL PUBLIC_KEY [COMMENT]`, with the key as SubjectPublicKeyInfo, both in base64url.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Approver {
    pub origin: String,
    pub credential: Vec<u8>,
    relying_party: String,
    key: UnparsedPublicKey<Vec<u8>>,
    pub label: String,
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

impl Assertion {
    /// Returns whose passkey signed `challenge`, or why this is no proof.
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
        parse().ok_or("this is not a passkey. Copy it, with its quotes, from /admin/passkeys")
    }
}

fn public_key(der: &[u8]) -> Option<UnparsedPublicKey<Vec<u8>>> {
    let info = SubjectPublicKeyInfoRef::try_from(der).ok()?;
    let algorithm: &'static dyn VerificationAlgorithm = match info.algorithm.oids().ok()? {
        (ELLIPTIC_CURVE, Some(P256)) => &ECDSA_P256_SHA256_ASN1,
        (EDWARDS_25519, None) => &ED25519,
        (RSA, None) => &RSA_PKCS1_2048_8192_SHA256,
        _ => return None,
    };
    Some(UnparsedPublicKey::new(algorithm, info.subject_public_key.as_bytes()?.to_vec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Windows Hello makes RSA keys. The tests of approval use the other two kinds.
    #[test]
    fn an_rsa_key_from_openssl_verifies_its_signature() {
        let key = "\
            MIIBIjANBgkqhkiG9w0BAQEFAAOCAQ8AMIIBCgKCAQEAhYPMx7I5cZxAO3MOW_j9jPLmSWCDYLgtnaYGY_-ejZMnrXrrFFwFWBHt\
            eF-ttqPttXQWSiPsXeCv4-aLu4L4FHxyu-92eDtBu2vUBJg4BjH3mNXBUY45vWssRan7vsfOoIF38t8cUH5zC0AAovpA5_rTykjv\
            -o9WAKyJiAYRCo4udsR43ZVZzlGy1zNJAz83vxIO6MSJwrk2Aecxlz_sgqNTGGLVNUmWaFfH9av66quQaWDGGdLaYtP9gTwGgNdw\
            scSgu21nhg8_XW94gGXPLM_wj97HciVBl_5iGOjfIUIJ374MK7RoA0NiXRP0pUNEiWtetNbge6RXKLh6pf9-gwIDAQAB";
        let signature = "\
            GO-46HNIbx1XCqHt9LSBcRos8H3Tb5pZIg5WUcPhsEZ_EDP2zuAJVYWuWdNa8mLCSKfnAdRmaLwLMpVbRZ0wPMJRfci93qSzfVvz\
            3hOoSf_3tmh9nNEUmDgkWQ6u56bKXLyX9uK0wsmCaggmEoG2YIsy6IBb6QiL0w0ugpPzOFz1WHPcesB06VIyZ-X1fNqMiA1ZkKOG\
            nEzHh99KcqGripBXe-BBFVV8EO15zwfh3gbl157xTN1W5JBzOED5854zyWkErfwGUflNsMAnwdp_cpSjDoYczXtSRwVkliJX-OZs\
            RV4jcCW-xx7eHzC9zZVkFwH6bu1pAaVnovCU0sax2w";
        let key = public_key(&from_base64url(key).unwrap()).unwrap();
        let signature = from_base64url(signature).unwrap();
        assert_eq!([b"signed", b"forged"].map(|text| key.verify(text, &signature).is_ok()), [true, false]);
    }
}
