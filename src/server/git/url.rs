//! A repository's URL, and the other ways in which people write it.

use serde::Deserialize;
use url::Url;

use crate::server::config::values::is_loopback;

const EXAMPLE: &str = "Write it like https://git.example.com/me/site.git or git@git.example.com:me/site.git";

/// A repository's URL. It holds no credential, and no character that a shell, a URL or git's configuration would take
/// for its own.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct GitUrl {
    pub text: String,
    pub host: String,
    pub port: Option<u16>,
    /// The path as the host gets it. In `user@host:path`, it need not start with a slash.
    pub path: String,
    pub is_ssh: bool,
    pub user: Option<String>,
}

impl GitUrl {
    /// The host and the path, as one repository has them in all of its URLs.
    pub fn address(&self) -> String {
        format!("{}{}/{}", self.host, self.port_suffix(), self.stem())
    }

    /// The URL without `.git`. For a repository that is reached by SSH, this is where it usually is on the web.
    pub fn web_url(&self) -> String {
        if self.is_ssh {
            format!("https://{}/{}", self.host, self.stem())
        } else {
            without_git_suffix(&self.text).into()
        }
    }

    /// The usual ways to write this URL, each without `.git`. The first is the listed one.
    pub fn spellings(&self) -> Vec<String> {
        let host = &self.host;
        let stem = self.stem();
        let user = self.user.as_deref().unwrap_or("git");
        let port = if self.is_ssh { self.port_suffix() } else { String::new() };
        let mut spellings = vec![without_git_suffix(&self.text).to_owned()];
        for spelling in [
            format!("https://{host}/{stem}"),
            format!("{user}@{host}:{stem}"),
            format!("{user}@{host}:/{stem}"),
            format!("ssh://{user}@{host}/{stem}"),
            format!("ssh://{user}@{host}{port}/{stem}"),
        ] {
            if !spellings.contains(&spelling) {
                spellings.push(spelling);
            }
        }
        spellings
    }

    fn stem(&self) -> &str {
        without_git_suffix(&self.path).trim_start_matches('/')
    }

    fn port_suffix(&self) -> String {
        self.port.map(|port| format!(":{port}")).unwrap_or_default()
    }

    fn from_url(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).map_err(|error| format!("this is not a URL: {error}. {EXAMPLE}"))?;
        let is_ssh = match url.scheme() {
            "ssh" => true,
            "https" => false,
            "http" if is_loopback(&url) => false,
            "http" => return Err("plain http would show the token to the network. Use https or SSH".into()),
            _ => return Err(format!("only https and SSH are supported. {EXAMPLE}")),
        };
        if url.password().is_some() || (!is_ssh && !url.username().is_empty()) {
            return Err("the agent sees this URL. Move its user to `username`, and its token to `token_file`".into());
        }
        Ok(Self {
            text: url.to_string(),
            host: url.host_str().unwrap_or_default().into(),
            port: url.port(),
            path: url.path().into(),
            is_ssh,
            user: (!url.username().is_empty()).then(|| url.username().into()),
        })
    }

    fn from_scp_form(text: &str) -> Result<Self, String> {
        let (login, path) = text.split_once(':').ok_or_else(|| format!("this is not a URL. {EXAMPLE}"))?;
        let (user, host) = login.split_once('@').map_or((None, login), |(user, host)| (Some(user.into()), host));
        Ok(Self { text: text.into(), host: host.into(), port: None, path: path.into(), is_ssh: true, user })
    }
}

impl TryFrom<String> for GitUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let url = if text.contains("://") { Self::from_url(text)? } else { Self::from_scp_form(text)? };
        let is_plain = |part: &str, others: &str| {
            !part.is_empty()
                && !part.starts_with('-')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c) || others.contains(c))
        };
        let is_segment =
            |segment: &str| is_plain(segment.trim_start_matches('-'), "~+%@") && ![".", ".."].contains(&segment);
        let fits = is_plain(&url.text, "~+%@/:[]")
            && is_plain(&url.host, "[:]")
            && url.user.as_deref().is_none_or(|user| is_plain(user, ""))
            && !url.path.starts_with('-')
            && url.stem().split('/').all(is_segment);
        if fits { Ok(url) } else { Err(format!("this is not the URL of a repository. {EXAMPLE}")) }
    }
}

fn without_git_suffix(text: &str) -> &str {
    let text = text.trim_end_matches('/');
    text.strip_suffix(".git").unwrap_or(text).trim_end_matches('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<GitUrl, String> {
        text.to_owned().try_into()
    }

    #[test]
    fn each_form_is_known_by_the_others() {
        let forms = ["https://example.com/me/site", "git@example.com:me/site", "ssh://git@example.com/me/site"]
            .map(String::from);
        for form in &forms {
            for ending in ["", ".git", ".git/", "/"] {
                let url = parse(&format!(" {form}{ending}\n")).unwrap();
                assert_eq!(url.address(), "example.com/me/site");
                assert!(forms.iter().all(|form| url.spellings().contains(form)), "{:?}", url.spellings());
            }
        }
        assert_eq!(parse("https://example.com/me/-site").unwrap().address(), "example.com/me/-site");
        assert_eq!(parse("ssh://me@[::1]:2222/~/a.git").unwrap().address(), "[::1]:2222/~/a");
    }

    #[test]
    fn what_could_leak_or_be_taken_for_an_option_is_refused() {
        for (text, reason) in [
            ("https://token@example.com/a.git", "token_file"),
            ("ssh://me:secret@example.com/a.git", "token_file"),
            ("http://example.com/a.git", "plain http"),
            ("git://example.com/a.git", "only https and SSH"),
            ("/srv/a.git", "not a URL"),
            ("-oProxyCommand=x:a", "not the URL of a repository"),
            ("ext::sh", "not the URL of a repository"),
            ("git@example.com:-a", "not the URL of a repository"),
            ("git@example.com:../a", "not the URL of a repository"),
            ("git@example.com:a\"b", "not the URL of a repository"),
            ("https://example.com/a?b", "not the URL of a repository"),
            ("https://example.com/", "not the URL of a repository"),
        ] {
            assert!(parse(text).err().is_some_and(|error| error.contains(reason)), "{text}");
        }
    }
}
