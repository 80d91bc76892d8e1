//! The names of images and registries, and the owner's patterns for them. Short ones mean what they do to Docker.

use oci_client::Reference;
use serde::Deserialize;

use crate::base::text::{one_line, wildcard};

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct ImageName(pub Reference);

/// `*` stands for any run of characters. Without a tag or a digest, it covers all.
#[derive(Clone, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
#[display("{registry}/{rest}")]
pub struct ImagePattern {
    registry: String,
    /// The repository, and perhaps a tag or a digest.
    rest: String,
}

/// A host, and its port if that is not the usual one.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct RegistryName(pub String);

impl TryFrom<String> for ImageName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // The library's grammar takes any letter and digit, where a registry's takes ASCII alone.
        let parsed = Some(text.trim()).filter(|text| text.is_ascii() && text.len() < 500);
        parsed.and_then(|text| text.parse().ok()).map(Self).ok_or_else(|| {
            format!(
                "`{}` is not an image's name. Write it like python:3.12-slim or registry.example.com/team/app:1, \
                 in lower case and with no scheme",
                one_line(&text, 200)
            )
        })
    }
}

impl ImagePattern {
    pub fn official() -> Self {
        Self { registry: DOCKER_HUB.into(), rest: "library/*".into() }
    }

    pub fn covers(&self, ImageName(image): &ImageName) -> bool {
        let repository = image.repository();
        // Beside a digest, a tag is only a comment.
        let exact = match image.digest() {
            Some(digest) => format!("{repository}@{digest}"),
            None => format!("{repository}:{}", image.tag().unwrap_or_default()),
        };
        wildcard(&self.registry, image.registry())
            && (wildcard(&self.rest, repository) || (self.rest.contains([':', '@']) && wildcard(&self.rest, &exact)))
    }

    /// Whether the owner has written this very registry, and so knows where that is.
    pub fn names(&self, registry: &str) -> bool {
        self.registry == registry
    }
}

impl TryFrom<String> for ImagePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let is_registry = |first: &str| first.contains(['.', ':']) || ["localhost", "*"].contains(&first);
        let (registry, rest) = match text.split_once('/') {
            _ if text == "*" => ("*", "*"),
            Some((first, rest)) if is_registry(first) => (first, rest),
            _ => (DOCKER_HUB, text),
        };
        let registry = normal_registry(registry);
        let is_official = registry == DOCKER_HUB && !rest.contains('/') && rest != "*";
        let rest = match rest.split_once('@') {
            Some((name, digest)) => format!("{}@{digest}", name.split(':').next().unwrap_or(name)),
            None => rest.to_owned(),
        };
        let is_odd = |c: char| !c.is_ascii_alphanumeric() && !"*._-:/@".contains(c);
        let is_host =
            is_official && !text.contains('/') && rest.split(':').next().is_some_and(|name| name.contains('.'));
        // Only a tag can have capitals.
        let has_capitals = rest.split(':').next().is_some_and(|name| name.contains(char::is_uppercase));
        if has_capitals
            || rest.is_empty()
            || text.contains(is_odd)
            || text.contains("//")
            || text.ends_with('/')
            || is_host
        {
            return Err(format!(
                "`{text}` covers no image. Write it like python, docker.io/library/* or registry.example.com/team/*"
            ));
        }
        Ok(Self { registry, rest: if is_official { format!("library/{rest}") } else { rest } })
    }
}

impl TryFrom<String> for RegistryName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = normal_registry(text.trim());
        match ImageName::try_from(format!("{name}/team/app")) {
            Ok(ImageName(image)) if image.registry() == name => Ok(Self(name)),
            _ => Err(format!("`{text}` is not a registry. Write it like \"registry.example.com\", in quotes")),
        }
    }
}

fn normal_registry(name: &str) -> String {
    match name.to_lowercase() {
        name if ["index.docker.io", "registry-1.docker.io"].contains(&name.as_str()) => DOCKER_HUB.into(),
        name => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_short_and_full_names_and_nothing_that_only_looks_like_them() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let pinned = format!("python@{digest}");
        let tagged = format!("python:3.12@{digest}");
        for (pattern, image, expected) in [
            ("docker.io/library/*", "python:3.12-slim", true),
            ("docker.io/library/*", "index.docker.io/library/python", true),
            ("docker.io/library/*", &pinned, true),
            ("docker.io/library/*", "someone/python", false),
            ("docker.io/library/*", "example.com/library/python", false),
            ("docker.io/*", "someone/python", true),
            ("python", "python:3.12", true),
            ("python", "python2", false),
            ("python:3.*", "python:3.12", true),
            ("python:3.*", "python", false),
            ("python:3.*", &tagged, false),
            (&tagged, &pinned, true),
            ("*-slim", "python:3-slim", false),
            ("*.example.com/*", "registry.example.com/a/b", true),
            ("*.example.com/*", "evil.test/a.example.com/b", false),
            ("localhost:5000/*", "localhost:5001/a", false),
            ("*", "example.com:8443/a/b:c", true),
        ] {
            let name = ImageName::try_from(image.to_owned()).unwrap();
            assert_eq!(
                ImagePattern::try_from(pattern.to_owned()).unwrap().covers(&name),
                expected,
                "{pattern} {image}"
            );
        }
        for odd in ["", "https://example.com/*", "example.com", "example.com/", "a, b", "example.com/Team/*"] {
            assert!(
                ImagePattern::try_from(odd.to_owned()).is_err_and(|error| error.contains("covers no image")),
                "{odd}"
            );
        }
    }
}
