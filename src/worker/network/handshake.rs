//! The first packet of a TCP connection, and the two packets that settle it.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{Ipv4Header, PacketBuilder, TcpHeader};

const TTL: u8 = 64;

pub struct Syn {
    pub client: SocketAddrV4,
    pub server: SocketAddrV4,
    pub ttl: u8,
    header: TcpHeader,
}

impl Syn {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (ip, rest) = Ipv4Header::from_slice(packet).ok()?;
        let (header, _) = TcpHeader::from_slice(rest).ok().filter(|(header, _)| header.syn && !header.ack)?;
        Some(Self {
            client: SocketAddrV4::new(Ipv4Addr::from(ip.source), header.source_port),
            server: SocketAddrV4::new(Ipv4Addr::from(ip.destination), header.destination_port),
            ttl: ip.time_to_live,
            header,
        })
    }

    /// The same packet, for the kernel to accept.
    pub fn repeated(&self) -> Option<Vec<u8>> {
        packet(self.client, self.server, self.header.clone())
    }

    /// What a closed port answers, by RFC 9293 §3.10.7.1.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let mut header = TcpHeader::new(self.server.port(), self.client.port(), 0, 0);
        header.rst = true;
        header.ack = true;
        header.acknowledgment_number = self.header.sequence_number.wrapping_add(1);
        packet(self.server, self.client, header)
    }
}

fn packet(from: SocketAddrV4, to: SocketAddrV4, header: TcpHeader) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let builder = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TTL).tcp_header(header);
    builder.write_to_vec(&mut bytes, &[]).ok().map(|()| bytes)
}
