//! Small pieces that the server, the worker and the gate all need.

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::de::DeserializeOwned;

/// Seconds since the Unix epoch. Decisions take it as an argument, so that their tests never sleep.
pub type Time = i64;

pub fn now() -> Time {
    now_ms() / 1000
}

pub fn now_ms() -> i64 {
    let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    elapsed.as_millis() as i64
}

pub fn timestamp(time: Time) -> String {
    // The formatter panics past the year 9999.
    let seconds = time.clamp(0, 253_402_300_799) as u64;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

#[expect(clippy::expect_used, reason = "without the kernel's generator, no secret can be made")]
pub fn random<const N: usize>() -> [u8; N] {
    let generated = ring::rand::generate(&ring::rand::SystemRandom::new());
    generated.expect("getrandom failed").expose()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()).as_ref().to_vec()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::with_capacity(bytes.len() * 2), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn from_base64url(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).ok()
}

/// The standard alphabet, wrapped in any way, with or without padding.
pub fn from_base64(text: &str) -> Result<Vec<u8>, base64::DecodeError> {
    let lenient = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let packed: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    GeneralPurpose::new(&base64::alphabet::STANDARD, lenient).decode(packed)
}

/// Letters, digits, `-` and `_`, starting with a letter or digit: safe as a file, unit or tool name.
pub fn is_name(name: &str, max: usize) -> bool {
    name.len() <= max
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}

/// At most `max` bytes of `text`, with an ellipsis where it was cut.
pub fn clip(text: &str, max: usize) -> String {
    match text.get(..text.floor_char_boundary(max)) {
        Some(head) if head.len() < text.len() => format!("{head}…"),
        _ => text.to_owned(),
    }
}

/// Someone else's text as one line that cannot move a terminal's cursor or reorder what is around it.
pub fn one_line(text: &str, max: usize) -> String {
    let mut line = String::new();
    for c in clip(text, max).chars() {
        let reorders =
            matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

/// Matches `text` against a pattern in which `*` stands for any run of characters.
pub fn wildcard(pattern: &str, text: &str) -> bool {
    let Some((prefix, pattern)) = pattern.split_once('*') else { return pattern == text };
    let (middle, suffix) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let rest = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
    rest.and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

pub fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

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
    let text = read_text(path)?;
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let index = before.matches('\n').count();
        let line = one_line(text.lines().nth(index).unwrap_or_default().trim(), 200);
        anyhow!("{}:{}: {}\n    {line}", path.display(), index + 1, error.message().trim_end())
    })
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

/// Replaces a private file so that a crash leaves the old content or the new, never a mix.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    std::fs::File::open(directory)?.sync_all()
}

/// Waits up to 5 s for a lock on a directory, which lasts as long as the answer is kept.
pub async fn lock_directory(path: &Path) -> io::Result<std::fs::File> {
    let directory = std::fs::File::open(path)?;
    for _ in 0..500 {
        if directory.try_lock().is_ok() {
            return Ok(directory);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// Gives up root for good.
pub fn become_user(uid: u32, gid: u32) -> anyhow::Result<()> {
    use nix::unistd::{setgid, setgroups, setuid};
    setgroups(&[])
        .and_then(|()| setgid(gid.into()))
        .and_then(|()| setuid(uid.into()))
        .with_context(|| format!("cannot change to user {uid}"))
}

/// Root becomes the owner of `directory`, so that it leaves no file there that the owner cannot open.
pub fn become_owner_of(directory: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::MetadataExt;
    match std::fs::metadata(directory) {
        Ok(owner) if is_root() && owner.uid() != 0 => become_user(owner.uid(), owner.gid()),
        _ => Ok(()),
    }
}

/// Looks in this process's `PATH`.
pub fn find_program(name: &str) -> Option<std::path::PathBuf> {
    let runs =
        |file: &std::path::PathBuf| file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok();
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(name)).find(runs)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Locks a mutex whose data stays usable after a panic elsewhere.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_are_anchored() {
        for (pattern, text, expected) in [
            ("v*", "v1.2", true),
            ("v*", "xv1", false),
            ("main", "main2", false),
            ("a*a", "a", false),
            ("a*b*c", "a-b-b-c", true),
            ("a*b*c", "a-c", false),
            ("agent/*", "agent/x/y", true),
        ] {
            assert_eq!(wildcard(pattern, text), expected, "{pattern} against {text}");
        }
    }

    #[test]
    fn foreign_text_stays_on_one_line() {
        assert_eq!(one_line("a\n\x1b[2J\u{202e}é", 99), "a\\n\\u{1b}[2J\\u{202e}é");
        assert_eq!(clip("éé", 3), "é…");
    }
}
