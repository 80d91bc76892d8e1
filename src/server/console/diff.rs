//! What a deploy would change, as the approval page shows it.

use maud::{Markup, html};

use crate::base::text::one_line;
use crate::protocol::gate::{Commit, Diff, FileDiff};

/// The warnings that go above the diff.
pub fn warnings(diff: &Diff) -> Markup {
    html! {
        @if !diff.dropped.is_empty() {
            p.problem { "This drops " (diff.dropped.len()) " commit(s) that are live now." }
        }
        @for warning in &diff.warnings { p.problem { (one_line(warning, 500)) } }
    }
}

pub fn render(diff: &Diff) -> Markup {
    html! {
        (commits("Dropped commits", &diff.dropped))
        (commits("Commits", &diff.commits))
        h2 { "Changed files: " (diff.files.len()) }
        @if diff.files.is_empty() { p { "Its files are the same as those that it is compared with." } }
        @if diff.files.len() > 1 {
            @for (index, file) in diff.files.iter().enumerate() {
                small {
                    a.verbatim href={ "#file-" (index) } { (one_line(&file.file.path, 600)) }
                    " " (size(file))
                    @if !file.warnings.is_empty() { " " strong { "⚠ see its warning" } }
                }
            }
        }
        @for (index, file) in diff.files.iter().enumerate() { (file_diff(index, file)) }
    }
}

fn commits(title: &str, commits: &[Commit]) -> Markup {
    html! {
        @if !commits.is_empty() {
            h2 { (title) }
            small { "Whoever made a commit wrote its subject and author. Go by the files." }
            @for commit in commits {
                .commit {
                    code { (one_line(commit.id.get(..8).unwrap_or_default(), 8)) } " "
                    bdi { (one_line(&commit.subject, 300)) } " "
                    bdi.quiet { (one_line(&commit.author, 100)) }
                }
            }
        }
    }
}

fn size(file: &FileDiff) -> String {
    let counts = file.lines.map(|lines| format!(", +{} −{}", lines.added, lines.removed));
    format!("{}{}", one_line(&file.file.status, 20), counts.unwrap_or_default())
}

fn file_diff(index: usize, file: &FileDiff) -> Markup {
    let class = |line: &str| match line.bytes().next() {
        Some(b'+') => Some("added"),
        Some(b'-') => Some("removed"),
        Some(b' ') => None,
        _ => Some("quiet"),
    };
    html! {
        section.file id={ "file-" (index) } {
            h3 { span.verbatim { (one_line(&file.file.path, 600)) } " " span.quiet { (size(file)) } }
            @for warning in &file.warnings { p.problem { (one_line(warning, 500)) } }
            .patch {
                @for line in file.patch.lines() { div class=[class(line)] { (line) } }
            }
        }
    }
}
