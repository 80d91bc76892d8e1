//! The workspace's name server. It answers with stand-in addresses, and passes no query on.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt, sockopt,
};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;

use super::names::{LIFETIME, Names};
use super::outbound;
use crate::protocol::names::PEER_DOMAIN;
use crate::protocol::worker::Outbound;
use crate::worker::runner::Runner;

/// Further queries wait in the socket.
const MAX_LOOKUPS: usize = 64;
const MAX_QUERY: usize = 512;

pub struct Query {
    packet: Packet<'static>,
    /// In small letters, without a final dot.
    pub name: String,
    wants_ipv4: bool,
}

/// Who has asked, and at which address.
struct Asker {
    address: SockaddrIn,
    asked: libc::in_pktinfo,
}

/// It listens at every address. So it also answers a program that has a name server of its own choice, and one that sees
/// the host's `resolv.conf`, as all do once the host has replaced that file.
pub fn start(names: Arc<Names>, runner: Runner) -> io::Result<()> {
    let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 53))?;
    setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
    socket.set_nonblocking(true)?;
    tokio::spawn(serve(Arc::new(UdpSocket::from_std(socket)?), names, runner));
    Ok(())
}

async fn serve(socket: Arc<UdpSocket>, names: Arc<Names>, runner: Runner) {
    let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
    while let Ok(permit) = lookups.clone().acquire_owned().await {
        let Ok(Some((query, asker))) = socket.async_io(Interest::READABLE, || receive(&socket)).await else { continue };
        let (socket, names, runner) = (socket.clone(), names.clone(), runner.clone());
        tokio::spawn(async move {
            let _permit = permit;
            let address = address_of(&query.name, &names, &runner).await;
            if let Some(reply) = query.reply(address) {
                let from = [ControlMessage::Ipv4PacketInfo(&asker.asked)];
                // A program whose reply is lost asks again.
                let _ = sendmsg(
                    socket.as_raw_fd(),
                    &[IoSlice::new(&reply)],
                    &from,
                    MsgFlags::empty(),
                    Some(&asker.address),
                );
            }
        });
    }
}

fn receive(socket: &UdpSocket) -> io::Result<Option<(Query, Asker)>> {
    let mut bytes = [0; MAX_QUERY];
    let mut control = nix::cmsg_space!(libc::in_pktinfo);
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let received = recvmsg::<SockaddrIn>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
    let (Some(address), Some(ControlMessageOwned::Ipv4PacketInfo(asked))) =
        (received.address, received.cmsgs()?.next())
    else {
        return Ok(None);
    };
    let asker = Asker { address, asked: libc::in_pktinfo { ipi_spec_dst: asked.ipi_addr, ..asked } };
    let length = received.bytes;
    Ok(bytes.get(..length).and_then(Query::parse).map(|query| (query, asker)))
}

async fn address_of(name: &str, names: &Names, runner: &Runner) -> Option<Ipv4Addr> {
    if name == "localhost" || name.ends_with(".localhost") {
        return Some(Ipv4Addr::LOCALHOST);
    }
    if name.ends_with(".arpa") && !name.ends_with(".home.arpa") {
        return None;
    }
    if let Some(address) = names.recent_address(name) {
        return Some(address);
    }
    // A peer that cannot be reached refuses the connection, which programs wait for better than for a name.
    if !name.ends_with(PEER_DOMAIN) {
        outbound::ask(runner, &Outbound::Lookup(name.into())).await?;
    }
    Some(names.give_address(name))
}

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let asked = Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
        let [question] = asked.questions.as_slice() else { return None };
        let mut packet = Packet::new_reply(asked.id());
        packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        packet.questions.push(question.clone().into_owned());
        let name = question.qname.to_string().to_ascii_lowercase();
        Some(Self { packet, name, wants_ipv4: question.qtype == TYPE::A.into() })
    }

    /// A name that exists has an IPv4 address, and no other record.
    pub fn reply(mut self, address: Option<Ipv4Addr>) -> Option<Vec<u8>> {
        match address {
            None => *self.packet.rcode_mut() = RCODE::NameError,
            Some(address) if self.wants_ipv4 => {
                let name = self.packet.questions.first()?.qname.clone();
                let seconds = LIFETIME.as_secs() as u32;
                self.packet.answers.push(ResourceRecord::new(name, CLASS::IN, seconds, RData::A(address.into())));
            }
            Some(_) => {}
        }
        self.packet.build_bytes_vec_compressed().ok()
    }
}
