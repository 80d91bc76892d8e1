//! Finds typed text in shown text, whatever its case, its spacing, and the quotes that a phone has put in.

use unicode_normalization::UnicodeNormalization;

pub struct Search(String);

impl Search {
    pub fn new(typed: &str) -> Self {
        let typed = fold(typed);
        let unquoted = typed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        Self(unquoted.unwrap_or(&typed).to_owned())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_in(&self, texts: &[String]) -> bool {
        fold(&texts.join(" ")).contains(&self.0)
    }
}

fn fold(text: &str) -> String {
    let lower = if text.is_ascii() { text.to_ascii_lowercase() } else { text.to_lowercase().nfkc().collect() };
    let plain = lower.replace(['“', '”', '„'], "\"").replace(['‘', '’'], "'").replace('—', "--").replace('_', " ");
    plain.split_whitespace().collect::<Vec<_>>().join(" ")
}
