//! The keys that may reach the gate.

use std::path::Path;

use anyhow::{Context, bail};
use base64::Engine;

use super::host::{Host, warn};

pub const FILE: &str = "/etc/ssh/mcp-gate.keys";

/// Returns the key's type and its base64, without any comment.
pub fn parse(key: &str) -> anyhow::Result<String> {
    let key = key.trim();
    // Options such as `command=` would come before the type.
    let has_no_options = |bare: &String| bare.split_once(' ').is_some_and(|(kind, _)| key.starts_with(kind));
    match bare(key) {
        Some(bare) if key.lines().count() == 1 && has_no_options(&bare) => Ok(bare),
        _ => bail!(
            "--key is not one bare public key. In quotes, give the whole line that `mcp-sandbox gateway key` prints"
        ),
    }
}

/// Keeps the keys that are there, each bound to `command`.
pub fn write(host: &mut Host, new: Option<String>, command: &str) -> anyhow::Result<()> {
    let present = match std::fs::read_to_string(FILE) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {FILE}"))?,
    };
    // A line may have options of the owner's, such as `from`, so it stays as it is.
    // sshd's ForceCommand overrides its command.
    let mut lines: Vec<String> = present.lines().map(Into::into).collect();
    let keys: Vec<String> = present.lines().filter(|line| !line.starts_with('#')).filter_map(bare).collect();
    match new {
        Some(key) if !keys.contains(&key) => lines.push(format!("restrict,command=\"{command}\" {key}")),
        None if keys.is_empty() => {
            return warn(
                "no key can reach the gate yet. Run this again with --key, and what `mcp-sandbox gateway key` prints",
            );
        }
        _ => return Ok(()),
    }
    host.write(Path::new(FILE), &(lines.join("\n") + "\n")).map(drop)
}

/// Finds `TYPE BASE64` in a line. The decoded key is a row of length-prefixed fields, of which the first is its type.
fn bare(line: &str) -> Option<String> {
    let words: Vec<&str> = line.split_whitespace().collect();
    words.windows(2).find_map(|pair| {
        let [kind, encoded] = pair else { return None };
        let bytes = base64::prelude::BASE64_STANDARD.decode(encoded).ok()?;
        let mut rest = bytes.as_slice();
        let mut fields = Vec::new();
        while let Some((length, after)) = rest.split_first_chunk() {
            let (field, after) = after.split_at_checked(u32::from_be_bytes(*length) as usize)?;
            fields.push(field);
            rest = after;
        }
        (rest.is_empty() && fields.len() > 1 && fields.first() == Some(&kind.as_bytes())).then(|| pair.join(" "))
    })
}
