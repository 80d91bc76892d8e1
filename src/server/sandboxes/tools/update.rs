//! `sandbox_update`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::manage::required_name;
use super::spec;
use crate::base::json::with;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Describe, Network, SandboxRef, Update, Updated};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::described::{Described, proxy_only, unenforced};
use crate::server::sandboxes::settings::size::Size;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::advice::restriction;

/// Change a sandbox's settings, keeping its files. A list replaces the old one.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxUpdate {
    sandbox: String,
    #[schemars(with = "Option<String>", extend("enum" = ["none", "public", "domains"]))]
    network: Option<Network>,
    #[serde(default)]
    #[schemars(length(max = 100))]
    domains: Vec<String>,
    size: Option<Size>,
    #[schemars(range(min = 1, max = 1440))]
    auto_stop_minutes: Option<i64>,
    #[schemars(length(min = 0, max = 100))]
    repositories: Option<Vec<String>>,
    #[schemars(length(min = 0, max = 100))]
    peers: Option<Vec<String>>,
}

impl Tool for SandboxUpdate {
    const NAME: &str = "sandbox_update";
    const TITLE: &str = "Update a sandbox";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Sandboxes;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Other, "Changed", "change", "a sandbox").listing_arguments_except(&["sandbox"])
    }

    async fn run(self, name: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
        let Self { network, domains, size, auto_stop_minutes, repositories, peers, .. } = self;
        let changes_network = network.is_some() || !domains.is_empty();
        if !changes_network
            && size.is_none()
            && auto_stop_minutes.is_none()
            && repositories.is_none()
            && peers.is_none()
        {
            return Err(Error::invalid("Give network, domains, size, auto_stop_minutes, repositories or peers."));
        }
        let settings = &context.feature.settings;
        let info = context.ask_runner(&Describe(name.clone())).await?;
        let old = info.spec.unwrap_or_default();
        let domains = if domains.is_empty() && network == Some(Network::Domains) { old.domains } else { domains };
        let repositories =
            repositories.map(|names| with_repositories(context, &old.repositories, names)).transpose()?;
        let reached = spec::peers(context, peers.as_deref().unwrap_or_default()).await?;
        let needs = Rights { git: repositories.as_ref().is_some_and(|all| !all.is_empty()), ..Rights::default() };
        let update = Update {
            sandbox: SandboxRef::Id(info.id),
            network: changes_network.then(|| spec::network(settings, network, &domains)).transpose()?,
            size: size.map(|size| spec::size(settings, size)),
            idle_seconds: auto_stop_minutes.map(|minutes| 60 * minutes),
            repositories,
            peers: peers.map(|_| reached.names),
            needs: needs.union(reached.needs),
        };
        let Updated { info, was_stopped } = context.ask_runner(&update).await?;

        let mut notes = vec![format!("Updated the sandbox {name}.")];
        notes.extend(reached.note);
        notes.extend(restriction(old.needs, old.needs.union(update.needs)));
        if was_stopped {
            notes.push("It had to be stopped for that, which ended its jobs. The next use starts it again.".into());
        }
        let kept = info.spec.as_ref().map(|spec| spec.repositories.as_slice()).unwrap_or_default();
        notes.extend(
            old.repositories.iter().filter(|name| !kept.contains(name)).map(|name| format!("It no longer has {name}.")),
        );
        notes.extend(unenforced(&info));
        notes.extend(proxy_only(&info));
        let facts = with(json!(Described::of(&context.feature, &info)), json!({ "note": notes.join(" ") }));
        Ok(Reply::both(facts.to_string(), facts))
    }
}

/// A repository can be kept although it is no longer listed.
fn with_repositories(context: &Context<Sandboxes>, old: &[String], names: Vec<String>) -> Result<Vec<String>> {
    let (mut all, new): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| old.contains(name));
    all.extend(spec::repositories(context, &new)?);
    all.sort();
    all.dedup();
    Ok(all)
}
