//! Where a sandbox may connect to. These are pure functions: `proxy` does the resolving and connecting.

use std::net::IpAddr;

use crate::base::address::{is_for_documentation, is_public};
use crate::base::text::wildcard;
use crate::protocol::error::Hint;
use crate::protocol::runner::{Network, SandboxSettings, Spec};

pub struct Policy {
    network: Network,
    owner_allows_none: bool,
    domains: Vec<String>,
    /// The owner's own list of domains, which also binds sandboxes made before it changed.
    allowed_domains: Option<Vec<String>>,
    /// `host` or `host:port`, exempt from the address rule.
    private_hosts: Vec<String>,
    allow_documentation_addresses: bool,
}

pub struct Refusal {
    pub why: &'static str,
    pub hint: Option<Hint>,
}

impl Policy {
    pub fn of(spec: &Spec, owner: &SandboxSettings) -> Self {
        Self {
            network: spec.network.min(owner.network),
            owner_allows_none: owner.network == Network::None,
            domains: spec.domains.clone(),
            allowed_domains: (owner.network == Network::Domains).then(|| owner.domains.clone()),
            private_hosts: owner.private_hosts.clone(),
            allow_documentation_addresses: owner.allow_documentation_addresses,
        }
    }

    pub fn for_installer(owner: &SandboxSettings) -> Self {
        Self {
            network: Network::Public,
            owner_allows_none: false,
            domains: Vec::new(),
            allowed_domains: None,
            private_hosts: [owner.registries.as_slice(), &owner.private_hosts].concat(),
            allow_documentation_addresses: owner.allow_documentation_addresses,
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

    /// `own` has the host's addresses: a public one of them is a way round the rule on loopback.
    pub fn check_address(&self, host: &str, port: u16, address: IpAddr, own: &[IpAddr]) -> Result<(), Refusal> {
        let address = address.to_canonical();
        let names = [host.to_owned(), format!("{host}:{port}")];
        let is_stand_in = self.allow_documentation_addresses && is_for_documentation(address);
        let reachable = !own.contains(&address) && (is_public(address) || is_stand_in);
        if reachable || self.private_hosts.iter().any(|listed| names.contains(listed)) {
            return Ok(());
        }
        let why = "that is a private address, or this host's own. The owner can list it in sandboxes.private_hosts";
        Err(Refusal { why, hint: None })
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

    #[test]
    fn addresses_must_be_public_and_not_the_hosts_own_unless_listed() {
        let sandbox = policy(Network::Public, Network::Public);
        let installer = Policy::for_installer(&SandboxSettings::default());
        let own = ["1.2.3.4".parse().unwrap()];
        for (host, port, address, for_sandbox, for_installer) in [
            ("x", 80, "1.1.1.1", true, true),
            ("x", 443, "1.2.3.4", false, false),
            ("x", 443, "::ffff:1.2.3.4", false, false),
            ("x", 443, "127.0.0.1", false, false),
            ("x", 443, "0.0.0.0", false, false),
            ("x", 443, "169.254.169.254", false, false),
            ("x", 443, "10.0.0.1", false, false),
            ("x", 443, "203.0.113.1", true, false),
            ("x", 80, "10.0.0.1", false, false),
            ("db.lan", 5432, "10.0.0.1", true, false),
            ("db.lan", 22, "10.0.0.1", false, false),
        ] {
            let allows = |policy: &Policy| policy.check_address(host, port, address.parse().unwrap(), &own).is_ok();
            assert_eq!(
                (allows(&sandbox), allows(&installer)),
                (for_sandbox, for_installer),
                "{host}:{port} at {address}"
            );
        }
    }
}
