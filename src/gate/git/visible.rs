//! Reveals invisible and lookalike characters in a commit's text, which could deceive whoever reviews it.

use lazy_regex::{Lazy, lazy_regex};
use regex::{Captures, Regex};

/// An emoji, whose joiners hide nothing. A run of spaces that could part one line into what looks like two. And what
/// has no glyph, looks like a space, changes direction, or piles up over the lines around it.
static HIDDEN: Lazy<Regex> = lazy_regex!(
    r"(?x)
      (?<emoji> \p{Extended_Pictographic} \x{fe0f}? (?: \x{200d} \p{Extended_Pictographic} \x{fe0f}? )* )
    | (?<spaces> [\t\x20]{100,} )
    | [[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\x{2800}\x{fffc}]--[\t\x20]]
    | \p{M}{4,}"
);
/// Greek mu is left out, as in μs. The letter of an escape such as \n is not part of the word after it.
static LOOKALIKE: Lazy<Regex> = lazy_regex!(
    r"(?x)
    \w* (?: (?:^|[^\\]) [a-zA-Z] [[\p{Cyrillic}\p{Greek}]&&\pL--μ]
          | [[\p{Cyrillic}\p{Greek}]&&\pL--μ] [a-zA-Z]
          | [\x{ff21}-\x{ff5a}\x{1d400}-\x{1d7ff}] ) \w*"
);

/// The text, with a code in place of each character or byte that would not be seen, and whether it had one.
pub fn visible(bytes: &[u8]) -> (String, bool) {
    let shown = |found: &Captures| match found.get_match().as_str() {
        emoji if found.name("emoji").is_some() => emoji.to_owned(),
        spaces if found.name("spaces").is_some() => format!("⟨{} spaces⟩", spaces.len()),
        hidden => hidden.chars().map(|c| format!("⟨U+{:04X}⟩", u32::from(c))).collect(),
    };
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += &HIDDEN.replace_all(chunk.valid(), shown);
        text.extend(chunk.invalid().iter().map(|byte| format!("⟨0x{byte:02X}⟩")));
    }
    let has_hidden = text.as_bytes() != bytes;
    (text, has_hidden)
}

/// The first word with letters that only look like Latin ones.
pub fn lookalike(text: &str) -> Option<&str> {
    if text.is_ascii() {
        return None;
    }
    Some(LOOKALIKE.find(text)?.as_str().trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_text_stays_and_hidden_text_shows() {
        assert_eq!(visible("\tgrüß 世界 привет".as_bytes()), ("\tgrüß 世界 привет".into(), false));
        let hidden = "a\u{202e}\r\x1b\u{200b}\u{3164}\u{e0041}\u{a0}";
        assert_eq!(visible(hidden.as_bytes()).0, "a⟨U+202E⟩⟨U+000D⟩⟨U+001B⟩⟨U+200B⟩⟨U+3164⟩⟨U+E0041⟩⟨U+00A0⟩");
        assert_eq!(visible(b"caf\xe9"), ("caf⟨0xE9⟩".into(), true));
        assert_eq!(visible("❤️ 👩‍💻".as_bytes()), ("❤️ 👩‍💻".into(), false));
        assert_eq!(visible(format!("a{}b", " ".repeat(400)).as_bytes()), ("a⟨400 spaces⟩b".into(), true));
        assert_eq!(["if is_\u{430}dmin:", "привет, \\nмир, 5μs"].map(lookalike), [Some("is_\u{430}dmin"), None]);
    }
}
