//! A commit's files as a tar stream, with its submodules and Git LFS content. It needs no network and no free disk.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use anyhow::Context;
use tar::{Builder, EntryType, Header};

use super::lfs;
use super::manifest::Manifest;
use super::repository::Repository;

pub struct Archive<'a> {
    repository: Repository<'a>,
    commit: &'a str,
    manifest: Manifest,
    pub size: u64,
}

struct Counter(u64);

impl<'a> Archive<'a> {
    /// Reads it all once. That gives the size, and finds any damage before production is touched.
    pub fn new(repository: Repository<'a>, commit: &'a str) -> anyhow::Result<Self> {
        let archive = Self { manifest: Manifest::load(&repository, commit)?, repository, commit, size: 0 };
        let mut counter = Counter(0);
        archive.write(&mut counter)?;
        Ok(Self { size: counter.0, ..archive })
    }

    pub fn write(&self, sink: &mut dyn Write) -> anyhow::Result<()> {
        let mut builder = Builder::new(BufWriter::with_capacity(64 << 10, sink));
        for (prefix, commit) in self.manifest.parts(self.commit) {
            let arguments = ["archive", "--format=tar", &format!("--prefix={prefix}"), "--end-of-options", commit];
            let mut git = self.repository.start(&arguments, Vec::new())?;
            for entry in tar::Archive::new(&mut git.stdout).entries()? {
                self.append(&mut builder, entry?)?;
            }
            git.finish()?;
        }
        Ok(builder.into_inner()?.flush()?)
    }

    fn append(&self, builder: &mut Builder<impl Write>, entry: tar::Entry<impl io::Read>) -> anyhow::Result<()> {
        let kind = entry.header().entry_type();
        let path = entry.path()?.into_owned();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(entry.header().mode()?);
        header.set_mtime(entry.header().mtime()?);
        header.set_size(entry.size());
        if let Some(target) = entry.link_name()? {
            builder.append_link(&mut header, path, target)?;
        } else if let Some(id) = path.to_str().and_then(|path| self.manifest.large_files.get(path)) {
            let content = File::open(lfs::object(&self.repository, id)).context("a Git LFS object has gone")?;
            header.set_size(content.metadata()?.len());
            builder.append_data(&mut header, path, content)?;
        } else {
            builder.append_data(&mut header, path, entry)?;
        }
        Ok(())
    }
}

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
