//! Reads a project's `env_file`, which is written as for systemd's `EnvironmentFile`. No error quotes it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::Chars;

use crate::base::toml::read_text;

/// The name under which systemd hands the file to the project's helper.
pub const CREDENTIAL: &str = "env_file";
/// What systemd hands over in place of a file that is not there, so that the helper starts and can say so.
pub const MISSING: &str = "missing";
const MAX_BYTES: u64 = 256 << 10;

pub type Variables = BTreeMap<String, String>;

pub fn read(file: &Path) -> Result<Variables, String> {
    parse(&text(file)?).map_err(|BadLine { number, fault }| format!("env_file: {}:{number}: {fault}", file.display()))
}

/// Whatever in the file may be a secret, for masking what others print. A file that is missing has none, and one that
/// cannot be parsed has all that follows an `=`.
pub fn values(file: &Path) -> Result<Vec<String>, String> {
    let Some(text) = text_unless_missing(file)? else { return Ok(Vec::new()) };
    let guessed = |_| {
        let values = text.lines().map(|line| line.split_once('=').map_or(line, |(_, value)| value));
        let words = |value: &'_ str| {
            [value, value.split(" #").next().unwrap_or(value)]
                .map(|part| part.trim().trim_matches(['"', '\'']).to_owned())
        };
        values.flat_map(words).collect()
    };
    Ok(parse(&text).map_or_else(guessed, |variables| variables.into_values().collect()))
}

/// The gate takes `export NAME=VALUE`, as a shell does. systemd passes over such a line.
pub fn has_exports(file: &Path) -> bool {
    text(file).is_ok_and(|text| text.lines().any(|line| line.trim_start().starts_with("export ")))
}

fn text(file: &Path) -> Result<String, String> {
    text_unless_missing(file)?.ok_or_else(|| format!("the env_file {} does not exist. Create it", file.display()))
}

fn text_unless_missing(file: &Path) -> Result<Option<String>, String> {
    let name = file.display().to_string();
    let credential =
        std::env::var_os("CREDENTIALS_DIRECTORY").map(|directory| PathBuf::from(directory).join(CREDENTIAL));
    let path = credential.filter(|path| path.exists()).unwrap_or(file.into());
    if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err(format!("the env_file {name} is over {} KB", MAX_BYTES >> 10));
    }
    if matches!(path.try_exists(), Ok(false)) {
        return Ok(None);
    }
    let text =
        read_text(&path).map_err(|error| format!("env_file: {error:#}").replace(&*path.to_string_lossy(), &name))?;
    Ok(Some(text).filter(|text| text != MISSING))
}

#[derive(Debug, PartialEq)]
pub struct BadLine {
    pub number: usize,
    pub fault: &'static str,
}

pub fn parse(text: &str) -> Result<Variables, BadLine> {
    let mut variables = Variables::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (line, next) = split_line(rest);
        rest = if line.starts_with(['#', ';']) {
            next
        } else {
            let line_number = || text.matches('\n').count() - rest.matches('\n').count() + 1;
            let (name, value, next) = assignment(rest).map_err(|fault| BadLine { number: line_number(), fault })?;
            variables.insert(name.into(), value);
            next
        }
        .trim_start();
    }
    Ok(variables)
}

/// The name and value at the start of `text`, and what follows them.
fn assignment(text: &str) -> Result<(&str, String, &str), &'static str> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (name, rest) = text.split_once('=').unwrap_or_default();
    let name = name.strip_prefix("export ").unwrap_or(name).trim_matches([' ', '\t']);
    if !is_name(name) {
        return Err(
            "this is not NAME=VALUE. A name has letters, digits and _, and a value of several lines needs quotes",
        );
    }
    let mut chars = rest.trim_start_matches([' ', '\t']).chars();
    let value = match chars.next() {
        Some(quote @ ('"' | '\'')) => quoted(&mut chars, quote).ok_or("its quote is never closed")?,
        Some('“' | '‘') => return Err("the value starts with a curly quote. Use ' or \""),
        _ => {
            let (value, next) = split_line(rest);
            if value.contains(" #") || value.contains("\t#") || value.contains('\\') {
                return Err("programs differ on what `\\` and ` #` mean here. \
                            Put the value in single quotes, and a comment on a line of its own");
            }
            return Ok((name, value.trim().into(), next));
        }
    };
    let (after, next) = split_line(chars.as_str());
    if after.trim().is_empty() {
        Ok((name, value, next))
    } else {
        Err("there is more after the closing quote. Put a comment on a line of its own")
    }
}

fn quoted(chars: &mut Chars, quote: char) -> Option<String> {
    let mut value = String::new();
    loop {
        match chars.next()? {
            c if c == quote => return Some(value),
            '\\' if quote == '"' => match chars.next()? {
                '\n' => {}
                escaped @ ('"' | '\\' | '`' | '$') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            c => value.push(c),
        }
    }
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_systemd_reads_them() {
        let text = "# a comment\n\nexport A = a$b#c \nB='x \\ #y' \nC=\"one\\\"\ntwo\\n\"\nD=\n;E=1";
        let expected = [("A", "a$b#c"), ("B", "x \\ #y"), ("C", "one\"\ntwo\\n"), ("D", "")];
        assert_eq!(parse(text), Ok(expected.map(|(name, value)| (name.to_owned(), value.to_owned())).into()));
    }

    #[test]
    fn what_is_ambiguous_names_its_line() {
        for bad in
            ["B=x # why", "B=a\\b", "B", "B\nC=1", "B='x", "B='x'y", "B='x' # why", "1B=x", "=x", "B=“x”", "B: x"]
        {
            assert_eq!(parse(&format!("A=1\n\n{bad}\n")).unwrap_err().number, 3, "{bad}");
        }
    }
}
