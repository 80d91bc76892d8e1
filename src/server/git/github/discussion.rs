//! A pull request's reviews and comments.

use serde::Serialize;
use serde_json::Value;

use super::api::Api;
use crate::base::json::text;
use crate::base::text::clip;
use crate::protocol::error::Result;

const MAX_BODY: usize = 4000;

#[derive(Serialize)]
pub struct Remark {
    #[serde(skip)]
    pub is_review: bool,
    pub author: String,
    #[serde(skip)]
    pub time: String,
    /// A review's verdict, such as `approved` or `changes_requested`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub state: String,
    /// The file that a comment on the code is about.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    pub body: String,
}

impl Api {
    /// Oldest first, and whether that is all of them.
    pub async fn discussion(&self, number: u64) -> Result<(Vec<Remark>, bool)> {
        let mut remarks = Vec::new();
        let mut is_whole = true;
        for (path, is_review) in [
            (format!("/pulls/{number}/reviews"), true),
            (format!("/pulls/{number}/comments"), false),
            (format!("/issues/{number}/comments"), false),
        ] {
            let pages = self.pages(&path, "", |found| remark(found, is_review)).await?;
            remarks.extend(pages.items);
            is_whole &= pages.is_whole;
        }
        // Each comment on the code comes with an empty review. A pending one is its author's draft.
        remarks.retain(|remark| remark.state != "pending" && !(remark.state == "commented" && remark.body.is_empty()));
        remarks.sort_by(|a, b| a.time.cmp(&b.time));
        Ok((remarks, is_whole))
    }
}

fn remark(found: &Value, is_review: bool) -> Remark {
    Remark {
        is_review,
        author: text(found, "/user/login").into(),
        time: text(found, if is_review { "/submitted_at" } else { "/created_at" }).into(),
        state: text(found, "/state").to_lowercase(),
        path: clip(text(found, "/path"), 300),
        line: ["line", "original_line"].iter().find_map(|name| found.get(name)?.as_u64()),
        body: clip(text(found, "/body"), MAX_BODY),
    }
}
