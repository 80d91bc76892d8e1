//! `/admin/links`: the shared links that still work.

use axum::response::Response;
use maud::{Markup, html};

use super::layout::{Page, framed};
use super::reader::Names;
use super::session::Owner;
use super::widgets::{action, list, time};
use crate::base::time::now;
use crate::server::http::forms::Query;
use crate::server::links::table;
use crate::server::links::table::{Listed, Target};

const PAGE_SIZE: usize = 100;

pub async fn show(owner: Owner, Query(params): Query) -> Response {
    let skipped: usize = params.first("skip").parse().unwrap_or(0);
    let store = owner.console.services.store.clone();
    let query = move |db: &_| {
        let all = table::list(&store, db, now())?;
        let names = Names::new(db);
        let row = |listed: &Listed| {
            row(listed, &names.of(&listed.link.client), Some(action("end-link", &listed.id, "Revoke")))
        };
        Ok((all.iter().skip(skipped).take(PAGE_SIZE).map(row).collect::<Vec<_>>(), all.len()))
    };
    let page = async {
        let (rows, all) = owner.console.services.store.search(query).await?;
        let content = html! {
            p.quiet { "Anyone who has one of these can use it. The server does not keep their addresses." }
            (list(&rows, "No link is open."))
            @if all > skipped.saturating_add(PAGE_SIZE) { .buttons { a.button href={ "?skip=" (skipped + PAGE_SIZE) } { "Older" } } }
        };
        Ok(Page { title: "Links", content, ..Page::default() })
    };
    framed(&owner, page).await
}

pub fn row(Listed { link, expires, .. }: &Listed, client: &str, button: Option<Markup>) -> Markup {
    let title = match link.target {
        Target::Download(_) => "Download of a file",
        Target::Archive(_) => "Download of a directory",
        Target::Upload(_) => "Upload of a file",
        Target::Preview(_) => "Preview",
    };
    html! {
        li {
            div {
                strong { (title) }
                code.subject { (link.target.subject()) }
                small.facts { span { "Expires " (time(*expires)) } bdi { (client) } span { (link.workspace.label()) } }
            }
            @if let Some(button) = button { (button) }
        }
    }
}
