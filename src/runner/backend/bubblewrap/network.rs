//! A workspace's network namespace, in which every TCP connection that no server of its own takes goes to its worker.
//!
//! The namespace has only loopback, and a route that makes every address local. nftables diverts a connection's first
//! packet to a listener, and marks it as held. The listener ignores such a packet, and a raw socket hands it to the
//! worker, which sends it again, or refuses it. The rest is the kernel's own TCP. No connection is tracked, so a flood
//! fills no table that others need.
//!
//! The namespace belongs to a user namespace above the workspace's, so that not even root of an image can change it.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::Context;
use libc::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::netlink::{self, Request, attribute, nested};

/// No server wants this port, and a connection to it is held like any other.
const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
const LOOPBACK_INDEX: u32 = 1;
/// The packets' marks.
const HELD: u32 = 1;
const RELEASED: u32 = 2;
/// The name of the table, and of its chain.
const NAME: &[u8] = b"mcp_sandbox\0";

pub struct Diversion {
    /// The listener and the raw socket, for the worker.
    pub sockets: [OwnedFd; 2],
    /// To close it soon after its use would wait for some milliseconds.
    pub _netlink: Socket,
}

/// Moves this process into a new namespace, in which any user may listen on any port.
pub fn enter() -> anyhow::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("no network namespace can be made")?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let body = [[0; 4], LOOPBACK_INDEX.to_ne_bytes(), up, up].concat();
    netlink::send(libc::NETLINK_ROUTE, &[Request { kind: libc::RTM_NEWLINK, flags: NLM_F_ACK, body }])
        .context("its loopback cannot be started")?;
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").context("its low ports cannot be opened")
}

/// After a failure, no packet has a route, as in any namespace with only loopback.
pub fn divert() -> anyhow::Result<Diversion> {
    let sockets = [listener().context("the kernel has no transparent sockets")?, raw_socket()?].map(Into::into);
    let _netlink = add_rules().context("the kernel refuses nftables, or lacks nft_tproxy or nft_socket")?;
    add_route().context("its route cannot be added")?;
    Ok(Diversion { sockets, _netlink })
}

fn listener() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_ip_transparent_v4(true)?;
    // Its connections have their destination's port, at which a server must still be able to listen.
    socket.set_reuse_address(true)?;
    socket.attach_filter(&filter(0, u32::MAX))?;
    socket.bind(&LISTENER.into())?;
    socket.listen(1024)?;
    Ok(socket)
}

fn raw_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
    socket.set_header_included_v4(true)?;
    socket.set_mark(RELEASED)?;
    socket.attach_filter(&filter(u32::MAX, 0))?;
    // Room for a burst of connections, as far as the host allows.
    socket.set_recv_buffer_size(1 << 20)?;
    Ok(socket)
}

/// The arguments are how many bytes a socket gets of a held packet, and of any other.
fn filter(of_held: u32, of_others: u32) -> [SockFilter; 4] {
    [
        SockFilter::new((libc::BPF_LD | libc::BPF_ABS) as u16, 0, 0, (libc::SKF_AD_OFF + libc::SKF_AD_MARK) as u32),
        SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, 0, 1, HELD),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, of_held),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, of_others),
    ]
}

