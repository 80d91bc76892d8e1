//! What the trail has of the owner's decisions on production's jobs.

use serde::{Deserialize, Serialize};

use crate::protocol::gate::request::Decision;
use crate::server::audit::REFUSAL;
use crate::server::audit::activity::{Activity, Category, Outcome};
use crate::server::audit::event::{Completion, Event, Stored};
use crate::server::store;

/// The owner has signed a decision.
#[derive(Serialize, Deserialize)]
pub struct Decided {
    pub gateway: String,
    pub job: String,
    pub decision: Decision,
}

/// What has become of a decision.
#[derive(Serialize, Deserialize)]
pub struct DecisionResult {
    pub approval: i64,
    pub delivery: Delivery,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    Taken,
    Refused,
    Unsent,
    Unknown,
}

/// How formats 1 and 2 have a decision that the gate refused.
#[derive(Serialize, Deserialize)]
pub struct DecisionRefused {
    job: String,
    reason: String,
}

impl Event for Decided {
    const NAME: &str = "approval";

    fn activity(self, stored: &Stored<'_>) -> store::Result<Option<Activity>> {
        let Self { gateway, job, decision } = self;
        let decision = if decision == Decision::Approve { "approval" } else { "denial" };
        let result = stored.completion::<DecisionResult>()?;
        let delivery = result.as_ref().map(|result| result.delivery);
        let error = result.and_then(|result| result.error).unwrap_or_default();
        let title = match delivery {
            None => format!("You signed your {decision} for {gateway}"),
            Some(Delivery::Taken) => format!("You sent your {decision} to {gateway}"),
            Some(Delivery::Refused) => format!("{gateway} did not take your {decision}"),
            Some(Delivery::Unsent) => format!("Your {decision} was not sent to {gateway}"),
            Some(Delivery::Unknown) => format!("Your {decision} may not have reached {gateway}"),
        };
        let outcome = match delivery {
            None | Some(Delivery::Taken) => Outcome::default(),
            Some(Delivery::Refused) => Outcome::refused(&error),
            Some(Delivery::Unsent | Delivery::Unknown) => Outcome::failed(&error),
        };
        Ok(Some(Activity {
            job: Some(job),
            gateway: Some(gateway),
            outcome,
            ..Activity::new(Category::Other, title, "")
        }))
    }
}

impl Event for DecisionResult {
    const NAME: &str = "approval result";
}

impl Completion for DecisionResult {
    const REFERS_BY: &str = "approval";
}

impl Event for DecisionRefused {
    const NAME: &str = REFUSAL;

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let activity = Activity::new(Category::Other, "Production did not take your decision", self.job);
        Ok(Some(Activity { outcome: Outcome::refused(&self.reason), ..activity }))
    }
}
