//! Names, lists, patterns, and other people's text.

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

/// At most the last `max` bytes of `text`, with an ellipsis where it was cut.
#[cfg(feature = "server")]
pub fn tail(text: &str, max: usize) -> String {
    match text.get(text.ceil_char_boundary(text.len().saturating_sub(max))..) {
        Some(end) if end.len() < text.len() => format!("…{end}"),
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

/// Like [`one_line`], but keeps the text's lines.
#[cfg(feature = "server")]
pub fn visible_lines(text: &str) -> String {
    let lines = text.trim_end().lines().map(|line| one_line(&line.replace('\t', "    "), usize::MAX));
    lines.collect::<Vec<_>>().join("\n")
}

/// Output without its colour codes, and the other escape sequences of a terminal.
pub fn without_escapes(bytes: &[u8]) -> std::borrow::Cow<'_, [u8]> {
    let escapes =
        lazy_regex::bytes_regex!(r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B])");
    escapes.replace_all(bytes, b"")
}

/// Matches `text` against a pattern in which `*` stands for any run of characters.
pub fn wildcard(pattern: &str, text: &str) -> bool {
    let Some((prefix, pattern)) = pattern.split_once('*') else { return pattern == text };
    let (middle, suffix) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let rest = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
    rest.and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

/// Leaves out the user and password of each URL in `text`.
pub fn without_credentials(text: &str) -> String {
    let strip = |rest: &'_ str| {
        let authority = rest.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or_default();
        authority.rfind('@').and_then(|at| rest.get(at + 1..)).unwrap_or(rest).to_owned()
    };
    let mut parts = text.split("://");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |text, rest| text + "://" + &strip(rest))
}

pub fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

/// Whether it is a host's name, or `*.` and one.
#[cfg(feature = "server")]
pub fn is_domain(domain: &str) -> bool {
    domain.len() < 254 && domain.strip_prefix("*.").unwrap_or(domain).split('.').all(|label| is_name(label, 63))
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
