//! Makes links to the files that code has written and the charts that it has shown, and reads those that are images.

use serde_json::{Value, json};

use crate::base::time::now;
use crate::protocol::code::Made;
use crate::protocol::worker::{Block, Content, ReadFile};
use crate::server::call::context::Context;
use crate::server::names::Workspace;
use crate::server::sandboxes::state::Sandboxes;

/// The limit on files, and on charts. The worker applies it too, but is not trusted to.
const MAX_LISTED: usize = 20;
const MAX_IMAGES: usize = 4;
const LINK_SECONDS: i64 = 86_400;

pub struct Delivered {
    pub files: Vec<Value>,
    pub charts: Vec<Value>,
    pub images: Content,
}

/// Returns a link for each file and chart, and the content of the first few images.
pub async fn deliver(
    context: &Context<Sandboxes>,
    workspace: &Workspace,
    mut made: Made,
    notes: &mut Vec<String>,
) -> Delivered {
    made.files.truncate(MAX_LISTED);
    made.charts.truncate(MAX_LISTED);
    let mut delivered = Delivered { files: Vec::new(), charts: Vec::new(), images: Vec::new() };
    for path in &made.charts {
        delivered.charts.push(json!({ "path": path, "url": link(context, workspace, path.clone()).await }));
    }
    // Without the prefix, a name that starts with a tilde would be taken for the home directory.
    let local = |path| format!("./{path}");
    for (path, bytes) in &made.files {
        let url = link(context, workspace, local(path)).await;
        delivered.files.push(json!({ "path": path, "bytes": bytes, "url": url }));
    }

    let is_image = |path: &String| {
        [".png", ".jpg", ".jpeg", ".gif", ".webp"].iter().any(|ending| path.to_lowercase().ends_with(ending))
    };
    let images: Vec<String> =
        made.charts.iter().cloned().chain(made.files.iter().map(|(path, _)| local(path))).filter(is_image).collect();
    if images.len() > MAX_IMAGES {
        notes.push(format!("The first {MAX_IMAGES} images are shown. read_file shows the others."));
    }
    for path in images.into_iter().take(MAX_IMAGES) {
        // One that cannot be shown still has its link.
        let content = context.work(workspace, &ReadFile { path, offset: None, limit: None, byte_offset: None }).await;
        delivered.images.extend(content.into_iter().flatten().find(|block| matches!(block, Block::Image { .. })));
    }
    delivered
}

/// Over `stdio` there may be no HTTP server to link to.
async fn link(context: &Context<Sandboxes>, workspace: &Workspace, path: String) -> Option<String> {
    context.feature.others().ok()?.link_to_file(&context.caller, workspace, path, now() + LINK_SECONDS).await.ok()
}
