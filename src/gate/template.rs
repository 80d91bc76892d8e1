//! An argv with `{name}` placeholders. A value always stays inside the argument that names it.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::base::text::{is_name, list};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Template(Vec<String>);

impl TryFrom<Vec<String>> for Template {
    type Error = &'static str;

    fn try_from(argv: Vec<String>) -> Result<Self, Self::Error> {
        if argv.first().is_none_or(String::is_empty) {
            Err("a command needs a program. Write it like [\"df\", \"-h\"]")
        } else {
            Ok(Self(argv))
        }
    }
}

impl Template {
    pub fn of(argv: &[&str]) -> Self {
        Self(argv.iter().map(ToString::to_string).collect())
    }

    /// One pass, so that a value which looks like a placeholder stays as it is.
    pub fn fill(&self, values: &BTreeMap<String, String>) -> Vec<String> {
        let fill = |argument: &String| {
            let mut pieces = argument.split('{');
            let mut filled = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                match piece.split_once('}').and_then(|(name, rest)| Some((values.get(name)?, rest))) {
                    Some((value, rest)) => filled.extend([value.as_str(), rest]),
                    None => filled.extend(["{", piece]),
                }
            }
            filled
        };
        self.0.iter().map(fill).collect()
    }

    pub fn argv(&self) -> &[String] {
        &self.0
    }

    pub fn uses(&self, name: &str) -> bool {
        self.0.iter().any(|argument| argument.contains(&format!("{{{name}}}")))
    }

    pub fn program_uses(&self, name: &str) -> bool {
        self.0.first().is_some_and(|program| program.contains(&format!("{{{name}}}")))
    }

    /// Catches a misspelt placeholder. Braces inside a script or a Go template are left alone.
    pub fn check(&self, key: &str, known: &[&str]) -> Result<(), String> {
        let plain = self.0.iter().filter(|argument| {
            !argument.contains(char::is_whitespace)
                && !argument.contains("{{")
                && !argument.contains("${")
                && !argument.contains("%{")
        });
        let mut names =
            plain.flat_map(|argument| argument.split('{').skip(1).filter_map(|piece| Some(piece.split_once('}')?.0)));
        match names.find(|name| is_name(name, 64) && !known.contains(name)) {
            Some(name) => {
                Err(format!("`{key}` has the placeholder {{{name}}}. Those that it can use are: {}", list(known)))
            }
            None => Ok(()),
        }
    }
}

/// The file that a command such as `sh deploy.sh` hands to its interpreter.
pub fn script_of(argv: &[String]) -> Option<&str> {
    let [program, script, ..] = argv else { return None };
    let interpreters = ["sh", "bash", "dash", "zsh", "python", "python3", "node", "ruby", "perl", "php"];
    (interpreters.contains(&program.rsplit('/').next()?) && !script.starts_with('-')).then_some(script)
}
