//! What a runner can ask of the server about pods. The server has the cluster's credential, and writes every manifest.

#![cfg_attr(not(feature = "kubernetes"), expect(dead_code, reason = "only the runner's half is built then"))]

use serde::{Deserialize, Serialize};

use super::names::SandboxId;
use super::packages::LENT_MODULES;
use super::request::requests;

/// A pod's directory for the worker, its files of settings and any template. Only the first container can write there.
pub const SUPPLIES: &str = "/run/mcp-sandbox";
/// The file in [`SUPPLIES`] that holds [`StartPod::setup`].
pub const SETUP: &str = "setup.json";
/// Where the first container has the claim.
pub const VOLUME: &str = "/volume";
/// Where the sandbox's container has its jobs' records and output.
pub const JOBS: &str = "/var/lib/mcp-sandbox-jobs";
/// The claim's directories, and where the sandbox's container has each.
pub const DIRECTORIES: [(&str, &str); 6] = [
    ("files/workspace", "/workspace"),
    ("files/home", "/home/agent"),
    ("files/tmp", "/tmp"),
    ("files/tmp", "/var/tmp"),
    ("files/node_modules", LENT_MODULES),
    ("jobs", JOBS),
];
/// Files of the image, in place of which a pod has those of the same path below [`SUPPLIES`].
pub const USER_FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];

requests! {
    ClusterRequest {
        StartPod(_) -> PodNews { repeatable: true }
        ListPods(_) -> Vec<ListedPod> { repeatable: true }
        RemovePod(_) -> () { repeatable: true }
        CopyClaim(_) -> bool { repeatable: false }
        RemoveClaims(_) -> () { repeatable: true }
    }
}

/// A claim's id is random, as a sandbox's is.
pub type ClaimId = SandboxId;

/// Connects to a sandbox's worker, in a new pod if it has none. Replies follow until one is not [`PodNews::Progress`].
#[derive(Clone, Serialize, Deserialize)]
pub struct StartPod {
    pub sandbox: SandboxId,
    /// The sandbox's name, which is only for the owner to read.
    pub name: String,
    pub claim: ClaimId,
    /// Whether the claim is to be made. Otherwise a missing claim is a failure.
    pub is_claim_new: bool,
    /// The sandbox was stopped, so an existing pod is replaced, and not connected to.
    pub is_fresh: bool,
    /// `None` stands for the owner's default image.
    pub image: Option<String>,
    pub size: String,
    pub template: Option<String>,
    /// Data for the runner's own code in the pod. The server passes it on unread.
    pub setup: String,
}

#[derive(Serialize, Deserialize)]
pub enum PodNews {
    /// The text completes "The sandbox is".
    Progress(String),
    /// The worker's connection follows.
    Connected(PodFacts),
    /// Unlike after an error, there is surely no pod.
    Failed(String),
}

/// What only a started pod shows. It is also stored in `pod.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PodFacts {
    /// The size of its claim, if a write past that fails.
    pub disk_mb: Option<u64>,
}

/// The first container's termination message.
#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The size of the file system that the claim is on.
    pub disk_bytes: u64,
}

/// This server's pods, in which a sandbox runs or ran.
#[derive(Serialize, Deserialize)]
pub struct ListPods;

#[derive(Serialize, Deserialize)]
pub struct ListedPod {
    pub sandbox: SandboxId,
    pub uid: String,
}

/// The reply comes once the cluster has begun that.
#[derive(Serialize, Deserialize)]
pub struct RemovePod {
    pub sandbox: SandboxId,
    /// With a uid, the request is for this very pod, and no later one.
    pub uid: Option<String>,
}

/// Makes a claim of `sandbox` with another's files. The reply says whether they had to be copied, and were not cloned.
#[derive(Serialize, Deserialize)]
pub struct CopyClaim {
    pub sandbox: SandboxId,
    pub name: String,
    pub from: ClaimId,
    pub to: ClaimId,
    /// The claim whose jobs it gets.
    pub jobs: Option<ClaimId>,
}

#[derive(Serialize, Deserialize)]
pub struct RemoveClaims {
    pub sandbox: SandboxId,
    /// `None` stands for all of the sandbox's claims, and its pod.
    pub claim: Option<ClaimId>,
}
