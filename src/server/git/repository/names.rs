//! Branches, paths and ids are checked before git sees them.

use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

/// The rules of `git check-ref-format`.
pub fn check_branch(name: &str) -> Result<()> {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    let has_odd = name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        || name.contains("..")
        || name.contains("@{");
    if has_odd
        || name.len() > 200
        || !name.split('/').all(is_part)
        || name.starts_with('-')
        || name.starts_with("refs/")
        || name.ends_with('.')
        || name == "HEAD"
    {
        return Err(Error::invalid(format!(
            "`{}` is not a branch's name. Write it like agent/fix-login.",
            one_line(name, 100)
        )));
    }
    Ok(())
}

pub fn check_path(path: &str) -> Result<()> {
    // Some file systems take `.GIT`, `.git.` and `git~1` for `.git`.
    let is_part =
        |part: &str| !["", ".git", "git~1"].contains(&part.trim_end_matches(['.', ' ']).to_lowercase().as_str());
    if path.len() > 1000 || !path.split('/').all(is_part) || path.contains(|c: char| c.is_control() || c == '\\') {
        return Err(Error::invalid(format!(
            "`{}` is not a path in a repository. Write it like src/main.rs, with no .. or .git.",
            one_line(path, 100)
        )));
    }
    Ok(())
}

/// A full object id, as git prints it.
pub fn is_id(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
