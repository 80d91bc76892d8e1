//! `read_file`, `write_file`, `edit_file` and `list_directory`.

use serde_json::{Map, Value};

use super::params::Type::{Boolean, Integer, List, Object, Text};
use super::params::{choice, optional, required};
use super::{Effect, Reply, Tool, typed};
use crate::app::App;
use crate::wire::work::Work;
use crate::workspace::Place;

#[derive(Clone, Copy)]
pub enum Action {
    Read,
    Write,
    Edit,
    List,
}

pub fn tools() -> [Tool; 4] {
    let path = || required("path", Text, "Absolute, or relative to the workspace");
    let edit = vec![
        required("old", Text, "Exact text, whitespace included. Must occur once, unless all is set"),
        required("new", Text, ""),
        optional("all", Boolean, "Replace every occurrence"),
    ];
    [
        Tool::new(
            "read_file",
            "Read a file",
            Effect::Reads,
            super::Action::File(Action::Read),
            "Read a text file, without line numbers, about 28 KB at a time; a second block says how to read on. \
             Images come back as images. Other binary files are described.",
            vec![
                path(),
                optional(
                    "offset",
                    Integer(i64::MIN, i64::MAX),
                    "First line, from 1. Negative: that many lines from the end",
                ),
                optional("limit", Integer(1, i64::MAX), "Most lines to return"),
                optional(
                    "byte_offset",
                    Integer(0, i64::MAX),
                    "Start at this byte instead, to read on in a very long line",
                ),
            ],
        ),
        Tool::new(
            "write_file",
            "Write a file",
            Effect::Changes,
            super::Action::File(Action::Write),
            "Create or replace a file, atomically. Missing directories are made. \
             To change part of a file, use edit_file.",
            vec![
                path(),
                required("content", Text, ""),
                optional("encoding", choice(&["utf-8", "base64"]), "base64 for binary content"),
                optional("append", Boolean, "Add to the end instead"),
            ],
        ),
        Tool::new(
            "edit_file",
            "Edit a file",
            Effect::Changes,
            super::Action::File(Action::Edit),
            "Replace exact text in a file and get a diff. Edits apply in order, all or none. \
             The file's encoding, line endings and every other byte stay as they are.",
            vec![path(), required("edits", List(Box::new(Object(edit)), 200), "")],
        ),
        Tool::new(
            "list_directory",
            "List a directory",
            Effect::Reads,
            super::Action::File(Action::List),
            "List a directory: type, size in bytes and name. When it recurses, \
             .git and what .gitignore names are left out.",
            vec![
                optional("path", Text, "Default: the workspace"),
                optional("depth", Integer(1, i64::MAX), "Levels to list. Default: 1, or all with glob"),
                optional("glob", Text, "Only matching entries, such as *.py or src/**/*.ts"),
            ],
        ),
    ]
    .map(|mut tool| {
        tool.params.push(super::sandbox_param());
        tool
    })
}

/// Files given inline.
pub fn list_type() -> super::params::Type {
    List(
        Box::new(Object(vec![
            required("path", Text, ""),
            required("content", Text, ""),
            optional("encoding", choice(&["utf-8", "base64"]), ""),
        ])),
        500,
    )
}

pub async fn act(app: &App, action: Action, place: Place, arguments: Map<String, Value>) -> Result<Reply, String> {
    let work = match action {
        Action::Read => Work::ReadFile(typed(arguments)?),
        Action::Write => Work::WriteFile(typed(arguments)?),
        Action::Edit => Work::EditFile(typed(arguments)?),
        Action::List => Work::ListDirectory(typed(arguments)?),
    };
    Ok(Reply { content: app.workspaces.work(&place, &work).await?, ..Reply::default() })
}
