//! `/admin/clients`: who has been authorized, with what permissions, and when each last made a call.

use axum::response::Response;
use maud::{Markup, html};

use super::layout::{Page, framed};
use super::session::Owner;
use super::widgets::{action, badge, list, time, url};
use crate::base::time::now;
use crate::server::audit::activity::{Outcome, Tone};
use crate::server::oauth::client::{Client, TOKEN};
use crate::server::oauth::scope::Scopes;
use crate::server::store;

pub async fn show(owner: Owner) -> Response {
    let page = async {
        let services = owner.console.services.clone();
        let query = move |db: &_| {
            let mut clients = Client::authorized(db, now())?;
            let open = services.jobs.all_open()?;
            for (_, scopes) in clients.iter_mut().filter(|(client, _)| services.store.is_being_revoked(&client.id)) {
                *scopes = Scopes::default();
            }
            clients.sort_by_key(|(client, scopes)| (scopes.is_empty(), std::cmp::Reverse(client.last_active)));
            let rows = clients.iter().map(|(client, scopes)| {
                let has_jobs = open.iter().any(|job| job.client == client.id);
                Ok(row(client, *scopes, has_jobs))
            });
            rows.collect::<store::Result<Vec<Markup>>>()
        };
        let rows = owner.console.services.store.search(query).await?;
        Ok(Page { title: "Clients", content: list(&rows, "No client has been authorized."), ..Page::default() })
    };
    framed(&owner, page).await
}

/// A client that has signed out can have left jobs.
fn row(client: &Client, scopes: Scopes, has_jobs: bool) -> Markup {
    let host = client.redirect_uris.first().and_then(|uri| url::Url::parse(uri).ok()?.host_str().map(str::to_owned));
    html! {
        li aria-label=(client.name) { div {
            .head {
                a.title href=(url("/admin/activity", &[("client", &client.id)])) { bdi { (client.name) } }
                @if scopes.is_empty() { (badge(&Outcome::new(Tone::Plain, "No access", ""))) }
            }
            dl {
                @if !scopes.is_empty() { dt { "May" } dd { (scopes.titles()) } }
                dt { "Last call" } dd { @if let Some(last) = client.last_active { (time(last)) } @else { "None" } }
                dt { "Authorized" }
                dd {
                    (time(client.authorized.unwrap_or_default()))
                    @if client.kind == TOKEN { ", with a token" } @else if let Some(host) = host { ", for " (host) }
                }
                dt { "Id" } dd { code { (client.id) } }
            }
            .actions {
                @if scopes.is_empty() {
                    @if has_jobs { (action("revoke", &client.id, "Stop its jobs")) }
                    (action("remove-client", &client.id, "Remove"))
                } @else {
                    (action("narrow", &client.id, "Narrow permissions")) (action("revoke", &client.id, "Revoke"))
                }
            }
        } }
    }
}
