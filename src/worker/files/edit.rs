//! `edit_file`: all of the edits or none, and a diff of the result.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::charset::Charset;
use super::replace::{MAX_FILE, apply};
use super::{PAGE, explain, open, resolve, write};
use crate::common::clip;
use crate::wire::work::{Block, Content, EditFile};

pub fn edit(root: &Path, request: &EditFile) -> Result<Content, String> {
    let path = resolve(root, &request.path);
    let _turn = write::take_turn();
    let (file, metadata) = open(&path)?;
    if metadata.len() > MAX_FILE as u64 {
        return Err(format!("{} is over {} MiB. Edit it with run_command.", path.display(), MAX_FILE >> 20));
    }
    let mut original = Vec::new();
    file.take(MAX_FILE as u64).read_to_end(&mut original).map_err(|error| explain("read", &path, &error))?;
    let charset = Charset::detect(&original)
        .ok_or_else(|| format!("{} is a binary file. Replace it with write_file.", path.display()))?;
    let (bom, before) = original.split_at(charset.bom);

    let (mut after, mut places) = (before.to_vec(), 0);
    for (index, edit) in request.edits.iter().enumerate() {
        let which = format!("The file is unchanged. Edit {} of {}", index + 1, request.edits.len());
        let (edited, count) = apply(&after, charset, edit).map_err(|reason| format!("{which}: {reason}"))?;
        (after, places) = (edited, places + count);
    }
    let version = |file: &std::fs::Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    if path.metadata().ok().as_ref().map(version) != Some(version(&metadata)) {
        return Err(format!(
            "Another program changed {} just now, so no edit was made. Read it again.",
            path.display()
        ));
    }
    write::replace(&path, &[bom, &after].concat())?;

    let before = charset.decode(before);
    let after = charset.decode(&after);
    let diff = similar::TextDiff::configure().timeout(Duration::from_secs(2)).diff_lines(&*before, &*after);
    let diff = clip(&diff.unified_diff().header(&request.path, &request.path).to_string(), PAGE);
    Ok(vec![Block::Text(format!("Changed {places} place(s) in {}.\n{diff}", path.display()))])
}
