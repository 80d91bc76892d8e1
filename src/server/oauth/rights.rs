//! Scopes as the owner sees and ticks them.

use maud::{Markup, html};

use super::scope::Scopes;
use crate::server::http::forms::Params;

/// A checkbox for each offered scope. The stylesheet marks an unticked one as included while a wider one is ticked.
pub fn choices(legend: &str, offered: Scopes, ticked: Scopes) -> Markup {
    html! {
        fieldset {
            legend { (legend) }
            @for scope in offered.iter() {
                label.choice {
                    input type="checkbox" name="grant" value=(scope.name()) checked[ticked.contains(scope)];
                    span {
                        strong { (scope.title()) } " " code { (scope.name()) } small { (scope.meaning()) }
                        @if let Some(wider) = offered.iter().find(|wider| wider.implied() == Some(scope)) {
                            small.included data-within=(wider.name()) { "It has this anyway, as a part of “" (wider.title()) "”." }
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
