//! Where a commit says that its submodules are, and whether the owner allows that.

use std::collections::BTreeMap;

use super::repository::Repository;
use crate::base::text::wildcard;

/// The URL for each path. `parent` is the URL that the commit came from.
pub fn urls(repository: &Repository, commit: &str, parent: &str) -> BTreeMap<String, String> {
    let blob = format!("--blob={commit}:.gitmodules");
    // Without a valid .gitmodules, no submodule has a URL.
    let listing = repository.text(&["config", "--no-includes", "-z", "--list", &blob]).unwrap_or_default();
    let settings: BTreeMap<&str, &str> = listing.split('\0').filter_map(|setting| setting.split_once('\n')).collect();
    let with_url = |(key, path): (&&str, &&str)| {
        let url = settings.get(format!("{}.url", key.strip_suffix(".path")?).as_str())?;
        Some(((*path).to_owned(), resolve(parent, url)?))
    };
    settings.iter().filter_map(with_url).collect()
}

/// A `*` stays within one segment of the path, and a URL cannot climb out of what a pattern allows.
pub fn is_allowed(patterns: &[String], url: &str) -> bool {
    fn segments(url: &str) -> Vec<&str> {
        url.trim_end_matches('/').trim_end_matches(".git").split('/').collect()
    }
    let is_plain = url.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@~+".contains(c));
    let url = segments(url);
    let matches = |pattern: Vec<&str>| {
        pattern.len() == url.len() && pattern.iter().zip(&url).all(|(pattern, segment)| wildcard(pattern, segment))
    };
    is_plain
        && !url.iter().any(|segment| segment.starts_with('-') || segment.ends_with(".."))
        && patterns.iter().map(|pattern| segments(pattern)).any(matches)
}

/// Resolves a URL that starts with `./` or `../`, as git does.
pub fn resolve(parent: &str, mut url: &str) -> Option<String> {
    if !url.starts_with("./") && !url.starts_with("../") {
        return Some(url.into());
    }
    let mut base = format!("{}/", parent.trim_end_matches('/'));
    loop {
        if let Some(rest) = url.strip_prefix("../") {
            base.pop();
            base.truncate(base.rfind('/').or(base.rfind(':'))? + 1);
            url = rest;
        } else if let Some(rest) = url.strip_prefix("./") {
            url = rest;
        } else {
            return Some(base + url);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_url_starts_at_its_parent() {
        assert_eq!(resolve("https://h/me/app.git", "../lib.git").unwrap(), "https://h/me/lib.git");
        assert_eq!(resolve("git@h:me/app", "../../you/./lib").unwrap(), "git@h:you/./lib");
    }

    #[test]
    fn a_url_cannot_leave_its_pattern() {
        let patterns = ["https://*.example.com/me/*".to_owned()];
        assert!(is_allowed(&patterns, "https://git.example.com/me/lib.git"));
        for url in
            ["https://git.example.com/me/../you", "https://git.example.com/me/..", "https://git.example.com/me/%2e%2e"]
        {
            assert!(!is_allowed(&patterns, url), "{url}");
        }
        for url in ["https://evil.test/.example.com/me/x", "https://evil.test#.example.com/me/x"] {
            assert!(!is_allowed(&patterns, url), "{url}");
        }
    }
}
