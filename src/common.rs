//! Small pieces that the server, the worker and the gate all need.

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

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

/// Looks in this process's `PATH`.
pub fn find_program(name: &str) -> Option<std::path::PathBuf> {
    let runs =
        |file: &std::path::PathBuf| file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok();
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(name)).find(runs)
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
