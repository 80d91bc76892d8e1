//! Reads the registries' pages, and rewrites their links to lead back to the installer.

use lazy_regex::{Lazy, lazy_regex};
use percent_encoding::percent_decode_str;
use regex::{Captures, Regex};
use url::Url;

static LINK: Lazy<Regex> = lazy_regex!(r#"href=["']([^"']*)["']"#);
static TARBALL: Lazy<Regex> = lazy_regex!(r#""tarball": ?"[^"]*/([^"/]*)""#);
static NPM_PATH: Lazy<Regex> =
    lazy_regex!(r"(?-u)^/((?:@\w[\w.-]{0,99}/)?\w[\w.-]{0,213})(?:/-/(\w[\w.+-]{0,299}\.tgz))?$");

/// What npm asks for: a package's document, or one of its files.
pub struct NpmPath {
    pub name: String,
    pub file: Option<String>,
}

impl NpmPath {
    pub fn parse(path: &str) -> Option<Self> {
        let path = percent_decode_str(path).decode_utf8_lossy();
        let parts = NPM_PATH.captures(&path)?;
        Some(Self { name: parts.get(1)?.as_str().into(), file: parts.get(2).map(|file| file.as_str().into()) })
    }
}

/// An npm package's document, in which each file's URL is `prefix` and the file's name.
pub fn with_local_tarballs(document: &str, prefix: &str) -> String {
    let local = |found: &Captures| format!("\"tarball\":\"{prefix}{}\"", found.extract::<1>().1.concat());
    TARBALL.replace_all(document, local).into_owned()
}

/// A PyPI project's page, which came from `base`, with each link cut down to its file's name and hash.
pub fn with_local_links(page: &str, base: &Url) -> String {
    let local = |found: &Captures| match target(found, base) {
        Some(url) => format!("href=\"{}#{}\"", file_name(&url), url.fragment().unwrap_or_default()),
        None => String::new(),
    };
    LINK.replace_all(page, local).into_owned()
}

/// Where the page's link to the file `name` leads.
pub fn find_link(page: &str, base: &Url, name: &str) -> Option<Url> {
    let mut targets = LINK.captures_iter(page).filter_map(|found| target(&found, base));
    targets.find(|url| percent_decode_str(file_name(url)).eq(percent_decode_str(name)))
}

fn target(link: &Captures, base: &Url) -> Option<Url> {
    base.join(&link.get(1)?.as_str().replace("&amp;", "&")).ok()
}

fn file_name(url: &Url) -> &str {
    url.path().rsplit('/').next().unwrap_or_default()
}
