//! Gives each name a stand-in address, so that a connection to that can be asked for by its name.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The addresses are from a range that RFC 2544 sets aside.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// After this many names, the oldest one's address is used again.
const MAX_NAMES: u32 = 65_000;
/// For this long, a name is taken to exist without asking the runner again.
pub const LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Each name's address, and when that was last given out afresh.
    addresses: HashMap<Arc<str>, (Ipv4Addr, Instant)>,
    names: HashMap<Ipv4Addr, Arc<str>>,
    next: u32,
}

impl Names {
    pub fn recent_address(&self, name: &str) -> Option<Ipv4Addr> {
        self.0.lock().addresses.get(name).filter(|(_, given)| given.elapsed() < LIFETIME).map(|(address, _)| *address)
    }

    /// A name keeps the address that it has.
    pub fn give_address(&self, name: &str) -> Ipv4Addr {
        let mut table = self.0.lock();
        if let Some((address, given)) = table.addresses.get_mut(name) {
            *given = Instant::now();
            return *address;
        }
        let address = Ipv4Addr::from_bits(FIRST.to_bits() + table.next);
        table.next = (table.next + 1) % MAX_NAMES;
        let name: Arc<str> = name.into();
        if let Some(oldest) = table.names.insert(address, name.clone()) {
            table.addresses.remove(&oldest);
        }
        table.addresses.insert(name, (address, Instant::now()));
        address
    }

    /// The name that an address stands for, or else that address.
    pub fn host_at(&self, address: Ipv4Addr) -> String {
        self.0.lock().names.get(&address).map_or_else(|| address.to_string(), ToString::to_string)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_address_until_all_have_been_used() {
        let names = Names::default();
        let first = names.give_address("first");
        for number in 1..MAX_NAMES {
            assert_ne!(names.give_address(&number.to_string()), first);
        }
        assert_eq!((names.give_address("first"), names.host_at(first).as_str()), (first, "first"));
        assert_eq!(names.give_address("one more"), first);
        assert_eq!((names.recent_address("first"), names.host_at(first).as_str()), (None, "one more"));
        assert_eq!(names.host_at(Ipv4Addr::new(192, 0, 2, 1)), "192.0.2.1");
    }
}
