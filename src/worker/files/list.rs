//! `list_directory`: one line for each entry.

use std::path::Path;
use std::time::{Duration, Instant};

use globset::GlobBuilder;
use ignore::{DirEntry, WalkBuilder};

use super::paths::{explain, kind, resolve};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::{Content, ListDirectory, PAGE, with_notices};

const MAX_DEPTH: usize = 64;
const MAX_TIME: Duration = Duration::from_secs(20);

pub fn list(root: &Path, request: &ListDirectory) -> Result<Content> {
    let path = resolve(root, request.path.as_deref().unwrap_or_default());
    if path.is_file() {
        return Err(Error::invalid(format!("{} is a file.", path.display())).hint(Hint::ReadFile));
    }
    path.read_dir().map_err(|error| explain("list", &path, &error))?;
    // As in .gitignore, a pattern without a slash matches at any depth.
    let glob = request
        .glob
        .as_deref()
        .map(|glob| if glob.contains('/') { glob.trim_start_matches("./").to_owned() } else { format!("**/{glob}") });
    let glob = glob.map(|glob| GlobBuilder::new(&glob).literal_separator(true).build()).transpose();
    let glob = glob
        .map_err(|error| Error::invalid(format!("glob is not valid: {error}. Examples: *.rs, src/**/*.{{js,ts}}")))?
        .map(|glob| glob.compile_matcher());
    let depth = request.depth.unwrap_or(if glob.is_some() { MAX_DEPTH } else { 1 }).min(MAX_DEPTH);

    let recursing = depth > 1;
    let mut walk = WalkBuilder::new(&path);
    walk.standard_filters(false).git_ignore(recursing).git_exclude(recursing).parents(recursing);
    // Inside a repository, the .gitignore files above its root do not apply.
    walk.require_git(path.ancestors().any(|directory| directory.join(".git").exists()));
    walk.max_depth(Some(depth))
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| !recursing || entry.file_name() != ".git");

    let began = Instant::now();
    let mut text = String::new();
    let mut notices = Vec::new();
    let mut shown = 0;
    for entry in walk.build() {
        if text.len() > PAGE - 1000 || began.elapsed() > MAX_TIME {
            notices.push(format!("Cut short after {shown} entries. Narrow it with path, depth or glob."));
            break;
        }
        match entry {
            Ok(entry) => {
                let name = entry.path().strip_prefix(&path).unwrap_or(entry.path());
                if entry.depth() > 0 && glob.as_ref().is_none_or(|glob| glob.is_match(name)) {
                    text += &line(&entry, name);
                    shown += 1;
                }
            }
            Err(error) if notices.len() < 3 => notices.push(format!("Skipped {}.", one_line(&error.to_string(), 200))),
            Err(_) => {}
        }
    }
    if shown == 0 {
        text = format!("{} has no {}entries.", path.display(), if glob.is_some() { "matching " } else { "" });
    }
    if recursing && shown == 0 {
        notices.push("What .gitignore names is left out, unless depth is 1.".into());
    }
    Ok(with_notices(text, &notices))
}

fn line(entry: &DirEntry, name: &Path) -> String {
    let name = one_line(&name.to_string_lossy(), 900);
    let Ok(metadata) = entry.metadata() else { return format!("?\t-\t{name}\n") };
    match kind(&metadata) {
        "file" => format!("file\t{}\t{name}\n", metadata.len()),
        "directory" => format!("dir\t-\t{name}/\n"),
        "link" => format!(
            "link\t-\t{name} -> {}\n",
            one_line(&entry.path().read_link().unwrap_or_default().to_string_lossy(), 300)
        ),
        kind => format!("{kind}\t-\t{name}\n"),
    }
}
