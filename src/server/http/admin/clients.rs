//! `/admin/clients`: who has been let in, with what rights, and when each last made a call.

use axum::response::Response;
use maud::{Markup, html};

use super::layout::{Page, framed};
use super::session::Owner;
use super::widgets::{action, badge, list, time, url};
use crate::base::time::now;
use crate::server::activity::{Outcome, Tone};
use crate::server::http::rights;
use crate::server::oauth::client::{Client, TOKEN};
use crate::server::oauth::scope::Scopes;

pub async fn show(owner: Owner) -> Response {
    let page = async {
        let mut clients = owner.server.services.store.search(|db| Client::authorized(db, now())).await?;
        clients.sort_by_key(|(client, scopes)| (scopes.is_empty(), std::cmp::Reverse(client.last_active)));
        let rows: Vec<Markup> = clients.iter().map(|(client, scopes)| row(client, *scopes)).collect();
        Ok(Page { title: "Clients", content: list(&rows, "No client has been let in."), ..Page::default() })
    };
    framed(&owner, page).await
}

fn row(client: &Client, scopes: Scopes) -> Markup {
    let host = client.redirect_uris.first().and_then(|uri| url::Url::parse(uri).ok()?.host_str().map(str::to_owned));
    html! {
        li aria-label=(client.name) { div {
            .head {
                a.title href=(url("/admin/activity", &[("client", &client.id)])) { bdi { (client.name) } }
                @if scopes.is_empty() { (badge(&Outcome::new(Tone::Plain, "No access", ""))) }
            }
            dl {
                @if !scopes.is_empty() { dt { "May" } dd { (rights::titles(scopes)) } }
                dt { "Last call" } dd { @if let Some(last) = client.last_active { (time(last)) } @else { "None" } }
                dt { "Let in" }
                dd {
                    (time(client.authorized.unwrap_or_default()))
                    @if client.kind == TOKEN { ", with a token" } @else if let Some(host) = host { ", for " (host) }
                }
                dt { "Id" } dd { code { (client.id) } }
            }
            .actions {
                @if scopes.is_empty() {
                    (action("remove-client", &client.id, "Remove"))
                } @else {
                    (action("narrow", &client.id, "Narrow rights")) (action("revoke", &client.id, "Revoke"))
                }
            }
        } }
    }
}
