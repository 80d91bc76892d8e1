//! Scopes as the owner sees and ticks them.

use maud::{Markup, html};

use crate::server::config::Config;
use crate::server::oauth::Params;
use crate::server::oauth::scope::{Scope, Scopes};

/// Those that give anything on this server.
pub fn available(config: &Config) -> Scopes {
    let exists = |scope: &Scope| match scope {
        Scope::Host | Scope::Sandbox => true,
        Scope::Git => config.has_repositories(),
        Scope::Github => !config.github.repos.is_empty(),
        Scope::ProdRead | Scope::ProdWrite => !config.gateways.is_empty(),
    };
    Scope::ALL.into_iter().filter(exists).collect()
}

/// The style shows an unticked right as included for as long as the wider one is ticked.
pub fn choices(legend: &str, offered: Scopes, ticked: Scopes) -> Markup {
    html! {
        fieldset {
            legend { (legend) }
            @for scope in offered.iter() {
                @let (title, meaning) = describe(scope);
                label.choice {
                    input type="checkbox" name="grant" value=(scope.name()) checked[ticked.contains(scope)];
                    span {
                        strong { (title) } " " code { (scope.name()) } small { (meaning) }
                        @if let Some(wider) = offered.iter().find(|wider| wider.implied() == Some(scope)) {
                            small.included { "It has this anyway, as a part of “" (describe(wider).0) "”." }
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

/// With the rights that these include.
pub fn titles(scopes: Scopes) -> String {
    let titles: Vec<&str> = Scopes::all().within(scopes).iter().map(|scope| describe(scope).0).collect();
    titles.join(" · ")
}

fn describe(scope: Scope) -> (&'static str, &'static str) {
    match scope {
        Scope::Host => {
            ("Use the workspace", "A full shell and files on this host, with its network. Includes sandboxes.")
        }
        Scope::Sandbox => ("Use sandboxes", "Run code in isolated, throw-away places."),
        Scope::Git => ("Use git", "Clone the repositories that you listed, and push to the branches that you allow."),
        Scope::Github => ("Use GitHub", "Pull requests in the repositories that you listed. Includes git."),
        Scope::ProdRead => ("Inspect production", "Status, logs and the files that you made readable."),
        Scope::ProdWrite => {
            ("Change production", "Deploy, restart, roll back and run your actions. Includes inspecting.")
        }
    }
}
