//! Finds the name that a missing one was meant to be, such as that of a Mac's screenshot, with its narrow space.

use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use crate::base::text::one_line;

const MAX_ENTRIES: usize = 10_000;
const MIN_SIMILARITY: f32 = 0.85;

/// A sentence about the entry that is most like the first step of `path` which is missing.
pub fn suggestion(path: &Path) -> Option<String> {
    let missing = path.ancestors().take_while(|step| step.symlink_metadata().is_err()).last()?;
    let entries = missing.parent()?.read_dir().ok()?.take(MAX_ENTRIES).flatten();
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let folded: Vec<String> = names.iter().map(|name| fold(name)).collect();
    let candidates: Vec<&str> = folded.iter().map(String::as_str).collect();
    let wanted = fold(missing.file_name()?.to_str()?);
    let best = *similar::get_close_matches(wanted.as_str(), &candidates, 1, MIN_SIMILARITY).first()?;
    let name = names.get(candidates.iter().position(|candidate| *candidate == best)?)?;

    let near = one_line(&missing.with_file_name(name).to_string_lossy(), 1000);
    let spelling = if name.is_ascii() { String::new() } else { format!(" In JSON, its name is \"{}\".", escape(name)) };
    Some(format!("Did you mean \"{near}\"?{spelling}"))
}

/// Removes the differences that are hard to see: of case, of kinds of space, and of how an accent is stored.
fn fold(name: &str) -> String {
    name.trim().nfkc().flat_map(char::to_lowercase).collect()
}

fn escape(name: &str) -> String {
    let escape_unit = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    name.encode_utf16().map(escape_unit).collect()
}
