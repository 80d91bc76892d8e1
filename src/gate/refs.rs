//! Which names of refs and revisions the gate takes.

/// Beside letters and digits. None of them ends a word in a shell, in case a script is careless with `{revision}`.
const PUNCTUATION: &str = "-_./+#@=,";
const MAX_LENGTH: usize = 200;

/// Says why a name is not taken. Without a repository, the name itself reaches the deploy command as `{revision}`.
pub fn check(name: &str, has_repository: bool) -> Result<(), String> {
    let is_letter = |c: char| if has_repository { c.is_alphanumeric() } else { c.is_ascii_alphanumeric() };
    if name.len() > MAX_LENGTH {
        return Err(format!("it is over {MAX_LENGTH} bytes long"));
    }
    if let Some(bad) = name.chars().find(|&c| !is_letter(c) && !PUNCTUATION.contains(c)) {
        return Err(format!("it has {bad:?}, and the gate takes only letters, digits and {PUNCTUATION}"));
    }
    let is_part = |part: &str| {
        !part.is_empty() && !part.starts_with(['.', '-']) && !part.ends_with('.') && !part.ends_with(".lock")
    };
    if name.contains("..") || !name.split('/').all(is_part) {
        return Err("it has `..`, or a part that is empty, starts with . or -, or ends with . or .lock".into());
    }
    // Many programs take `@name` for a file to read.
    if !has_repository && !name.starts_with(|c: char| is_letter(c) || c == '_') {
        return Err("it must start with a letter, a digit or _".into());
    }
    Ok(())
}

/// Whether it is safe as an argument.
pub fn is_revision(name: &str) -> bool {
    check(name, false).is_ok()
}
