//! What can be asked of a gate.
//!
//! A struct with a schema is also the arguments of the server's tool for that request. So its fields' doc comments are
//! what clients are told.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, strum::EnumDiscriminants)]
#[serde(rename_all = "snake_case")]
#[strum_discriminants(name(RequestKind), derive(strum::IntoStaticStr), strum(serialize_all = "snake_case"))]
pub enum Request {
    /// The empty request.
    #[serde(skip)]
    Catalogue,
    Status(Status),
    Logs(Logs),
    ReadFile(ReadFile),
    Job(Job),
    Deploy(Deploy),
    Restart(Restart),
    Rollback(Rollback),
    Passkey(Passkey),
    Changes(Changes),
    Cancel(Cancel),
    Diff(Diff),
    Check(Check),
    Health(Health),
    /// One of the owner's actions, under its own name.
    #[serde(skip)]
    Action(Action),
}

impl RequestKind {
    /// These requests are made by their bare names, which none of the owner's actions may have.
    pub const RESERVED: [Self; 8] = [
        Self::Status,
        Self::Logs,
        Self::ReadFile,
        Self::Job,
        Self::Deploy,
        Self::Restart,
        Self::Rollback,
        Self::Passkey,
    ];
    /// An owner's action may have one of these names. So they are asked for as `gate.NAME`, which no action can have.
    const PREFIXED: [Self; 5] = [Self::Changes, Self::Cancel, Self::Diff, Self::Check, Self::Health];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The first word of the request's line.
    pub fn word(self) -> String {
        if Self::PREFIXED.contains(&self) { format!("gate.{}", self.name()) } else { self.name().into() }
    }

    /// The built-in request whose line starts with this word.
    pub fn parse(word: &str) -> Option<Self> {
        Self::RESERVED.into_iter().chain(Self::PREFIXED).find(|kind| kind.word() == word)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Status {
    pub project: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Logs {
    pub project: String,
    /// Lines, or matches. Default: 100
    #[cfg_attr(feature = "server", schemars(range(min = 1, max = 5000)))]
    pub lines: Option<u64>,
    /// 15m, 2h, or RFC 3339
    pub since: Option<String>,
    pub until: Option<String>,
    /// Regular expression
    #[serde(rename = "match")]
    pub pattern: Option<String>,
    /// Lines around each match
    #[cfg_attr(feature = "server", schemars(range(max = 200)))]
    pub context: Option<u64>,
    /// From the last reply, for older lines
    pub cursor: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct ReadFile {
    pub project: String,
    /// Relative to that part; . lists it
    pub path: String,
    pub byte_offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub job: String,
    pub wait_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Deploy {
    pub project: String,
    /// A branch or tag that the project allows. Default: its first
    #[serde(rename = "ref")]
    pub git_ref: Option<String>,
    #[cfg_attr(feature = "server", schemars(skip))]
    pub wait_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Restart {
    pub project: String,
    #[cfg_attr(feature = "server", schemars(skip))]
    pub wait_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Rollback {
    pub project: String,
    /// The live revision, to roll back twice in a row
    pub from: Option<String>,
    #[cfg_attr(feature = "server", schemars(skip))]
    pub wait_seconds: Option<u64>,
}

/// The owner's signed decision on a job. The parts of the WebAuthn assertion are in base64url.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Passkey {
    pub job: String,
    pub decision: Decision,
    pub credential: String,
    pub authenticator_data: String,
    pub client_data: String,
    pub signature: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Approve,
    Deny,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Changes {
    pub project: String,
    #[serde(rename = "ref")]
    pub git_ref: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Cancel {
    pub job: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    pub job: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Health {
    pub project: String,
}

pub struct Action {
    pub name: String,
    /// The action's own parameters, and `wait_seconds`.
    pub params: BTreeMap<String, String>,
}
