//! Reads the files that an owner writes, for the server and the gate. An error names its line.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::base::text::{one_line, without_credentials};

/// Reads a file that a person saved: UTF-8 or UTF-16, with or without a byte order mark and CRLF.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        let line = text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0'])).count() + 1;
        bail!("{}:{line}: this is not UTF-8 text. Save the file as UTF-8.", path.display());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses a TOML file. An error names the file and the line, and shows that line.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    parse_toml(path, &read_text(path)?)
}

/// Like [`read_toml`], for a file whose text has been read already.
pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> anyhow::Result<T> {
    toml::from_str(text)
        .map_err(|error| error_at(path, text, error.span().map_or(0, |span| span.start), error.message()))
}

/// An error that names and shows the line in which this byte of a file's text is.
pub fn error_at(path: &Path, text: &str, offset: usize, message: &str) -> anyhow::Error {
    let index = text.get(..offset).unwrap_or_default().matches('\n').count();
    let line = one_line(&without_credentials(text.lines().nth(index).unwrap_or_default().trim()), 200);
    anyhow!("{}:{}: {}\n    {line}", path.display(), index + 1, message.trim_end())
}

/// A configured number with a range, so that an error can name its line.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "i64")]
pub struct Bounded<const MIN: i64, const MAX: i64>(pub i64);

impl<const MIN: i64, const MAX: i64> TryFrom<i64> for Bounded<MIN, MAX> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        if (MIN..=MAX).contains(&number) {
            Ok(Self(number))
        } else {
            Err(format!("{number} is out of range. Use {MIN} to {MAX}"))
        }
    }
}
