//! `edit_file`: all of the edits or none, and a diff of the result.

use std::borrow::Cow;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::charset::Charset;
use super::paths::{explain, open, resolve};
use super::replace::{MAX_FILE, apply};
use super::{diff, write};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::{Block, Content, EditFile};

pub fn edit(root: &Path, request: &EditFile) -> Result<Content> {
    let path = resolve(root, &request.path);
    let _writing = write::lock_writes();
    let (file, metadata) = open(&path)?;
    if metadata.len() > MAX_FILE as u64 {
        let reason = format!("{} is over {} MiB, which is too large to edit here.", path.display(), MAX_FILE >> 20);
        return Err(Error::invalid(reason).hint(Hint::RunCommand));
    }
    let mut original = Vec::with_capacity(metadata.len() as usize);
    file.take(MAX_FILE as u64).read_to_end(&mut original).map_err(|error| explain("read", &path, &error))?;
    let charset = Charset::detect(&original)
        .ok_or_else(|| Error::invalid(format!("{} is a binary file.", path.display())).hint(Hint::WriteFile))?;
    let (bom, before) = original.split_at(charset.bom);

    let mut after = Cow::Borrowed(before);
    let mut changed = 0;
    for (index, edit) in request.edits.iter().enumerate() {
        let which = format!("The file is unchanged. Edit {} of {}:", index + 1, request.edits.len());
        let (edited, count) = apply(&after, charset, edit).map_err(|error| error.prefix(&which))?;
        after = edited.into();
        changed += count;
    }
    let version = |file: &std::fs::Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    if path.metadata().ok().as_ref().map(version) != Some(version(&metadata)) {
        return Err(Error::invalid(format!(
            "Another program changed {} just now, so no edit was made. Read it again.",
            path.display()
        )));
    }
    write::replace(&path, &[bom, &after].concat())?;

    let diff = diff::unified(&request.path, before, &after, charset);
    Ok(vec![Block::Text(format!("Changed {changed} place(s) in {}.\n{diff}", path.display()))])
}
