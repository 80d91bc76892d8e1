//! The owner's setting for links.

use serde::Deserialize;

use crate::base::text::is_name;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Each preview gets a name below it.
    pub preview_domain: Option<Domain>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(pub String);

impl TryFrom<String> for Domain {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let is_domain = text.split('.').all(|label| is_name(label, 63));
        if is_domain {
            Ok(Self(text.to_lowercase()))
        } else {
            Err(format!("`{text}` is not a domain. Write it like preview.example.net, with no * or scheme"))
        }
    }
}
