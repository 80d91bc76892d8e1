//! Keys by their names, as the protocol's events.

use serde_json::{Value, json};

use crate::base::text::list;
use crate::protocol::error::{Error, Result};

/// Each with its code on Windows, which Chromium goes by everywhere, and the text that it types.
const KEYS: [(&str, u32, &str); 14] = [
    ("Enter", 13, "\r"),
    ("Tab", 9, ""),
    ("Escape", 27, ""),
    ("Space", 32, " "),
    ("Backspace", 8, ""),
    ("Delete", 46, ""),
    ("ArrowLeft", 37, ""),
    ("ArrowUp", 38, ""),
    ("ArrowRight", 39, ""),
    ("ArrowDown", 40, ""),
    ("PageUp", 33, ""),
    ("PageDown", 34, ""),
    ("End", 35, ""),
    ("Home", 36, ""),
];
const SHIFT: u8 = 8;
const MODIFIERS: [(&str, u8); 5] = [("Alt", 1), ("Control", 2), ("Ctrl", 2), ("Meta", 4), ("Shift", SHIFT)];

/// The events that press and release a key such as `Enter`, `a` or `Control+a`.
pub fn events(combination: &str) -> Result<[Value; 2]> {
    let unknown = || {
        let names = list(KEYS.map(|(name, ..)| name));
        Error::invalid(format!(
            "text is not a key. Give one character, or one of {names}. It may start with Control+, Shift+, Alt+ or Meta+."
        ))
    };
    let mut modifiers = 0;
    let mut name = combination;
    while let Some((first, rest)) = name.split_once('+').filter(|(_, rest)| !rest.is_empty()) {
        modifiers |= MODIFIERS.iter().find(|(modifier, _)| modifier.eq_ignore_ascii_case(first)).ok_or_else(unknown)?.1;
        name = rest;
    }
    let name = if name == " " { "Space" } else { name };
    let (key, code, number, text) =
        match (KEYS.iter().find(|(key, ..)| key.eq_ignore_ascii_case(name)), name.parse::<char>()) {
            (Some(&(key, number, text)), _) => (if text == " " { text } else { key }, key.to_owned(), number, text),
            (None, Ok(letter @ ('a'..='z' | 'A'..='Z' | '0'..='9'))) => {
                let kind = if letter.is_ascii_digit() { "Digit" } else { "Key" };
                let upper = letter.to_ascii_uppercase();
                (name, format!("{kind}{upper}"), upper.into(), name)
            }
            (None, Ok(_)) => (name, String::new(), 0, name),
            (None, Err(_)) => return Err(unknown()),
        };
    let text = if modifiers & !SHIFT == 0 { text } else { "" };
    let event = |kind, text| json!({ "type": kind, "key": key, "code": code, "windowsVirtualKeyCode": number, "modifiers": modifiers, "text": text });
    Ok([event(if text.is_empty() { "rawKeyDown" } else { "keyDown" }, text), event("keyUp", "")])
}
