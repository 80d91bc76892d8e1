//! Runs git on the copy. Reading it takes no lock, no network and no free disk.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;

use super::process::Process;
use crate::base::child::Deadline;
use crate::base::fs::lock_directory;
use crate::base::remove_tree::remove_tree;
use crate::base::text::one_line;
use crate::gate::config::{Config, Project};
use crate::gate::{command, ledger};
use crate::protocol::gate::Commit;

const SETTINGS: [&str; 9] = [
    "gc.auto=0",
    "maintenance.auto=false",
    "core.useReplaceRefs=false",
    // What a rollback needs must outlast a power cut.
    "core.fsync=all",
    "tar.umask=022",
    "log.showSignature=false",
    // Where git-lfs is set up for the whole host, an archive would call it, and so the network.
    "filter.lfs.smudge=",
    "filter.lfs.process=",
    "filter.lfs.required=false",
];

pub struct Repository<'a> {
    pub project: &'a Project,
    pub directory: PathBuf,
    /// The deadline for all that is done through this value.
    pub deadline: Deadline,
}

impl<'a> Repository<'a> {
    pub fn open(config: &'a Config, name: &str, limit: Duration) -> anyhow::Result<Self> {
        let project = config.project(name).filter(|project| project.repository.is_some());
        Ok(Self {
            project: project.with_context(|| format!("{name} has no repository"))?,
            directory: ledger::directory(config, name)?.join("repository.git"),
            deadline: Deadline::after(limit),
        })
    }

    /// Takes the lock that a writer of the copy needs. It makes the copy if there is none, and clears away what a crash
    /// has left.
    pub fn lock(&self, timeout: Duration) -> anyhow::Result<File> {
        std::fs::create_dir_all(self.directory.join("info"))?;
        let lock = lock_directory(&self.directory, timeout).context("another fetch is still under way")?;
        self.remove_temporary_files()?;
        let attributes = self.directory.join("info/attributes");
        if !attributes.metadata().is_ok_and(|file| file.len() > 0) {
            self.text(&["init", "--quiet", "--bare", "--template=", "--object-format=sha1"])?;
            // An archive must have the commit's files, whatever its .gitattributes say.
            std::fs::write(attributes, "* -export-ignore -export-subst\n")?;
        }
        Ok(lock)
    }

    /// Removes the locks and half-written files of a git that was killed.
    pub fn remove_temporary_files(&self) -> io::Result<()> {
        remove_temporary_files(&self.directory)?;
        remove_tree(&self.directory.join("lfs/tmp"))?;
        remove_tree(&self.directory.join("lfs/incomplete"))
    }

    pub fn command(&self) -> Command {
        let mut git = command::with_clean_env("git");
        git.env("GIT_DIR", &self.directory).env("GIT_TERMINAL_PROMPT", "0").env("GIT_DEFAULT_REF_FORMAT", "files");
        // Under `check --live`, ssh would put its question to the owner's terminal, and be stopped for reading there.
        git.env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "false").envs(&self.project.git_env);
        git.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        git
    }

    pub fn start(&self, arguments: &[&str], input: Vec<u8>) -> anyhow::Result<Process> {
        let mut git = self.command();
        git.args(arguments);
        Process::start(git, input, &self.deadline)
    }

    pub fn bytes(&self, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        self.start(arguments, Vec::new())?.output()
    }

    pub fn text(&self, arguments: &[&str]) -> anyhow::Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(arguments)?).into())
    }

    /// Up to `max` commits of `range`, newest first.
    pub fn commits(&self, range: &str, max: usize) -> anyhow::Result<Vec<Commit>> {
        let format = "--format=%H%n%<(80,trunc)%an%n%<(200,trunc)%s";
        let log = self.text(&["log", "-z", format, &format!("--max-count={max}"), "--end-of-options", range, "--"])?;
        let commit = |record: &str| {
            let mut fields = record.splitn(3, '\n').map(|field| one_line(field.trim(), 200));
            Some(Commit { id: fields.next()?, author: fields.next()?, subject: fields.next()? })
        };
        Ok(log.split('\0').filter_map(commit).collect())
    }

    /// `None` if the copy lacks it, or `revision` is from before the project had a repository.
    pub fn commit(&self, revision: &str) -> Option<Commit> {
        let is_id = revision.len() >= 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_id { self.commits(revision, 1).ok()?.pop() } else { None }
    }

    /// The content of each of these blobs, in their order. The caller has looked at their sizes.
    pub fn blobs<'b>(&self, ids: impl Iterator<Item = &'b str>) -> anyhow::Result<Blobs> {
        Ok(Blobs(self.start(&["cat-file", "--batch"], ids.flat_map(|id| [id, "\n"]).collect::<String>().into())?))
    }
}

pub struct Blobs(Process);

impl Blobs {
    pub fn read(&mut self) -> anyhow::Result<Vec<u8>> {
        let mut header = String::new();
        self.0.stdout.read_line(&mut header)?;
        let size: Option<usize> = header.split_whitespace().nth(2).and_then(|size| size.parse().ok());
        let mut content = vec![0; size.context("git could not read a file in time")? + 1];
        self.0.stdout.read_exact(&mut content)?;
        content.pop();
        Ok(content)
    }
}

fn remove_temporary_files(directory: &Path) -> io::Result<()> {
    for entry in directory.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_temporary = name.starts_with("tmp_")
            || name.starts_with(".tmp-")
            || [".lock", ".keep", ".new", ".pid"].iter().any(|end| name.ends_with(end));
        if is_temporary {
            remove_tree(&entry.path())?;
        } else if entry.file_type()?.is_dir() && name != "lfs" {
            remove_temporary_files(&entry.path())?;
        }
    }
    Ok(())
}
