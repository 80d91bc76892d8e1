//! npm and PyPI packages for a sandbox that may have no network.
//!
//! The installer fetches them into a cache that only it can write. It is given names and versions,
//! never a URL or a path, and runs no package's code. The sandbox then copies what it asked for.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use serde_json::{Value, json};

use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::error::{Error, Result};
use crate::protocol::runner::Destination;
use crate::protocol::worker::{Run, Status};
use crate::server::tools::context::Context;
use crate::server::tools::job_text;

const MAX_PACKAGES: usize = 200;

static FORMS: LazyLock<Option<[Regex; 3]>> = LazyLock::new(|| {
    let npm_name = r"^(@[a-z0-9][a-z0-9._-]*/)?[A-Za-z0-9][A-Za-z0-9._-]*$";
    let npm_version = r"^[A-Za-z0-9^~<>=*][A-Za-z0-9.^~<>=*| +-]*$";
    let pip = r"^[A-Za-z0-9][A-Za-z0-9._-]*(\[[A-Za-z0-9,._-]+\])?( *[=<>!~]=? *[A-Za-z0-9.*+!]+ *,?)*$";
    Some([Regex::new(npm_name).ok()?, Regex::new(npm_version).ok()?, Regex::new(pip).ok()?])
});

pub struct Packages {
    kind: &'static str,
    /// What the installer is given.
    pub wanted: String,
}

#[derive(Default)]
pub struct Install {
    /// Goes in front of the sandbox's command, and needs `env`.
    pub script: &'static str,
    pub env: BTreeMap<String, String>,
    pub log: String,
}

impl Packages {
    pub fn npm(specifications: &[String], manifest: Option<&str>) -> Result<Option<Self>> {
        let manifest: Value = manifest
            .map(crate::base::json::parse)
            .transpose()
            .map_err(|error| Error::invalid(format!("package_json is not JSON: {error}")))?
            .unwrap_or_default();
        let listed =
            ["devDependencies", "dependencies"].into_iter().filter_map(|key| manifest.get(key)?.as_object()).flatten();
        let listed = listed.map(|(name, version)| (name.as_str(), version.as_str().unwrap_or_default()));
        let named = specifications.iter().map(|text| {
            text.trim().rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((text.trim(), "latest"))
        });
        let all: BTreeMap<&str, &str> = listed.chain(named).collect();
        let [name_form, version_form, _] =
            FORMS.as_ref().ok_or_else(|| Error::internal("Packages cannot be checked."))?;
        if let Some((name, version)) = all
            .iter()
            .find(|(name, version)| !name_form.is_match(name) || !version_form.is_match(version) || is_file(version))
        {
            return Err(bad(&format!("{name}@{version}"), "lodash or lodash@4"));
        }
        Self::new("npm", all.len(), json!({ "private": true, "dependencies": all }).to_string())
    }

    pub fn pip(specifications: &[String]) -> Result<Option<Self>> {
        let [.., form] = FORMS.as_ref().ok_or_else(|| Error::internal("Packages cannot be checked."))?;
        // Models write npm's `name@1` here too.
        let usual = |text: &String| {
            text.trim()
                .split_once('@')
                .filter(|(_, version)| version.starts_with(|c: char| c.is_ascii_digit()))
                .map_or(text.trim().to_owned(), |(name, version)| format!("{name}=={version}.*"))
        };
        let mut all: Vec<String> = specifications.iter().map(usual).collect();
        all.sort();
        if let Some(odd) = all.iter().find(|text| !form.is_match(text) || is_file(text)) {
            return Err(bad(odd, "numpy or numpy==2.1.0"));
        }
        Self::new("pip", all.len(), all.join("\n"))
    }

    fn new(kind: &'static str, count: usize, wanted: String) -> Result<Option<Self>> {
        if count > MAX_PACKAGES || wanted.len() > 30_000 {
            return Err(Error::invalid(format!("That is too many packages: {MAX_PACKAGES} at most.")));
        }
        Ok((count > 0).then_some(Self { kind, wanted }))
    }

    /// If the fetch takes longer than `wait`, it goes on, and the script waits for it.
    pub async fn install(&self, context: &Context, wait: Duration) -> Result<Install> {
        // With the day in the key, `latest` is looked up again daily.
        let key = hex(&sha256(format!("{} {} {}", self.kind, now() / 86_400, self.wanted)));
        let env = BTreeMap::from(
            [("KIND", self.kind.to_owned()), ("KEY", key), ("RUN", hex(&random::<12>()))]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        let mut run =
            Run { env: env.clone(), timeout_ms: Some(600_000), ..Run::script(include_str!("install.sh"), wait) };
        run.env.insert("WANTED".into(), self.wanted.clone());
        let report = context.work(Destination::Installer, &run).await?;
        if report.ending.status == Status::Killed {
            let how = job_text::state(&report.ending);
            return Err(Error::unavailable(format!("The job that fetched the packages {how}, so nothing ran.")));
        }
        if report.ending.is_failure() {
            return Err(Error::invalid(format!(
                "The packages could not be installed, so nothing ran. Check their names and versions.\n{}{}",
                report.stdout, report.stderr
            )));
        }
        let log = match report.ending.status {
            Status::Running => "Still being fetched. The job waits for that.".into(),
            _ => report.stdout,
        };
        Ok(Install { script: include_str!("adopt.sh"), env, log })
    }
}

/// Both installers would take such a name for a local archive.
fn is_file(text: &str) -> bool {
    [".tgz", ".tar", ".gz", ".zip", ".whl", ".bz2", ".xz"].iter().any(|ending| text.to_lowercase().contains(ending))
}

fn bad(specification: &str, example: &str) -> Error {
    Error::invalid(format!(
        "`{}` is not a package from the registry. Write it like {example}. \
         For a URL or a path, use run_command in a sandbox with network.",
        one_line(specification, 100)
    ))
}
