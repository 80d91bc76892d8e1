//! `read_file`, kept below one directory by the kernel, so that no symlink and no race leads out.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::secrets::Mask;
use crate::base::text::one_line;
use crate::protocol::gate::Output;

const PAGE: usize = 24_000;
const MAX_OPEN_ATTEMPTS: usize = 10_000;

pub fn read(root: &Path, path: &str, offset: u64, mask: &Mask) -> Result<Output, String> {
    let shown = one_line(path, 200);
    page(root, if path.is_empty() { "." } else { path }, offset, mask).map_err(|error| {
        match Errno::from_io_error(&error) {
            Some(Errno::XDEV | Errno::LOOP) => format!("{shown} leads out of the project's readable directory."),
            Some(Errno::NOSYS) => "read_file needs Linux 5.6 or later on production.".into(),
            _ => format!("Cannot read {shown}: {error}."),
        }
    })
}

fn page(root: &Path, path: &str, offset: u64, mask: &Mask) -> io::Result<Output> {
    let root = rustix::fs::open(root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = || openat2(&root, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    // The kernel gives up on a link with `..` if anything on the host was renamed or mounted meanwhile.
    let mut opened = open();
    for _ in 1..MAX_OPEN_ATTEMPTS {
        if !matches!(opened, Err(Errno::AGAIN)) {
            break;
        }
        opened = open();
    }
    let mut file = File::from(opened?);
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return listing(file);
    }
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let size = Some(metadata.len());
    // A secret may start before the page, or end after it.
    let start = mask.reach.min(offset as usize);
    let mut around = Vec::new();
    file.seek(SeekFrom::Start(offset - start as u64))?;
    file.take((start + PAGE + mask.reach) as u64).read_to_end(&mut around)?;
    let bytes = around.get(start..around.len().min(start + PAGE)).unwrap_or_default();
    if bytes.contains(&0) {
        return Ok(Output { size, message: Some("This is a binary file.".into()), ..Output::default() });
    }
    let is_last = offset + (bytes.len() as u64) >= metadata.len();
    // A character that the end of a page would split is left for the next page.
    let split_character = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    let length = if is_last { bytes.len() } else { bytes.len() - split_character };
    let output = Some(String::from_utf8_lossy(&mask.window(&around, start..start + length)).into());
    Ok(Output { size, next_byte_offset: (!is_last).then_some(offset + length as u64), output, ..Output::default() })
}

fn listing(directory: File) -> io::Result<Output> {
    let mut names = Vec::new();
    let mut size = 0;
    for entry in Dir::new(directory)? {
        let entry = entry?;
        let name = one_line(&entry.file_name().to_string_lossy(), 255);
        size += name.len() + 2;
        if size > PAGE {
            break;
        }
        if name != "." && name != ".." {
            names.push(name + if entry.file_type() == FileType::Directory { "/\n" } else { "\n" });
        }
    }
    names.sort();
    Ok(Output { cut_short: Some(size > PAGE), output: Some(names.concat()), ..Output::default() })
}
