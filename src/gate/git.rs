//! The gate's own copy of a project's repository. No file of a commit is ever run, or checked out, here.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail};

use super::command::{self, Tail};
use super::config::{Config, Project};
use super::error::{Error, refuse};
use super::ledger;
use crate::base::text::{list, one_line};

const LIMIT: Duration = Duration::from_secs(300);

pub struct Repository<'a> {
    project: &'a Project,
    directory: PathBuf,
    /// One git at a time.
    _lock: File,
}

pub struct Commit {
    pub name: String,
    pub id: String,
    pub subject: String,
}

impl<'a> Repository<'a> {
    pub fn open(config: &Config, name: &str, project: &'a Project) -> anyhow::Result<Self> {
        let directory = ledger::directory(config, name)?.join("repository.git");
        std::fs::create_dir_all(directory.join("info"))?;
        let repository = Self { project, _lock: ledger::lock(&directory)?, directory };
        let attributes = repository.directory.join("info/attributes");
        if !attributes.exists() {
            repository.git(&["init", "--quiet", "--bare", "--template="])?;
            // An archive must have the commit's files, whatever its .gitattributes say.
            std::fs::write(attributes, "* -export-ignore -export-subst\n")?;
        }
        Ok(repository)
    }

    /// Fetches, and returns the commit that exactly one of `names` now points at.
    pub fn resolve(&self, names: &[String]) -> Result<Commit, Error> {
        let url = self.project.repository.as_deref().unwrap_or_default();
        let mut remote = vec!["--", url];
        if url.starts_with('/') || url.starts_with("file:") {
            // The owner listed this path, and it is usually another user's.
            remote.insert(0, "--upload-pack=git -c 'safe.directory=*' upload-pack");
        }
        let ask = |command: &[&str], what: &[&str]| {
            let printed = self.git(&[command, &remote, what].concat());
            printed.or_else(|error| {
                refuse(format!(
                    "The fetch failed, so nothing was deployed: {}",
                    error.to_string().replace(url, "the repository")
                ))
            })
        };
        let offered = ask(&["ls-remote"], &names.iter().map(String::as_str).collect::<Vec<_>>())?;
        let mut found = names.iter().filter(|name| {
            offered.lines().any(|line| line.split_once('\t').is_some_and(|(_, offered)| offered == *name))
        });
        let name = match (found.next(), found.next()) {
            (Some(name), None) => name,
            (None, _) => return refuse(format!("The repository has no {}. Push it first.", names.join(" or "))),
            _ => return refuse(format!("That ref is both a branch and a tag. Give one of: {}.", list(names))),
        };
        ask(&["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"], &[&format!("+{name}:refs/fetched")])?;
        // The caller's text is never looked up as a revision: git would take `v1-0-gabc1234` for any commit.
        let shown =
            self.git(&["log", "-1", "--format=%H %<(200,trunc)%s", "refs/fetched^{commit}", "--"]).unwrap_or_default();
        match shown.split_once(' ').filter(|(id, _)| id.len() >= 40 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        {
            Some((id, subject)) => {
                Ok(Commit { name: name.clone(), id: id.into(), subject: one_line(subject.trim(), 200) })
            }
            None => refuse(format!("{name} is not a commit.")),
        }
    }

    /// Keeps these commits, and no others, whatever is force-pushed over them.
    pub fn keep<'b>(&self, commits: impl Iterator<Item = &'b str> + Clone) -> anyhow::Result<()> {
        let kept = self.git(&["for-each-ref", "--format=%(refname:lstrip=2)", "refs/kept"])?;
        for stale in kept.lines().filter(|kept| commits.clone().all(|commit| commit != *kept)) {
            self.git(&["update-ref", "-d", &format!("refs/kept/{stale}")])?;
        }
        for new in commits.filter(|commit| !kept.contains(commit)) {
            // It fails for a revision from before the project had this repository, which is then just not kept.
            let _ = self.git(&["update-ref", &format!("refs/kept/{new}"), new]);
        }
        Ok(())
    }

    pub fn archive(&self, commit: &str) -> anyhow::Result<File> {
        let path = self.directory.join("archive.tar");
        let written = self.git(&[
            "-c",
            "tar.umask=022",
            "archive",
            "--format=tar",
            &format!("--output={}", path.display()),
            commit,
        ]);
        let archive = File::open(&path);
        // The open file stays readable, and one that is left behind is overwritten next time.
        let _ = std::fs::remove_file(path);
        written.and(archive.map_err(Into::into))
    }

    fn git(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let mut git = command::clean("git");
        git.env("GIT_DIR", &self.directory).env("GIT_TERMINAL_PROMPT", "0").envs(&self.project.git_env);
        git.args([
            "-c",
            "gc.autoDetach=false",
            "-c",
            "maintenance.autoDetach=false",
            "-c",
            "core.useReplaceRefs=false",
        ])
        .args(arguments);
        let mut printed = Tail::new(16 << 10);
        let ending = command::run(git, LIMIT, None::<File>, &mut |bytes| printed.push(bytes));
        match ending.failure() {
            Some(how) if printed.text().is_empty() => bail!("git {how}"),
            Some(_) => Err(anyhow!(one_line(&printed.text().split_whitespace().collect::<Vec<_>>().join(" "), 600))),
            None => Ok(printed.text()),
        }
    }
}
