//! Who may use a workspace, and which others it may reach.

use super::Sandbox;
use crate::protocol::rights::Rights;
use crate::protocol::worker::IsAlone;
use crate::runner::role::Role;
use crate::runner::supervisor::Worker;

impl Sandbox {
    /// Nothing is known of a broken sandbox, so it needs everything.
    pub fn needs(&self) -> Rights {
        self.spec.as_ref().map_or(Rights::ALL, |spec| spec.borrow().needs)
    }

    pub fn reaches(&self, peer: &Self) -> bool {
        let rights = match (&self.role, &peer.role, &self.spec) {
            (Role::Host, Role::Client(_), _) => self.needs().union(self.status.lock().visitors.common),
            _ if self.id == peer.id => self.needs(),
            (Role::Client(_), Role::Client(name), Ok(spec)) if spec.borrow().peers.contains(name) => self.needs(),
            _ => return false,
        };
        self.shared.settings.get().is_ok_and(|settings| settings.admits(rights, peer.needs()))
    }

    /// Notes a token's request, which holds a lease on this worker. The host workspace reaches what that token may, unless a
    /// weaker one may still have a process there.
    pub async fn visit(&self, rights: Rights, worker: &Worker) {
        if self.role != Role::Host {
            return;
        }
        self.status.lock().visitors.add(rights);
        let before = self.status.lock().visitors;
        let is_held_back = !self.shared.settings.get().is_ok_and(|settings| settings.admits(before.common, rights));
        if is_held_back && self.users.count() == 1 && worker.ask(&IsAlone).await == Ok(true) {
            let visitors = &mut self.status.lock().visitors;
            // Another request may have come meanwhile.
            if *visitors == before {
                visitors.common = rights;
            }
        }
    }
}