/// `ip route add local default dev lo src 127.0.0.1`
fn add_route() -> io::Result<Socket> {
    let family = libc::AF_INET as u8;
    let route = [family, 0, 0, 0, libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let device = attribute(libc::RTA_OIF, LOOPBACK_INDEX.to_ne_bytes());
    let body = [&route[..], &[0; 4], &device, &attribute(libc::RTA_PREFSRC, Ipv4Addr::LOCALHOST.octets())].concat();
    netlink::send(libc::NETLINK_ROUTE, &[Request { kind: libc::RTM_NEWROUTE, flags: NLM_F_ACK | NLM_F_CREATE, body }])
}

/// The numbers of the attributes are those of `linux/netfilter/nf_tables.h`.
fn add_rules() -> io::Result<Socket> {
    let new = |kind: libc::c_int, attributes: &[Vec<u8>]| Request {
        kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
        flags: NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND,
        body: [vec![libc::NFPROTO_IPV4 as u8, 0, 0, 0], attribute(1, NAME), attributes.concat()].concat(),
    };
    let batch = |kind: libc::c_int| Request {
        kind: kind as u16,
        flags: 0,
        body: vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
    };
    let hook = nested(4, &[number(1, libc::NF_INET_PRE_ROUTING), number(2, libc::NF_IP_PRI_MANGLE)]);
    let mut requests = vec![
        batch(libc::NFNL_MSG_BATCH_BEGIN),
        new(libc::NFT_MSG_NEWTABLE, &[]),
        new(libc::NFT_MSG_NEWCHAIN, &[attribute(3, NAME), hook, attribute(7, b"filter\0")]),
    ];
    requests.extend(rules().map(|rule| new(libc::NFT_MSG_NEWRULE, &[attribute(2, NAME), nested(4, &rule)])));
    requests.push(batch(libc::NFNL_MSG_BATCH_END));
    netlink::send(libc::NETLINK_NETFILTER, &requests)
}

/// Each comment has the rule as `nft` would take it.
fn rules() -> [Vec<Vec<u8>>; 5] {
    const FIRST: libc::c_int = libc::NFT_REG_1;
    const SECOND: libc::c_int = libc::NFT_REG_2;
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let data = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
    let meta = |key| expression("meta", &[number(1, FIRST), number(2, key)]);
    let byte =
        |header, offset| expression("payload", &[number(1, FIRST), number(2, header), number(3, offset), number(4, 1)]);
    let mask = |bits| {
        expression("bitwise", &[number(1, FIRST), number(2, FIRST), number(3, 1), data(4, &[bits]), data(5, &[0])])
    };
    let compare = |how, bytes: &[u8]| expression("cmp", &[number(1, FIRST), number(2, how), data(3, bytes)]);
    let equals = |bytes: &[u8]| compare(libc::NFT_CMP_EQ, bytes);
    let differs = |bytes: &[u8]| compare(libc::NFT_CMP_NEQ, bytes);
    let load = |register, bytes: &[u8]| expression("immediate", &[number(1, register), data(2, bytes)]);
    let verdict = nested(2, &[nested(2, &[number(1, libc::NF_ACCEPT)])]);
    let accept = || expression("immediate", &[number(1, libc::NFT_REG_VERDICT), verdict.clone()]);
    let is_transparent = expression("socket", &[number(1, 0), number(2, FIRST)]);
    let set_mark = expression("meta", &[number(2, libc::NFT_META_MARK), number(3, FIRST)]);
    let divert = expression("tproxy", &[number(1, libc::NFPROTO_IPV4), number(2, FIRST), number(3, SECOND)]);
    [
        // meta l4proto != tcp accept
        vec![meta(libc::NFT_META_L4PROTO), differs(&[libc::IPPROTO_TCP as u8]), accept()],
        // tcp flags & (syn | ack) != syn accept
        vec![byte(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13), mask(SYN | ACK), differs(&[SYN]), accept()],
        // ip daddr 127.0.0.0/8 socket transparent 0 accept
        vec![byte(libc::NFT_PAYLOAD_NETWORK_HEADER, 16), equals(&[127]), is_transparent, equals(&[0]), accept()],
        // meta mark 0 meta mark set HELD
        vec![meta(libc::NFT_META_MARK), equals(&[0; 4]), load(FIRST, &HELD.to_ne_bytes()), set_mark],
        // tproxy to LISTENER
        vec![load(FIRST, &LISTENER.ip().octets()), load(SECOND, &LISTENER.port().to_be_bytes()), divert],
    ]
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, format!("{name}\0")), nested(2, attributes)])
}

fn number(kind: u16, value: libc::c_int) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}
