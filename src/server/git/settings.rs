//! The listed repositories: `[git.repos]`, and `[github.repos]`, each of which is one of those too.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use serde::Deserialize;
use url::Url;

use super::url::GitUrl;
use crate::base::text::is_name;
use crate::base::toml::Bounded;
use crate::server::config::ssh_keys::HostKey;
use crate::server::config::values::is_loopback;

/// A workflow runs the repository's own actions with the same secrets.
const GITHUB_WORKFLOWS: [&str; 2] = [".github/workflows", ".github/actions"];
/// Where the other common CI services look for what to run.
const OTHER_WORKFLOWS: &str = "\
    .gitea/workflows .gitea/actions .forgejo/workflows .forgejo/actions .gitlab-ci.yml .gitlab-ci.yaml .gitlab/ci \
    .woodpecker .woodpecker.yml .woodpecker.yaml .drone.yml .drone.yaml .drone.jsonnet .drone.star .drone.starlark \
    .circleci .buildkite buildkite.yml buildkite.yaml .builds .build.yml .build.yaml .travis.yml .travis.yaml \
    azure-pipelines.yml azure-pipelines.yaml .azure-pipelines .azure-pipelines.yml .azure-pipelines.yaml \
    bitbucket-pipelines.yml Jenkinsfile .cirrus.yml .cirrus.yaml .cirrus.star .semaphore .tekton .teamcity \
    appveyor.yml .appveyor.yml cloudbuild.yml cloudbuild.yaml buildspec.yml buildspec.yaml";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub git: GitTable,
    pub github: GitHubTable,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GitTable {
    /// How long a host may take to list its branches.
    pub timeout_seconds: Bounded<1, 600>,
    pub repos: BTreeMap<String, GitRepository>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitRepository {
    pub url: GitUrl,
    pub token_file: Option<PathBuf>,
    pub username: Option<String>,
    pub key_file: Option<PathBuf>,
    pub host_key: Option<HostKey>,
    #[serde(default)]
    pub write_branches: Vec<String>,
    #[serde(default)]
    pub allow_workflows: bool,
    #[serde(default = "all_workflows")]
    pub workflow_paths: Vec<WorkflowPath>,
    #[serde(default = "max_push_mb")]
    pub max_push_mb: Bounded<1, 10_000>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GitHubTable {
    pub api_url: ApiUrl,
    pub repos: BTreeMap<RepositoryName, GitHubRepository>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitHubRepository {
    pub token_file: PathBuf,
    #[serde(default)]
    pub write_branches: Vec<String>,
    #[serde(default)]
    pub allow_workflows: bool,
    #[serde(default = "github_workflows")]
    pub workflow_paths: Vec<WorkflowPath>,
    #[serde(default = "max_push_mb")]
    pub max_push_mb: Bounded<1, 10_000>,
    #[serde(default)]
    pub allow_merge: bool,
}

/// A file or directory, from the repository's root.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WorkflowPath(pub String);

impl Default for GitTable {
    fn default() -> Self {
        Self { timeout_seconds: Bounded(30), repos: BTreeMap::new() }
    }
}

impl TryFrom<String> for WorkflowPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = text.trim().trim_start_matches("./").trim_matches('/');
        if path.contains(['*', '?', '\\']) || path.split('/').any(|step| ["", ".", ".."].contains(&step)) {
            return Err(format!("`{text}` is not a file or directory. Write it like .github/workflows, with no *"));
        }
        Ok(Self(path.into()))
    }
}

impl Settings {
    pub fn has_repositories(&self) -> bool {
        !self.git.repos.is_empty() || !self.github.repos.is_empty()
    }

    /// Checks the repositories of both tables, and returns them by name.
    pub fn repositories(&self) -> anyhow::Result<BTreeMap<String, GitRepository>> {
        let Self { git, github } = self;
        let mut all = git.repos.clone();
        for (name, repository) in &all {
            repository.check(name).map_err(|error| anyhow!("git.repos.{name}: {error}"))?;
        }
        for (RepositoryName(name), repository) in &github.repos {
            let url = format!("{}/{name}.git", github.site()).try_into();
            let repository = GitRepository {
                url: url.map_err(|error| anyhow!("github.repos.\"{name}\": {error}"))?,
                token_file: Some(repository.token_file.clone()),
                username: None,
                key_file: None,
                host_key: None,
                write_branches: repository.write_branches.clone(),
                allow_workflows: repository.allow_workflows,
                workflow_paths: repository.workflow_paths.clone(),
                max_push_mb: repository.max_push_mb,
            };
            all.insert(name.clone(), repository);
        }
        for (name, repository) in &all {
            // Beside `*`, it would leave open the very branch that it was meant to close.
            if let Some(pattern) = repository.write_branches.iter().find(|pattern| pattern.starts_with('!')) {
                bail!("{name}: write_branches cannot exclude, as `{pattern}` tries to. List only what may be written");
            }
        }
        for (name, repository) in &git.repos {
            let is_twin = |other: &GitRepository| other.url.address().eq_ignore_ascii_case(&repository.url.address());
            if let Some((twin, _)) = all.iter().find(|(other, rules)| *other != name && is_twin(rules)) {
                bail!("the repositories {name} and {twin} have the same URL. List it once");
            }
        }
        Ok(all)
    }
}

impl GitRepository {
    fn check(&self, name: &str) -> anyhow::Result<()> {
        ensure!(is_name(&name.replace('.', "-"), 64), "use up to 64 letters, digits, dots, - and _ for the name");
        if self.url.is_ssh {
            ensure!(
                self.token_file.is_none() && self.username.is_none(),
                "token_file and username are for https. For an SSH URL, set key_file and host_key"
            );
            ensure!(
                self.key_file.is_some(),
                "an SSH URL needs key_file: a private key without a passphrase. For HTTPS, start the URL with https://"
            );
            ensure!(
                self.host_key.is_some(),
                "an SSH URL needs host_key, as there is no trust on first use. `ssh-keyscan -p {} {}` prints it",
                self.url.port.unwrap_or(22),
                self.url.host
            );
        } else {
            ensure!(
                self.key_file.is_none() && self.host_key.is_none(),
                "key_file and host_key are for SSH. For an https URL, set token_file"
            );
            ensure!(
                self.token_file.is_some() || (self.write_branches.is_empty() && self.username.is_none()),
                "write_branches and username need token_file"
            );
        }
        let never_matches = |pattern: &&String| {
            pattern.is_empty()
                || pattern.starts_with("refs/")
                || pattern.ends_with('/')
                || pattern.contains([' ', '?', '[', '^'])
        };
        if let Some(pattern) = self.write_branches.iter().find(never_matches) {
            bail!("no branch can match `{pattern}`. Write it like agent/*, without refs/heads/");
        }
        Ok(())
    }
}

impl GitHubTable {
    /// Where the repositories of this API are. GitHub's own is at `api.SITE`, and an Enterprise Server's at
    /// `SITE/api/v3`.
    fn site(&self) -> String {
        let api = &self.api_url.0;
        match (api.strip_suffix("/api/v3"), Url::parse(api)) {
            (Some(site), _) => site.into(),
            (None, Ok(url)) if url.domain().is_some_and(|host| host.starts_with("api.")) => api.replacen("api.", "", 1),
            (None, _) => api.clone(),
        }
    }
}

fn all_workflows() -> Vec<WorkflowPath> {
    GITHUB_WORKFLOWS
        .into_iter()
        .chain(OTHER_WORKFLOWS.split_whitespace())
        .map(|path| WorkflowPath(path.into()))
        .collect()
}

fn github_workflows() -> Vec<WorkflowPath> {
    GITHUB_WORKFLOWS.map(|path| WorkflowPath(path.into())).into()
}

fn max_push_mb() -> Bounded<1, 10_000> {
    Bounded(100)
}

/// The URL of GitHub's API, without a trailing slash.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct ApiUrl(pub String);

impl Default for ApiUrl {
    fn default() -> Self {
        Self("https://api.github.com".into())
    }
}

impl TryFrom<String> for ApiUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let url =
            Url::parse(text).ok().filter(|url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url)));
        url.map(|url| Self(url.as_str().trim_end_matches('/').into()))
            .ok_or_else(|| "tokens are sent there, so it must be an https URL".into())
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct RepositoryName(pub String);

impl TryFrom<String> for RepositoryName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let is_repository =
            |name: &str| is_name(&format!("x{}", name.replace('.', "")), 101) && !name.trim_matches('.').is_empty();
        let fits = text.split_once('/').is_some_and(|(owner, name)| is_name(owner, 39) && is_repository(name));
        if fits {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a repository. Write it like \"owner/repo\", in quotes"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_github_repositorys_url_follows_from_the_api() {
        for (api, site) in [
            ("https://api.github.com", "https://github.com"),
            ("https://api.acme.ghe.com/", "https://acme.ghe.com"),
            ("https://api.example.com/api/v3", "https://api.example.com"),
            ("http://127.0.0.1:9", "http://127.0.0.1:9"),
        ] {
            assert_eq!(
                GitHubTable { api_url: api.to_owned().try_into().unwrap(), repos: BTreeMap::new() }.site(),
                site
            );
        }
    }
}
