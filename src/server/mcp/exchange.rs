//! What travels with a request: who sent it, and back, which scope it lacked.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};

use crate::server::call::dispatcher::{Dispatcher, Trail};
use crate::server::call::reply::Reply;
use crate::server::call::toolbox::Refusal;
use crate::server::limits::reservation::Reservation;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;

pub struct Exchange {
    pub caller: Caller,
    pub missing: OnceLock<Scope>,
    /// Held here, since a call runs on when its client has gone.
    pub reservation: Reservation,
}

impl Exchange {
    pub fn new(caller: Caller, reservation: Reservation) -> Arc<Self> {
        Arc::new(Self { caller, missing: OnceLock::new(), reservation })
    }

    pub async fn call(
        &self,
        dispatcher: &Dispatcher,
        tool: &str,
        arguments: Map<String, Value>,
        trail: Trail,
    ) -> Result<Reply, Refusal> {
        let outcome = Box::pin(dispatcher.call(&self.caller, tool, arguments, trail)).await;
        if let Err(Refusal::Scope(scope)) = outcome {
            // A refusal ends the exchange, so this is the first value.
            let _ = self.missing.set(scope);
        }
        outcome
    }
}
