//! A request as an SSH command line: `ACTION [NAME=VALUE]...`, with percent-encoded values.

use std::collections::BTreeMap;
use std::fmt;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::value::{MapAccessDeserializer, MapDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;

use super::request::{Request, RequestKind};
use crate::base::text::{list, one_line};

const MAX_LENGTH: usize = 8192;

/// A line's first word, and the rest of it.
pub struct Line<'a> {
    pub word: &'a str,
    rest: &'a str,
}

/// A line's decoded values, by name.
pub struct Params(pub BTreeMap<String, String>);

impl<'a> Line<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, String> {
        if line.len() > MAX_LENGTH {
            return Err(format!("The request is over {MAX_LENGTH} bytes."));
        }
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" -_.,:/+@=%~#".contains(byte);
        if let Some(&byte) = line.iter().find(|byte| !is_plain(byte)) {
            return Err(format!(
                "This is not a shell, and `{}` has no meaning here. Write ACTION NAME=VALUE ..., \
                 with values percent-encoded.",
                byte.escape_ascii()
            ));
        }
        let line = str::from_utf8(line).map_err(|error| error.to_string())?.trim();
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        Ok(Self { word, rest })
    }

    pub fn params(&self) -> Result<Params, String> {
        let mut params = BTreeMap::new();
        for word in self.rest.split_whitespace() {
            let (name, value) =
                word.split_once('=').ok_or_else(|| format!("`{}` is not NAME=VALUE.", one_line(word, 64)))?;
            let value = decode(value)
                .ok_or_else(|| format!("The value of `{}` is not percent-encoded UTF-8.", one_line(name, 64)))?;
            if params.insert(name.to_owned(), value).is_some() {
                return Err(format!("`{}` is given twice.", one_line(name, 64)));
            }
        }
        Ok(Params(params))
    }
}

impl Params {
    /// The built-in request of this kind that has these parameters.
    pub fn into_request(self, kind: RequestKind) -> Result<Request, String> {
        let fields = self.0.into_iter().map(|(name, text)| (name.clone(), Param { name, text }));
        let variant = std::iter::once((kind.name(), MapDeserializer::new(fields)));
        Request::deserialize(MapAccessDeserializer::new(MapDeserializer::new(variant))).map_err(|fault| match fault {
            Fault::Unknown { name, known } => Self::unknown(&name, kind.name(), known),
            Fault::Other(message) => message,
        })
    }

    /// The refusal of a parameter that an action does not take.
    pub fn unknown(name: &str, action: &str, known: &[&str]) -> String {
        format!("`{}` is not a parameter of {action}. It takes: {}.", one_line(name, 64), list(known))
    }
}

/// Writes the request's line.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let params = match self {
            Self::Catalogue => return Ok(()),
            Self::Action(action) => {
                f.write_str(&action.name)?;
                serde_json::to_value(&action.params).map_err(|_| fmt::Error)?
            }
            built_in => {
                let kind = RequestKind::from(built_in);
                f.write_str(&kind.word())?;
                let mut tagged = serde_json::to_value(built_in).map_err(|_| fmt::Error)?;
                tagged.get_mut(kind.name()).ok_or(fmt::Error)?.take()
            }
        };
        for (name, value) in params.as_object().into_iter().flatten() {
            match value {
                Value::Null => {}
                Value::String(text) => write!(f, " {name}={}", utf8_percent_encode(text, NON_ALPHANUMERIC))?,
                number => write!(f, " {name}={number}")?,
            }
        }
        Ok(())
    }
}

/// Unlike the library by itself, this takes no `%` without two digits after it.
fn decode(value: &str) -> Option<String> {
    let starts_with_digits =
        |rest: &str| rest.get(..2).is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    if !value.split('%').skip(1).all(starts_with_digits) {
        return None;
    }
    Some(percent_decode_str(value).decode_utf8().ok()?.into_owned())
}

/// One parameter, whose text is read as whatever type its field has.
struct Param {
    name: String,
    text: String,
}

impl<'de> Deserializer<'de> for Param {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_string(self.text)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(self)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        // No parameter may be this large, so the check of its range refuses it, and says what it takes.
        visitor.visit_u64(self.text.parse().unwrap_or(u64::MAX))
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, choices: &[&str], visitor: V) -> Result<V::Value, Fault> {
        if !choices.contains(&self.text.as_str()) {
            return Err(Fault::Other(format!("`{}` must be {}.", self.name, choices.join(" or "))));
        }
        visitor.visit_enum(self.text.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Fault> for Param {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Why parameters do not fit their request.
#[derive(Debug, derive_more::Display)]
enum Fault {
    #[display("`{name}` is unknown")]
    Unknown {
        name: String,
        known: &'static [&'static str],
    },
    Other(String),
}

impl std::error::Error for Fault {}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::Unknown { name: name.into(), known }
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Other(format!("`{name}` is missing."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_read_as_it_was_written() {
        for written in [
            "status",
            "logs project=app lines=5 match=a%20%2B%25b",
            "rollback project=app from=v1 wait_seconds=0",
            "gate.changes project=app ref=main",
            "gate.check",
            "passkey job=a decision=deny credential=b authenticator_data=c client_data=d signature=e",
        ] {
            let line = Line::parse(written.as_bytes()).unwrap();
            let request = line.params().unwrap().into_request(RequestKind::parse(line.word).unwrap()).unwrap();
            assert_eq!(request.to_string(), written);
        }
    }
}
