//! Requests that configure the kernel's network, as `netlink(7)` describes them.

use std::io::{self, Read};

use socket2::{Domain, Protocol, Socket, Type};

const HEADER: usize = 16;

pub struct Request {
    pub kind: u16,
    /// With `NLM_F_ACK`, its outcome is waited for.
    pub flags: libc::c_int,
    pub body: Vec<u8>,
}

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes.concat())
}

/// Sends the requests together, and fails as the first of them does. Returns the socket.
pub fn send(family: libc::c_int, requests: &[Request]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(Protocol::from(family)))?;
    let mut bytes = Vec::new();
    for Request { kind, flags, body } in requests {
        bytes.extend(((HEADER + body.len()) as u32).to_ne_bytes());
        bytes.extend(kind.to_ne_bytes());
        bytes.extend(((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        // The sequence number and the sender.
        bytes.extend([0; 8]);
        bytes.extend(body);
    }
    socket.send(&bytes)?;
    // The kernel has answered by now.
    socket.set_nonblocking(true)?;
    for _ in requests.iter().filter(|request| request.flags & libc::NLM_F_ACK != 0) {
        let mut reply = [0; HEADER + 4];
        (&socket).read_exact(&mut reply)?;
        if let code @ ..0 = i32::from_ne_bytes(reply.last_chunk().copied().unwrap_or_default()) {
            return Err(io::Error::from_raw_os_error(-code));
        }
    }
    Ok(socket)
}
