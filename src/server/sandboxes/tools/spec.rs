//! Applies the owner's settings and quotas to what a client asks of a sandbox.

use std::collections::BTreeSet;

use crate::base::text::{is_domain, list, one_line, wildcard};
use crate::base::time::now_ms;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{PEER_DOMAIN, SandboxName};
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Create, Limits, List, Network, PodSpec, Spec};
use crate::server::call::context::Context;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::images::Wanted;
use crate::server::sandboxes::settings::Settings;
use crate::server::sandboxes::settings::image_name::ImageName;
use crate::server::sandboxes::settings::size::Size;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::runner::client::NewSandbox;

/// The size's name, and the limits that the owner has set for it.
pub fn size(settings: &Settings, size: Size) -> (String, Limits) {
    (size.to_string(), settings.sandboxes.sizes.limits(size))
}

/// A sandbox with the default idle time, and no template.
pub fn spec(settings: &Settings, size: Size, asked: Option<Network>, domains: &[String]) -> Result<Spec> {
    let ((network, domains), (size, limits)) = (network(settings, asked, domains)?, self::size(settings, size));
    let idle_seconds = 60 * settings.sandboxes.auto_stop_minutes.0;
    let pod = settings.sandboxes.kubernetes.as_ref().map(|_| PodSpec::default());
    Ok(Spec { size, limits, network, domains, idle_seconds, pod, ..Spec::default() })
}

/// Gives a new sandbox its image. Returns what the server has to pull, which for a pod is nothing.
pub async fn give_image(
    context: &Context<Sandboxes>,
    spec: &mut Spec,
    name: Option<ImageName>,
) -> Result<Option<Wanted>> {
    let Some(name) = name else { return Ok(None) };
    if let Some(pod) = &mut spec.pod {
        pod.image = Some(name.to_string());
        return Ok(None);
    }
    let wanted = context.feature.images.find(&name, context.deadline).await?;
    spec.image = Some(wanted.image.clone());
    Ok(Some(wanted))
}

/// Checks the requested network and domains against what the owner allows, and returns them normalized.
pub fn network(settings: &Settings, network: Option<Network>, domains: &[String]) -> Result<(Network, Vec<String>)> {
    let owner = &settings.sandboxes;
    let network = network.unwrap_or(if domains.is_empty() { Network::None } else { Network::Domains });
    let domains: Vec<String> = domains.iter().map(|domain| domain.trim().to_lowercase()).collect();
    if (network == Network::Domains) == domains.is_empty() {
        return Err(Error::invalid(
            "network=domains and domains go together: give both, or another network without domains.",
        ));
    }
    if let Some(invalid) = domains.iter().find(|domain| !is_domain(domain)) {
        return Err(Error::invalid(format!(
            "`{}` is not a domain. Write it like example.com or *.example.com, with no scheme or port.",
            one_line(invalid, 100)
        )));
    }
    let is_allowed = |domain: &String| {
        owner.network != Network::Domains || owner.domains.iter().any(|allowed| wildcard(allowed, domain))
    };
    if network > owner.network || !domains.iter().all(is_allowed) {
        let allowed = match owner.network {
            Network::None => "no network".into(),
            _ => format!("only network=domains, with these: {}", list(&owner.domains)),
        };
        return Err(Error::invalid(format!("The owner allows sandboxes {allowed}. The setting is sandboxes.network.")));
    }
    Ok((network, domains))
}

/// The listed repositories that these names mean, if the caller may hand them out.
pub fn repositories(context: &Context<Sandboxes>, names: &[String]) -> Result<Vec<String>> {
    if !names.is_empty() && !context.caller.scopes.allows(Scope::Git) {
        return Err(Error::invalid(
            "repositories needs the scope `git`, which this token lacks. The owner can grant it by connecting again.",
        ));
    }
    let found = names.iter().map(|name| context.feature.others()?.find_repository(name.trim()));
    Ok(found.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
}

/// The sandboxes that one is to reach.
#[derive(Default)]
pub struct Peers {
    pub names: Vec<SandboxName>,
    /// What they need, which a sandbox that reaches them must need too.
    pub needs: Rights,
    pub note: Option<String>,
}

/// A peer need not exist yet.
pub async fn peers(context: &Context<Sandboxes>, given: &[String]) -> Result<Peers> {
    if given.is_empty() {
        return Ok(Peers::default());
    }
    let parse = |name: &String| {
        SandboxName::parse(name.trim().trim_end_matches(PEER_DOMAIN)).map_err(|_| {
            let name = one_line(name, 64);
            Error::invalid(format!("`{name}` cannot be a peer. Give a sandbox's name, with no port: all are reached."))
        })
    };
    let names: BTreeSet<SandboxName> = given.iter().map(parse).collect::<Result<_>>()?;
    let mut found = context.ask_runner(&List).await?;
    found.retain(|info| names.contains(&info.name));
    let needs =
        found.iter().filter_map(|info| info.spec.as_ref()).fold(Rights::default(), |all, spec| all.union(spec.needs));
    let mut note = format!("It reaches {}.", list(names.iter().map(|name| format!("{name}{PEER_DOMAIN}"))));
    let missing: Vec<_> =
        names.iter().filter(|name| found.iter().all(|info| info.name != **name)).map(SandboxName::as_str).collect();
    if !missing.is_empty() {
        note += &format!(" There is no sandbox {} yet.", list(missing));
    }
    Ok(Peers { names: names.into_iter().collect(), needs, note: Some(note) })
}

/// Has the runner start a sandbox, on the caller's quota.
pub async fn begin(context: &Context<Sandboxes>, create: &Create) -> Result<NewSandbox> {
    let Context { services, caller, deadline, .. } = context;
    context.feature.creations.take(&caller.client, now_ms()).map_err(|seconds| {
        let limit = services.config.limits.sandboxes_per_hour;
        Error::retry_after(seconds, format!("This client is over its {limit} new sandboxes an hour."))
    })?;
    let new = context.runner().create(create, *deadline).await?;
    // A pause from now on finds this sandbox. An earlier one may have come after the call was admitted.
    services.check_not_paused()?;
    context.feature.others()?.forget_links(&create.name).await?;
    Ok(new)
}
