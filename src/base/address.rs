//! Which addresses may be reached for the agent, and name lookups.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::net::{Ipv6Addr, UdpSocket};
use std::sync::Arc;

use rustix::io::Errno;
use tokio::sync::Semaphore;

/// The one rule for a connection whose far end the agent or a registry has chosen: a sandbox's, or that of a pull.
#[derive(Clone, Default)]
pub struct AddressRule {
    /// Each entry is `host` or `host:port`. They may be at any address.
    pub private_hosts: Vec<String>,
    /// Transparent proxies and package caches give out addresses from the ranges that are set aside for documentation.
    pub allow_documentation_addresses: bool,
}

impl AddressRule {
    pub fn lists(&self, host: &str, port: u16) -> bool {
        self.private_hosts.iter().any(|listed| listed == host || *listed == format!("{host}:{port}"))
    }

    /// Whether a connection may go to a host that has these addresses. It must then go to one of these very addresses,
    /// since a second lookup could answer differently.
    pub fn allows(&self, host: &str, port: u16, addresses: &[SocketAddr]) -> io::Result<bool> {
        self.allows_unless_own(host, port, addresses, is_own)
    }

    /// A public address of this host would be a way round the rule on loopback.
    fn allows_unless_own(
        &self,
        host: &str,
        port: u16,
        addresses: &[SocketAddr],
        is_own: fn(IpAddr) -> io::Result<bool>,
    ) -> io::Result<bool> {
        if self.lists(host, port) {
            return Ok(true);
        }
        for address in addresses.iter().map(|address| address.ip().to_canonical()) {
            let is_stand_in =
                self.allow_documentation_addresses && matches!(address, IpAddr::V4(v4) if v4.is_documentation());
            if !(is_public(address) || is_stand_in) || is_own(address)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether the kernel would send from this address to itself. That sends nothing, and needs no netlink socket, which the
/// server's unit forbids.
fn is_own(address: IpAddr) -> io::Result<bool> {
    // IPv4 would choose an interface's first address as the source, and refuses one that is not its own. IPv6 chooses
    // the address itself, and with `ip_nonlocal_bind` would take any.
    let source = if address.is_ipv4() { address } else { Ipv6Addr::UNSPECIFIED.into() };
    let chosen = UdpSocket::bind((source, 0)).and_then(|socket| {
        socket.connect((address, 9))?;
        socket.local_addr()
    });
    match chosen.map_err(|error| (Errno::from_io_error(&error), error)) {
        Ok(chosen) => Ok(chosen.ip() == address),
        Err((
            Some(
                Errno::ADDRNOTAVAIL
                | Errno::AFNOSUPPORT
                | Errno::NETUNREACH
                | Errno::HOSTUNREACH
                | Errno::INVAL
                | Errno::ACCESS,
            ),
            _,
        )) => Ok(false),
        Err((_, error)) => Err(error),
    }
}

/// Whether an address is on the open internet, after IANA's special-purpose registries.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => !matches!(
            v4.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
                // Azure's host agent has a public-looking address.
                | [168, 63, 129, 16]
        ),
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 leads to the IPv4 address inside.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into()),
            [0x2001, ..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

/// A lookup cannot be cancelled, and holds a thread. So its permit from `lookups` is held until it has really ended.
pub async fn resolve(host: &str, port: u16, lookups: &Arc<Semaphore>) -> io::Result<Vec<SocketAddr>> {
    let host = host.trim_matches(['[', ']']).to_owned();
    if let Ok(address) = host.parse() {
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    let permit = lookups.clone().acquire_owned().await;
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        (host, port).to_socket_addrs().map(Iterator::collect)
    });
    lookup.await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_must_be_public_and_not_the_hosts_own_unless_its_host_is_listed() {
        let lenient = AddressRule { private_hosts: vec!["db.lan:5432".into()], allow_documentation_addresses: true };
        for (host, port, address, if_lenient, by_default) in [
            ("x", 80, "1.1.1.1", true, true),
            ("x", 443, "1.2.3.4", false, false),
            ("x", 443, "::ffff:1.2.3.4", false, false),
            ("x", 443, "127.0.0.1", false, false),
            ("x", 443, "0.0.0.0", false, false),
            ("x", 443, "169.254.169.254", false, false),
            ("x", 443, "10.0.0.1", false, false),
            ("x", 443, "203.0.113.1", true, false),
            ("db.lan", 5432, "10.0.0.1", true, false),
            ("db.lan", 22, "10.0.0.1", false, false),
        ] {
            let addresses = ["8.8.8.8", address].map(|address| SocketAddr::new(address.parse().unwrap(), port));
            let is_own = |address| Ok(address == Ipv4Addr::new(1, 2, 3, 4));
            let allows = |rule: &AddressRule| rule.allows_unless_own(host, port, &addresses, is_own).unwrap();
            assert_eq!(
                [allows(&lenient), allows(&AddressRule::default())],
                [if_lenient, by_default],
                "{host}:{port} at {address}"
            );
        }
    }

    #[test]
    fn an_interfaces_further_addresses_are_the_hosts_own_too() {
        let own = ["127.0.0.1", "127.0.0.2", "198.51.100.77", "2001:db8::77"]
            .map(|address| is_own(address.parse().unwrap()).unwrap());
        assert_eq!(own, [true, true, false, false]);
    }

    #[test]
    fn only_the_open_internet_is_public() {
        let private = "0.0.0.0 10.1.2.3 127.0.0.2 100.64.0.1 169.254.169.254 172.31.255.255 192.168.1.1 192.0.0.8 \
                       198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 fe80::1 \
                       fd00:ec2::254 ff02::1 64:ff9b::a00:1 2002:7f00:1:: 2001::1 2001:db8::1";
        let public =
            "1.1.1.1 100.128.0.1 172.32.0.1 160.79.104.1 ::ffff:1.1.1.1 64:ff9b::101:101 2606:4700::1 2001:4860::1";
        for (addresses, expected) in [(private, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
