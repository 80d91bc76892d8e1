//! `/admin/passkeys`: makes a passkey in the browser, and shows those that production lists.

use axum::response::Response;
use futures_util::future::join_all;
use maud::{Markup, html};

use super::layout::{Page, SLOW_REFRESH, frame};
use super::production::MAX_WAIT;
use super::session::Owner;
use super::widgets::section;
use crate::base::text::one_line;
use crate::protocol::gate::{Catalogue, Passkey, Request};
use crate::server::limits::deadline::Deadline;

pub async fn show(owner: Owner) -> Response {
    let console = &owner.console;
    let until = Deadline::after(MAX_WAIT);
    let gateways = &console.production.gateways;
    let ask = |gateway| console.production.statuses.ask::<Catalogue>(gateway, Request::Catalogue, until);
    let catalogues = join_all(gateways.values().map(ask)).await;
    let row = |Passkey { origin, credential, label }: &Passkey| {
        html! {
            li data-credential=(credential) { div {
                strong { (one_line(label, 100)) }
                @if *origin != console.public.origin { p.detail { "It is for " (one_line(origin, 200)) ", and does not work here." } }
            } }
        }
    };
    let content = html! {
        div {
            p {
                "A project with " code { "approval = true" } " changes only when you approve with a passkey. "
                "Production checks the signature itself, so it needs the passkey's public half."
            }
            @if console.public.url.domain().is_none() {
                p.notice {
                    "Browsers make passkeys only for a host name. Set public_url to one, such as http://localhost:8750."
                }
            }
            label.field { "A name for it" input #label value="phone" maxlength="40"; }
            .buttons { button.primary #enrol type="button" { "Create a passkey" } }
            p.problem #problem role="alert" hidden {}
            #enrolled hidden {
                p.notice #unlisted { "Production does not list this passkey yet. This server keeps no copy, so add it now." }
                p.said #listed hidden { "Production lists this passkey." }
                (snippet("toml", "In gate.toml", "Put it above the first [table]. If the file has approvers already, add only the middle line."))
                (snippet("nix", "On NixOS", "In production's configuration. If that has approvers already, add only the middle line."))
            }
        }
        @for (name, catalogue) in gateways.keys().zip(catalogues) {
            @let (rows, empty) = match catalogue {
                None => (Vec::new(), "Asking…".into()),
                Some(Err(error)) => (Vec::new(), format!("Not known. {error}")),
                Some(Ok(catalogue)) => (catalogue.passkeys.iter().map(row).collect(), "None.".into()),
            };
            (section(&format!("Listed on {name}"), &rows, &empty, &html! {}))
        }
    };
    frame(&owner, Page { title: "Passkeys", refresh: Some(SLOW_REFRESH), content, ..Page::default() })
}

fn snippet(id: &str, title: &str, how: &str) -> Markup {
    html! {
        section aria-label=(title) {
            h2 { (title) }
            p.quiet { (how) }
            pre id=(id) {}
            button type="button" data-copy=(id) { "Copy" }
        }
    }
}
