//! `read_file`, `write_file`, `edit_file` and `list_directory`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::protocol::error::Result;
use crate::protocol::worker;
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool, non_empty};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::state::Workspaces;

/// Read an image, or a page of text without line numbers. To search, use run_command.
#[derive(Deserialize, JsonSchema)]
pub struct ReadFile {
    path: String,
    /// First line, from 1. Negative: from the end
    offset: Option<i64>,
    #[schemars(range(min = 1))]
    limit: Option<u64>,
    /// To read on in a very long line
    byte_offset: Option<u64>,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for ReadFile {
    const NAME: &str = "read_file";
    const TITLE: &str = "Read a file";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Workspaces;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Read", "read", "a file").subject(&self.path)
    }

    async fn run(self, workspace: Workspace, context: &Context<Workspaces>) -> Result<Reply> {
        let Self { path, offset, limit, byte_offset, .. } = self;
        // Beside a line to start at, a 0 is a field that was only filled in.
        let byte_offset = byte_offset.filter(|&byte| byte > 0 || offset.is_none());
        Ok(context.work(&workspace, &worker::ReadFile { path, offset, limit, byte_offset }).await?.into())
    }
}

/// Create or replace a file, making its directories. To change a part, use edit_file.
#[derive(Deserialize, JsonSchema)]
pub struct WriteFile {
    path: String,
    #[schemars(extend("x-audit" = "digest"))]
    content: String,
    encoding: Option<Encoding>,
    #[serde(default)]
    append: bool,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
enum Encoding {
    #[serde(rename = "utf-8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

impl Tool for WriteFile {
    const NAME: &str = "write_file";
    const TITLE: &str = "Write a file";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Workspaces;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        let description = if self.append {
            Description::new(Category::Files, "Added", "add", "to a file")
        } else {
            Description::new(Category::Files, "Wrote", "write", "a file")
        };
        description.subject(&self.path)
    }

    async fn run(self, workspace: Workspace, context: &Context<Workspaces>) -> Result<Reply> {
        let Self { path, content, encoding, append, .. } = self;
        let write = worker::WriteFile { append, ..InlineFile { path, content, encoding }.into() };
        Ok(context.work(&workspace, &write).await?.into())
    }
}

/// Replace exact text and get a diff. Edits apply in order, all or none. For a new file, use write_file.
#[derive(Deserialize, JsonSchema)]
pub struct EditFile {
    path: String,
    #[schemars(length(max = 200))]
    edits: Vec<Edit>,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
struct Edit {
    /// Must occur once, unless all is set
    #[schemars(extend("x-audit" = "digest"))]
    old: String,
    #[schemars(extend("x-audit" = "digest"))]
    new: String,
    #[serde(default)]
    all: bool,
}

impl Tool for EditFile {
    const NAME: &str = "edit_file";
    const TITLE: &str = "Edit a file";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Workspaces;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Files, "Edited", "edit", "a file").subject(&self.path)
    }

    async fn run(self, workspace: Workspace, context: &Context<Workspaces>) -> Result<Reply> {
        let edits = self.edits.into_iter().map(|Edit { old, new, all }| worker::Edit { old, new, all }).collect();
        Ok(context.work(&workspace, &worker::EditFile { path: self.path, edits }).await?.into())
    }
}

/// List a directory, or find files by glob. Recursion skips .git and what .gitignore names.
#[derive(Deserialize, JsonSchema)]
pub struct ListDirectory {
    path: Option<String>,
    /// Default: 1, or all with glob
    #[schemars(range(min = 1))]
    depth: Option<usize>,
    /// Such as *.py or src/**/*.ts
    #[serde(default)]
    glob: String,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for ListDirectory {
    const NAME: &str = "list_directory";
    const TITLE: &str = "List a directory";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Workspaces;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Listed", "list", "a directory")
            .subject(self.path.as_deref().unwrap_or_default())
    }

    async fn run(self, workspace: Workspace, context: &Context<Workspaces>) -> Result<Reply> {
        let list = worker::ListDirectory { path: self.path, depth: self.depth, glob: non_empty(self.glob) };
        Ok(context.work(&workspace, &list).await?.into())
    }
}

/// A file that another tool is given in its arguments.
#[derive(Deserialize, JsonSchema)]
pub struct InlineFile {
    pub path: String,
    #[schemars(extend("x-audit" = "digest"))]
    content: String,
    encoding: Option<Encoding>,
}

impl From<InlineFile> for worker::WriteFile {
    fn from(InlineFile { path, content, encoding }: InlineFile) -> Self {
        Self { path, content, is_base64: encoding == Some(Encoding::Base64), append: false }
    }
}
