//! What the trail has of sign-ins and tokens.

use serde::{Deserialize, Serialize};

use super::scope::Scopes;
use crate::server::audit::activity::{Activity, Category, Outcome};
use crate::server::audit::event::{Event, EventReader, Stored};
use crate::server::audit::{REFUSAL, STRANGER};
use crate::server::http::listen::Peer;
use crate::server::services::Services;
use crate::server::store;

/// Stands for the route in the refusal of the admin password, on whichever page it was typed.
pub const SIGN_IN: &str = "sign-in";

/// The owner has let a client in.
#[derive(Serialize, Deserialize)]
pub struct Consent {
    pub name: String,
    pub redirect_host: Option<String>,
    pub scopes: String,
    #[serde(default)]
    pub narrows_earlier: bool,
    #[serde(default)]
    pub source: String,
}

impl Event for Consent {
    const NAME: &str = "consent";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        Ok(Some(Activity::new(Category::Other, "Was authorized", Scopes::parse(&self.scopes).titles())))
    }
}

/// A client has exchanged a code or a refresh token.
#[derive(Serialize, Deserialize)]
pub struct TokenIssued {
    pub grant: String,
    pub scopes: String,
}

impl Event for TokenIssued {
    const NAME: &str = "token";
}

/// The owner has made a token with `token create`.
#[derive(Serialize, Deserialize)]
pub struct TokenCreated {
    pub name: String,
    pub scopes: String,
    pub expires: String,
}

impl Event for TokenCreated {
    const NAME: &str = "token";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        Ok(Some(Activity::new(
            Category::Other,
            "Was given a token on the server",
            Scopes::parse(&self.scopes).titles(),
        )))
    }
}

/// A client's access has ended.
#[derive(Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "snake_case")]
pub enum Revoked {
    Client,
    /// The owner has run `clients revoke`.
    Owner,
}

impl Event for Revoked {
    const NAME: &str = "revoke";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let title = match self {
            Self::Client => "Signed out",
            Self::Owner => "Was revoked on the server",
        };
        Ok(Some(Activity::new(Category::Other, title, "")))
    }
}

#[derive(Serialize, Deserialize)]
pub struct PasswordChanged {}

impl Event for PasswordChanged {
    const NAME: &str = "password";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        Ok(Some(Activity::new(Category::Other, "You changed the admin password", "")))
    }
}

/// A request without a valid token or password was turned away.
#[derive(Serialize, Deserialize)]
pub struct RouteRefused {
    route: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    /// The client that the owner has denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    reason: String,
}

impl RouteRefused {
    pub fn new(route: &str, peer: Option<&Peer>, reason: &str) -> Self {
        Self { route: route.into(), source: peer.map(|peer| peer.source.clone()), client: None, reason: reason.into() }
    }

    pub async fn note(self, services: &Services) {
        services.audit.note_limited(STRANGER, &self).await;
    }
}

impl Event for RouteRefused {
    const NAME: &str = REFUSAL;

    /// The other routes' refusals are routine: each client's token expires every hour.
    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let activity = Activity::new(Category::Other, "Tried to sign in", self.source.unwrap_or_default());
        Ok((self.route == SIGN_IN).then(|| Activity { outcome: Outcome::refused(&self.reason), ..activity }))
    }
}

/// The readers of those of these events that the activity page shows.
pub fn readers() -> [EventReader; 5] {
    [
        EventReader::of::<Consent>(),
        EventReader::of::<TokenCreated>(),
        EventReader::of::<Revoked>(),
        EventReader::of::<PasswordChanged>(),
        EventReader::of::<RouteRefused>(),
    ]
}
