//! Masks the keys and tokens that the server holds, should one ever turn up in a reply or a record.
//!
//! The agent cannot read them, so this is a second line. The admin password is never masked: that
//! would let the agent test guesses.

use parking_lot::RwLock;

const MIN_LENGTH: usize = 20;

#[derive(Default)]
pub struct Redactor(RwLock<Vec<String>>);

impl Redactor {
    /// Each long line of `secret` is masked by itself, so a key is caught however it was wrapped or cut.
    pub fn add(&self, secret: &str) {
        // All unencrypted OpenSSH keys of one type share their first line.
        let is_secret = |line: &&str| {
            line.len() >= MIN_LENGTH && !line.starts_with("-----") && !line.starts_with("b3BlbnNzaC1rZXktdjE")
        };
        self.0.write().extend(secret.lines().map(str::trim).filter(is_secret).map(str::to_owned));
    }

    pub fn text(&self, text: &mut String) {
        for secret in &*self.0.read() {
            if text.contains(secret) {
                *text = text.replace(secret, "[redacted]");
            }
        }
    }
}
