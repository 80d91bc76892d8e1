//! Where a sandbox may connect to. `proxy` does the resolving and connecting.

use crate::base::address::AddressRule;
use crate::base::text::wildcard;
use crate::protocol::error::Hint;
use crate::protocol::runner::{Network, SandboxSettings, Spec};

pub struct Policy {
    network: Network,
    owner_allows_none: bool,
    domains: Vec<String>,
    /// The owner's own list of domains, which also binds sandboxes made before it changed.
    allowed_domains: Option<Vec<String>>,
    pub addresses: AddressRule,
}

pub struct Refusal {
    pub why: &'static str,
    pub hint: Option<Hint>,
}

impl Refusal {
    pub const PRIVATE: Self = Self {
        why: "that is a private address, or this host's own. The owner can list it in sandboxes.private_hosts",
        hint: None,
    };
}

impl Policy {
    pub fn of(spec: &Spec, owner: &SandboxSettings) -> Self {
        Self {
            network: spec.network.min(owner.network),
            owner_allows_none: owner.network == Network::None,
            domains: spec.domains.clone(),
            allowed_domains: (owner.network == Network::Domains).then(|| owner.domains.clone()),
            addresses: address_rule(owner, &[]),
        }
    }

    pub fn for_installer(owner: &SandboxSettings) -> Self {
        Self {
            network: Network::Public,
            owner_allows_none: false,
            domains: Vec::new(),
            allowed_domains: None,
            addresses: address_rule(owner, &owner.registries),
        }
    }

    /// Decided before the name is resolved: a lookup would itself carry data out.
    pub fn check_name(&self, host: &str) -> Result<(), Refusal> {
        let is_in = |domains: &[String]| domains.iter().any(|domain| wildcard(domain, host));
        let (why, hint) = match self.network {
            _ if self.allowed_domains.as_deref().is_some_and(|allowed| !is_in(allowed)) => {
                ("the owner does not allow it. The owner can add it to sandboxes.domains", None)
            }
            Network::None if self.owner_allows_none => {
                ("the owner allows sandboxes no network. The setting is sandboxes.network", None)
            }
            Network::None => ("this sandbox has no network", Some(Hint::MoreNetwork)),
            Network::Domains if !is_in(&self.domains) => {
                ("it is not in this sandbox's domains", Some(Hint::MoreNetwork))
            }
            _ => return Ok(()),
        };
        Err(Refusal { why, hint })
    }
}

/// `more` are hosts that may be at any address, beside those that the owner lists.
fn address_rule(owner: &SandboxSettings, more: &[String]) -> AddressRule {
    AddressRule {
        private_hosts: [more, &owner.private_hosts].concat(),
        allow_documentation_addresses: owner.allow_documentation_addresses,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(network: Network, owner: Network) -> Policy {
        let list = |items: &[&str]| items.iter().map(ToString::to_string).collect();
        let spec = Spec { network, domains: list(&["example.com", "*.example.org"]), ..Spec::default() };
        Policy::of(
            &spec,
            &SandboxSettings {
                network: owner,
                domains: list(&["a.example.org"]),
                private_hosts: list(&["db.lan:5432"]),
                allow_documentation_addresses: true,
                ..Default::default()
            },
        )
    }

    #[test]
    fn names_must_be_allowed_by_the_sandbox_and_by_the_owner() {
        use Network::{Domains, None, Public};
        for (network, owner, host, allowed) in [
            (None, Public, "example.com", false),
            (Public, Public, "anything.example", true),
            (Public, None, "example.com", false),
            (Domains, Public, "example.com", true),
            (Domains, Public, "www.example.com", false),
            (Domains, Public, "b.example.org", true),
            (Domains, Public, "evilexample.org", false),
            (Domains, Domains, "b.example.org", false),
            (Domains, Domains, "a.example.org", true),
        ] {
            assert_eq!(policy(network, owner).check_name(host).is_ok(), allowed, "{network:?} {owner:?} {host}");
        }
    }
}
