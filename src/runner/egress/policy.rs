//! Where a workspace may connect to. `connections` does the resolving and connecting.

use crate::base::address::AddressRule;
use crate::base::text::wildcard;
use crate::protocol::error::Hint;
use crate::protocol::runner::{Network, Settings, Spec};
use crate::runner::role::Role;

const OWN_NETWORK: &str = "agent.network = \"host\"";

pub struct Policy {
    is_host: bool,
    network: Network,
    owner_allows_none: bool,
    domains: Vec<String>,
    /// The owner's own list of domains, which also binds sandboxes made before it changed.
    allowed_domains: Option<Vec<String>>,
    pub addresses: AddressRule,
}

pub struct Refusal {
    pub why: String,
    pub hint: Option<Hint>,
}

impl Refusal {
    pub fn new(why: impl Into<String>) -> Self {
        Self { why: why.into(), hint: None }
    }

    /// For a port of the host workspace's loopback.
    pub fn closed(port: u16) -> Self {
        Self::new(format!(
            "nothing listens there in this workspace, whose localhost is its own. For a service on the machine's, \
             the owner can list localhost:{port} in sandboxes.private_hosts, or set {OWN_NETWORK}"
        ))
    }
}

impl Policy {
    pub fn of(role: &Role, spec: &Spec, settings: &Settings) -> Self {
        let owner = &settings.sandboxes;
        let addresses = |registries: &[String]| AddressRule {
            private_hosts: [registries, &owner.private_hosts].concat(),
            allow_documentation_addresses: owner.allow_documentation_addresses,
        };
        let own = |registries| Self {
            is_host: *role == Role::Host,
            network: spec.network,
            owner_allows_none: false,
            domains: spec.domains.clone(),
            allowed_domains: None,
            addresses: addresses(registries),
        };
        match role {
            Role::Host => own(&settings.host.registries),
            Role::Installer => own(&owner.registries),
            Role::Client(_) => Self {
                network: spec.network.min(owner.network),
                owner_allows_none: owner.network == Network::None,
                allowed_domains: (owner.network == Network::Domains).then(|| owner.domains.clone()),
                ..own(&[])
            },
        }
    }

    /// Decided before the name is resolved: a lookup would itself carry data out.
    pub fn check_name(&self, host: &str) -> Result<(), Refusal> {
        let is_in = |domains: &[String]| domains.iter().any(|domain| wildcard(domain, host));
        let (why, hint) = match self.network {
            _ if self.allowed_domains.as_deref().is_some_and(|allowed| !is_in(allowed)) => {
                ("the owner does not allow it. The owner can add it to sandboxes.domains", None)
            }
            Network::None => return Err(self.no_network()),
            Network::Domains if is_in(&self.domains) => return Ok(()),
            Network::Domains if self.is_host => {
                ("the owner does not allow it. The owner can add it to agent.domains", None)
            }
            Network::Domains => ("it is not in this sandbox's domains", Some(Hint::MoreNetwork)),
            Network::Public => return Ok(()),
        };
        Err(Refusal { why: why.into(), hint })
    }

    /// For a host whose address the rule refuses.
    pub fn private(&self) -> Refusal {
        let why = "that is a private address, or this host's own. The owner can list it in sandboxes.private_hosts";
        Refusal::new(if self.is_host { format!("{why}, or set {OWN_NETWORK}") } else { why.into() })
    }

    /// Why a program's packets had no way out. `is_direct` is false if there is only the proxy.
    pub fn lost_packets(&self, is_direct: bool) -> Refusal {
        let why = match self.network {
            Network::None => return self.no_network(),
            _ if is_direct => "only TCP leaves a workspace, to a name or an IPv4 address",
            _ => {
                "the only way out of this workspace is the HTTP proxy in $http_proxy. Set that as the program's proxy, \
                 or use one that takes it, such as curl"
            }
        };
        Refusal::new(if self.is_host { format!("{why}. The owner can set {OWN_NETWORK}") } else { why.into() })
    }

    fn no_network(&self) -> Refusal {
        if self.is_host {
            Refusal::new("the owner gives the host workspace no network. The setting is agent.network")
        } else if self.owner_allows_none {
            Refusal::new("the owner allows sandboxes no network. The setting is sandboxes.network")
        } else {
            Refusal { why: "this sandbox has no network".into(), hint: Some(Hint::MoreNetwork) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::names::SandboxName;
    use crate::protocol::runner::{HostSettings, SandboxSettings};

    fn policy(network: Network, owner: Network) -> Policy {
        policy_of(&Role::Client(SandboxName::parse("a").unwrap()), network, owner)
    }

    fn policy_of(role: &Role, network: Network, owner: Network) -> Policy {
        let list = |items: &[&str]| items.iter().map(ToString::to_string).collect();
        let spec = Spec { network, domains: list(&["example.com", "*.example.org"]), ..Spec::default() };
        let sandboxes = SandboxSettings { network: owner, domains: list(&["a.example.org"]), ..Default::default() };
        let host = HostSettings { registries: list(&["10.0.0.7:4873"]), ..HostSettings::default() };
        Policy::of(role, &spec, &Settings { sandboxes, host, ..Settings::default() })
    }

    #[test]
    fn of_private_addresses_the_host_workspace_reaches_only_its_registries() {
        let allows = |policy: &Policy, address: &str| {
            let address: std::net::SocketAddr = address.parse().unwrap();
            policy.addresses.allows(&address.ip().to_string(), address.port(), &[address]).unwrap()
        };
        let host = policy_of(&Role::Host, Network::Public, Network::None);
        assert!(host.check_name("example.net").is_ok() && allows(&host, "10.0.0.7:4873"));
        for address in ["169.254.169.254:80", "[fd00:ec2::254]:80", "10.0.0.7:22", "127.0.0.1:8750"] {
            assert!(!allows(&host, address), "{address}");
        }
        assert!(!allows(&policy(Network::Public, Network::Public), "10.0.0.7:4873"));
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
