//! Which addresses count as public, and name lookups.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use tokio::sync::Semaphore;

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

/// Transparent proxies and package caches give out addresses from these ranges.
pub fn is_for_documentation(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(v4) if v4.is_documentation())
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
