//! git's pkt-line framing, and the little of its requests that the server has to understand.

use crate::protocol::error::{Error, Result};
use crate::server::git::repository::{Update, is_id};

pub const FLUSH: &[u8] = b"0000";
const MAX_PAYLOAD: usize = 65_516;

/// What a push says before its pack.
#[derive(Debug, Default)]
pub struct Commands {
    pub updates: Vec<Update>,
    pub has_side_band: bool,
    /// How many bytes of the push have been parsed. Once the commands are complete, the pack starts there.
    pub length: usize,
}

enum Packet<'a> {
    Line(&'a [u8]),
    Flush,
    /// Between the sections of a request in version 2.
    Delimiter,
}

pub fn packet(payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    let payload = payload.get(..MAX_PAYLOAD).unwrap_or(payload);
    [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat()
}

/// Band 1 has data. git prints band 2 after "remote:", and band 3 too, after which it gives up.
pub fn side_band(band: u8, bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(MAX_PAYLOAD - 1).flat_map(|chunk| packet([&[band], chunk].concat())).collect()
}

/// The objects that a fetch asks for.
pub fn wants(mut request: &[u8]) -> Result<Vec<String>> {
    let mut wanted = Vec::new();
    while !request.is_empty() {
        if let Packet::Line(line) = next(&mut request)?.ok_or_else(malformed)?
            && let Some(rest) = line.strip_prefix(b"want ")
        {
            let id = rest.get(..40).and_then(|id| str::from_utf8(id).ok()).map(str::to_lowercase);
            wanted.push(id.filter(|id| is_id(id)).ok_or_else(malformed)?);
        }
    }
    wanted.sort_unstable();
    wanted.dedup();
    Ok(wanted)
}

impl Commands {
    /// Parses what has been added to `start` since the last call, so that a push which arrives in many small pieces
    /// costs no more than any other. Returns whether the commands are complete.
    pub fn parse_more(&mut self, start: &[u8]) -> Result<bool> {
        let mut rest = start.get(self.length..).unwrap_or_default();
        while let Some(packet) = next(&mut rest)? {
            self.length = start.len() - rest.len();
            match packet {
                Packet::Line(line) => self.add(line)?,
                Packet::Flush => return Ok(true),
                Packet::Delimiter => return Err(malformed()),
            }
        }
        Ok(false)
    }

    fn add(&mut self, line: &[u8]) -> Result<()> {
        let line = str::from_utf8(line).map_err(|_| Error::invalid("A ref's name is not UTF-8."))?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.has_side_band |= capabilities.split_whitespace().any(|name| name == "side-band-64k");
        match command.trim_end_matches('\n').splitn(3, ' ').collect::<Vec<_>>().as_slice() {
            // The check for missing objects finds out whether the mirror has what a shallow clone lacks.
            ["shallow", _] => {}
            &[old, new, name]
                if is_id(old) && is_id(new) && name.len() < 1000 && !name.contains(|c: char| c.is_ascii_control()) =>
            {
                self.updates.push(Update { name: name.into(), old: old.into(), new: new.into() });
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }
}

/// Takes the first packet off `bytes`. `None` if that is not whole yet.
fn next<'a>(bytes: &mut &'a [u8]) -> Result<Option<Packet<'a>>> {
    let Some((digits, rest)) = bytes.split_first_chunk::<4>() else { return Ok(None) };
    let digit = |&digit: &u8| char::from(digit).to_digit(16).map(|digit| digit as usize);
    let length = digits.iter().try_fold(0, |length, next| Some(length * 16 + digit(next)?));
    let (packet, rest) = match length.ok_or_else(malformed)? {
        0 => (Packet::Flush, rest),
        1 => (Packet::Delimiter, rest),
        2 | 3 => return Err(malformed()),
        length => match rest.split_at_checked(length - 4) {
            Some((line, rest)) => (Packet::Line(line), rest),
            None => return Ok(None),
        },
    };
    *bytes = rest;
    Ok(Some(packet))
}

pub fn malformed() -> Error {
    Error::invalid("This is not a request of git's protocol.")
}
