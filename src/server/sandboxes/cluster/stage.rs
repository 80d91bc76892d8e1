//! How far a pod is, from its status. This is a pure function.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};

use super::manifests::{FIRST, MAIN};
use crate::base::text::{one_line, tail};
use crate::protocol::worker::Reason;

/// How long a pull may keep failing. The kubelet would retry for ever.
pub const PULL_PATIENCE: Duration = Duration::from_secs(60);
/// Reasons for which a container waits. Only the first two may pass.
const NOT_PULLED_YET: [&str; 2] = ["ErrImagePull", "ImagePullBackOff"];
const NOT_PULLED: [&str; 2] = ["InvalidImageName", "ErrImageNeverPull"];
/// What containerd and CRI-O say of an image that the registry does not have.
const NO_SUCH_IMAGE: [&str; 2] = [": not found", "manifest unknown"];
const NOT_MADE: [&str; 3] = ["CreateContainerError", "CreateContainerConfigError", "RunContainerError"];

#[derive(Debug, PartialEq)]
pub enum Stage {
    /// The text completes "The sandbox is".
    Waiting(String),
    /// The pull of its image has failed for this reason, and the kubelet will try again.
    NotPulled(String),
    /// The pod's first container waits for the worker.
    Receiving,
    Running,
    /// The pod has ended well, with this termination message.
    Succeeded(String),
    Failed {
        why: String,
        /// The reason that the pod's jobs are given.
        reason: Option<Reason>,
    },
}

pub fn container<'a>(status: &'a PodStatus, name: &str) -> Option<&'a ContainerStatus> {
    let all = status.init_container_statuses.iter().chain(&status.container_statuses);
    all.flatten().find(|container| container.name == name)
}

pub fn of(pod: &Pod) -> Stage {
    let Some(status) = &pod.status else { return Stage::Waiting("waiting for a node".into()) };
    let line = |text: &Option<String>| one_line(&tail(text.as_deref().unwrap_or_default().trim(), 600), 700);
    let condition = |name: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == name);
    let disruption = condition("DisruptionTarget").filter(|condition| condition.status == "True");
    let has_failed = status.phase.as_deref() == Some("Failed");
    if has_failed && (disruption.is_some() || status.reason.as_deref() == Some("Evicted")) {
        let why = line(&status.message.clone().or_else(|| disruption?.message.clone()));
        return Stage::Failed { why: format!("the cluster evicted its pod: {why}"), reason: Some(Reason::Evicted) };
    }
    if let Some(reason) = status.reason.as_ref().filter(|_| has_failed) {
        return failed(format!("its pod has failed: {reason}. {}", line(&status.message)));
    }
    for container in [FIRST, MAIN].into_iter().filter_map(|name| container(status, name)) {
        let (Some(state), is_first) = (&container.state, container.name == FIRST) else { continue };
        if let Some(ended) = &state.terminated {
            return match (ended.reason.as_deref(), ended.exit_code) {
                // The exit code comes first: on cgroup v1, the reason is OOMKilled even if only a job was killed.
                (_, 0) if is_first => continue,
                (_, 0) => Stage::Succeeded(line(&ended.message)),
                (Some("OOMKilled"), _) => {
                    Stage::Failed { why: "its pod was killed for lack of memory.".into(), reason: Some(Reason::Memory) }
                }
                (_, code) => match line(&ended.message).strip_prefix("mcp-sandbox: ") {
                    Some(own) => failed(own.into()),
                    None if is_first && code == 128 => failed(format!(
                        "sandboxes.kubernetes.image does not start, and may lack sh. {}",
                        line(&ended.message)
                    )),
                    None => failed(format!("its pod ended with code {code}. {}", line(&ended.message))),
                },
            };
        }
        let Some(waiting) = &state.waiting else { return if is_first { Stage::Receiving } else { Stage::Running } };
        let reason = waiting.reason.as_deref().unwrap_or_default();
        let image = &container.image;
        return match line(&waiting.message) {
            why if NOT_PULLED.contains(&reason) || NOT_PULLED_YET.contains(&reason) => {
                let is_final = NOT_PULLED.contains(&reason) || NO_SUCH_IMAGE.iter().any(|sign| why.contains(sign));
                let why = format!("the cluster cannot pull the image {image}: {why}");
                if is_final { failed(why) } else { Stage::NotPulled(why) }
            }
            why if NOT_MADE.contains(&reason) => failed(format!("the cluster cannot start its container: {why}")),
            _ => Stage::Waiting(format!("waiting for its node to mount its claim and pull {image}")),
        };
    }
    match condition("PodScheduled").filter(|scheduled| scheduled.status != "True") {
        Some(unscheduled) => {
            Stage::Waiting(format!("unschedulable: {}", line(&unscheduled.message).trim_end_matches('.')))
        }
        None => Stage::Waiting("waiting for a node".into()),
    }
}

fn failed(why: String) -> Stage {
    Stage::Failed { why, reason: None }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reason(status: Value) -> Option<Reason> {
        match of(&serde_json::from_value(json!({ "status": status })).unwrap()) {
            Stage::Failed { reason, .. } => reason,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_pod_that_the_node_ended_gives_its_jobs_the_reason() {
        let ended = |reason: &str| {
            let state = json!({ "terminated": { "exitCode": 137, "reason": reason } });
            json!([{ "name": MAIN, "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state }])
        };
        let failed =
            |more| crate::base::json::with(json!({ "phase": "Failed", "containerStatuses": ended("Error") }), more);
        assert_eq!(reason(failed(json!({}))), None);
        assert_eq!(reason(failed(json!({ "containerStatuses": ended("OOMKilled") }))), Some(Reason::Memory));
        assert_eq!(reason(failed(json!({ "reason": "Evicted" }))), Some(Reason::Evicted));
        let shut_down = json!([{ "type": "DisruptionTarget", "status": "True" }]);
        assert_eq!(reason(failed(json!({ "reason": "Terminated", "conditions": shut_down }))), Some(Reason::Evicted));
    }
}
