//! The configuration file. The core and each feature read their own top-level keys from it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde::de::{self, DeserializeOwned, Deserializer, IgnoredAny, Visitor};
use toml::Spanned;

use crate::base::text::list;
use crate::base::toml::{error_at, parse_toml, read_text};

/// Read when no `--config` is given. The NixOS module puts its file here.
const DEFAULT_FILE: &str = "/etc/mcp-sandbox/config.toml";

/// The configuration file. If there is none, every key has its default.
#[derive(Default)]
pub struct ConfigFile {
    path: Option<PathBuf>,
    text: String,
    /// The top-level keys that have been asked for.
    known: Vec<&'static str>,
}

impl ConfigFile {
    pub fn open(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path.or(Some(Path::new(DEFAULT_FILE)).filter(|path| path.exists())) else {
            return Ok(Self::default());
        };
        Ok(Self { text: read_text(path)?, path: Some(std::path::absolute(path)?), known: Vec::new() })
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Reads the top-level keys that are fields of `T`. Each of its `paths` is taken as relative to the file.
    pub fn read<T: DeserializeOwned>(&mut self, paths: fn(&mut T) -> Vec<&mut PathBuf>) -> anyhow::Result<T> {
        let file = self.path.as_deref().unwrap_or(Path::new(""));
        self.known.extend(field_names::<T>());
        let mut settings: T = parse_toml(file, &self.text)?;
        for path in paths(&mut settings) {
            ensure!(
                !path.as_os_str().is_empty(),
                "{}: a key that names a file or a directory is \"\". Give it a path, or remove it.",
                file.display()
            );
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => file.parent().unwrap_or(file).join(&path),
            };
        }
        Ok(settings)
    }

    /// Fails for a top-level key that nobody has read, or that two have.
    pub fn check_each_key_is_read_once(&self) -> anyhow::Result<()> {
        let mut seen = BTreeSet::new();
        for key in &self.known {
            ensure!(seen.insert(key), "Two features have a setting that is called `{key}`.");
        }
        let Some(file) = &self.path else { return Ok(()) };
        let keys: BTreeMap<Spanned<String>, IgnoredAny> = parse_toml(file, &self.text)?;
        let Some(unknown) = keys.keys().find(|key| !self.known.contains(&key.get_ref().as_str())) else {
            return Ok(());
        };
        let known = list(self.known.iter().map(|key| format!("`{key}`")));
        let message = format!("unknown field `{}`, expected one of {known}", unknown.get_ref());
        Err(error_at(file, &self.text, unknown.span().start, &message))
    }
}

/// A struct tells these to any deserializer that it is read from.
fn field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut names: &[&str] = &[];
    // It always fails, since the listener has no values to give.
    let _ = T::deserialize(FieldListener(&mut names));
    names
}

struct FieldListener<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for FieldListener<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("it has no values"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = names;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Settings {
        greeting: String,
    }

    #[test]
    fn a_key_that_two_features_read_is_refused() {
        let mut file = ConfigFile::default();
        assert_eq!(file.read::<Settings>(|_| Vec::new()).unwrap().greeting, "");
        file.check_each_key_is_read_once().unwrap();
        file.read::<Settings>(|_| Vec::new()).unwrap();
        assert!(file.check_each_key_is_read_once().unwrap_err().to_string().contains("`greeting`"));
    }
}
