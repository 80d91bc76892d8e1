//! Makes a commit's text show all that it is.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// What has no glyph, looks like a space, changes direction, or piles up over the lines around it.
static HIDDEN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"[[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\x{2800}\x{fffc}]--[\t ]]|\p{M}{4,}").ok()
});
static LOOKALIKE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"[a-zA-Z][\p{Cyrillic}\p{Greek}&&\pL]|[\p{Cyrillic}\p{Greek}&&\pL][a-zA-Z]|[\x{ff21}-\x{ff5a}\x{1d400}-\x{1d7ff}]")
        .ok()
});

/// The text, with a code in place of each character or byte that would not be seen, and whether it had one.
pub fn visible(bytes: &[u8]) -> (String, bool) {
    let code = |c: char| format!("⟨U+{:04X}⟩", u32::from(c));
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        match &*HIDDEN {
            Some(hidden) => {
                text += &hidden.replace_all(chunk.valid(), |found: &Captures| {
                    found.get_match().as_str().chars().map(code).collect::<String>()
                });
            }
            None => text.extend(chunk.valid().escape_default()),
        }
        text.extend(chunk.invalid().iter().map(|byte| format!("⟨0x{byte:02X}⟩")));
    }
    let has_hidden = text.len() != bytes.len();
    (text, has_hidden)
}

/// Whether a word has letters that only look like Latin ones.
pub fn has_lookalikes(text: &str) -> bool {
    // The letter of an escape such as \n is not part of the word after it.
    !text.is_ascii() && LOOKALIKE.as_ref().is_none_or(|lookalike| lookalike.is_match(&text.replace("\\n", " ")))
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
        assert_eq!(["is_\u{430}dmin", "привет, world"].map(has_lookalikes), [true, false]);
    }
}
