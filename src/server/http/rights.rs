//! Scopes as the owner sees and ticks them.

use maud::{Markup, html};

use crate::server::config::Config;
use crate::server::oauth::Params;
use crate::server::oauth::scope::{Scope, Scopes};

/// The scopes whose features are set up on this server.
pub fn available(config: &Config) -> Scopes {
    let exists = |scope: &Scope| match scope {
        Scope::Host | Scope::Sandbox => true,
        Scope::Git => config.has_repositories(),
        Scope::Github => !config.github.repos.is_empty(),
        Scope::ProdRead | Scope::ProdWrite => !config.gateways.is_empty(),
    };
    Scope::ALL.into_iter().filter(exists).collect()
}

/// A checkbox for each offered scope. The stylesheet marks an unticked one as included while a wider one is ticked.
pub fn choices(legend: &str, offered: Scopes, ticked: Scopes) -> Markup {
    html! {
        fieldset {
            legend { (legend) }
            @for scope in offered.iter() {
                @let (title, meaning) = scope.describe();
                label.choice {
                    input type="checkbox" name="grant" value=(scope.name()) checked[ticked.contains(scope)];
                    span {
                        strong { (title) } " " code { (scope.name()) } small { (meaning) }
                        @if let Some(wider) = offered.iter().find(|wider| wider.implied() == Some(scope)) {
                            small.included data-within=(wider.name()) { "It has this anyway, as a part of “" (wider.describe().0) "”." }
                        }
                    }
                }
            }
        }
    }
}

pub fn ticked(form: &Params) -> Scopes {
    form.all("grant").filter_map(|name| name.parse().ok()).collect()
}
