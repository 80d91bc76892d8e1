//! A client of upstream's Git LFS server. Objects stream through, and the links and headers for them stay here.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder, Response, header};
use ring::digest;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use super::upstream::Upstream;
use crate::base::encoding::hex;
use crate::protocol::error::{Error, Result};
use crate::server::config::values::is_loopback;
use crate::server::http::client::{read_body, shared_client};

pub const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
pub const POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/v1\n";
const MAX_REPLY: usize = 4 << 20;
/// Plans are kept from the batch request until their transfers. One that is gone or old is asked for again.
const MAX_PLANS: usize = 1000;
const PLAN_TIME: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 3;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Download,
    Upload,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LfsObject {
    pub oid: String,
    pub size: u64,
}

pub struct Lfs {
    upstream: Arc<Upstream>,
    plans: Mutex<VecDeque<(Operation, Instant, Plan)>>,
}

/// How to transfer one object, as upstream's batch reply has it.
#[derive(Deserialize)]
pub struct Plan {
    oid: String,
    actions: Option<BTreeMap<String, Action>>,
    error: Option<Refusal>,
}

/// What the Git LFS API calls an action: where to send a request, and with which headers.
#[derive(Clone, Deserialize)]
struct Action {
    href: Url,
    header: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Refusal {
    #[serde(default)]
    message: String,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Download => "download",
            Self::Upload => "upload",
        }
    }
}

impl Lfs {
    pub(super) fn new(upstream: Arc<Upstream>) -> Self {
        Self { upstream, plans: Mutex::default() }
    }

    /// Asks upstream about some objects. Returns for each whether it has to be transferred, or why it cannot be.
    pub async fn batch(
        &self,
        operation: Operation,
        objects: &[LfsObject],
        reference: Option<&str>,
    ) -> Result<Vec<Result<bool>>> {
        #[derive(Deserialize)]
        struct Reply {
            objects: Vec<Plan>,
        }

        let mut endpoint = self.endpoint(operation).await?;
        endpoint.href.set_path(&format!("{}/objects/batch", endpoint.href.path().trim_end_matches('/')));
        let body = json!({ "operation": operation, "transfers": ["basic"], "objects": objects });
        let body = crate::base::json::with(body, json!({ "ref": reference.map(|name| json!({ "name": name })) }));
        let response = self.send(self.json_request(&endpoint, &body)?).await?;
        let reply =
            read_body(response, MAX_REPLY).await.ok().and_then(|body| serde_json::from_slice::<Reply>(&body).ok());
        let plans = reply.ok_or_else(|| self.invalid_reply())?.objects;

        let outcome = |object: &LfsObject| match plans.iter().find(|plan| plan.oid == object.oid) {
            Some(Plan { error: Some(refusal), .. }) => Err(Error::not_found(self.upstream.mask(&refusal.message, 300))),
            Some(plan) if plan.action(operation.name()).is_some() => Ok(true),
            Some(_) if operation == Operation::Upload => Ok(false),
            _ => Err(self.invalid_reply()),
        };
        let outcomes = objects.iter().map(outcome).collect();
        let mut kept = self.plans.lock();
        kept.extend(plans.into_iter().map(|plan| (operation, Instant::now(), plan)));
        let surplus = kept.len().saturating_sub(MAX_PLANS);
        kept.drain(..surplus);
        Ok(outcomes)
    }

    /// What a recent [`Self::batch`] has left for this object.
    pub fn take_plan(&self, operation: Operation, object: &LfsObject) -> Option<Plan> {
        let mut plans = self.plans.lock();
        plans.retain(|(_, made, _)| made.elapsed() < PLAN_TIME);
        let index = plans.iter().rposition(|(planned, _, plan)| *planned == operation && plan.oid == object.oid)?;
        plans.remove(index).map(|(.., plan)| plan)
    }

    pub async fn download(&self, plan: &Plan) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
        let mut action = plan.action("download").ok_or_else(|| self.invalid_reply())?.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(self.request(Method::GET, &action)?).await?;
            if response.status().is_success() {
                return Ok(response.bytes_stream().map_err(|_| io::ErrorKind::ConnectionReset.into()));
            }
            let location = response.headers().get(header::LOCATION).and_then(|location| location.to_str().ok());
            let href =
                location.and_then(|location| action.href.join(location).ok()).ok_or_else(|| self.invalid_reply())?;
            let header = if href.origin() == action.href.origin() { action.header } else { None };
            action = Action { href, header };
        }
        Err(self.invalid_reply())
    }

    pub async fn upload(
        &self,
        plan: &Plan,
        object: &LfsObject,
        content: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
    ) -> Result<()> {
        let Some(action) = plan.action("upload") else { return Ok(()) };
        let mut request = self.request(Method::PUT, action)?;
        if !action.has_header("content-type") {
            request = request.header(header::CONTENT_TYPE, "application/octet-stream");
        }
        let body = reqwest::Body::wrap_stream(verified(content, object.clone()));
        let stored = self.send(request.header(header::CONTENT_LENGTH, object.size).body(body)).await?;
        if !stored.status().is_success() {
            return Err(self.invalid_reply());
        }
        match plan.action("verify") {
            Some(verify) => self.send(self.json_request(verify, &json!(object))?).await.map(drop),
            None => Ok(()),
        }
    }

    async fn endpoint(&self, operation: Operation) -> Result<Action> {
        let url = &self.upstream.url;
        if url.is_ssh {
            let answer = self.upstream.authenticate_lfs(operation.name()).await?;
            return serde_json::from_slice(&answer).map_err(|_| self.invalid_reply());
        }
        Ok(Action {
            href: format!("{}.git/info/lfs", url.web_url()).parse().map_err(|_| self.invalid_reply())?,
            header: None,
        })
    }

    fn json_request(&self, action: &Action, body: &serde_json::Value) -> Result<RequestBuilder> {
        let mut request = self.request(Method::POST, action)?.timeout(self.upstream.timeout);
        for name in [header::ACCEPT, header::CONTENT_TYPE] {
            if !action.has_header(name.as_str()) {
                request = request.header(name, MEDIA_TYPE);
            }
        }
        Ok(request.body(body.to_string()))
    }

    /// The repository's own credential goes only to its own origin, and only where upstream names no other.
    fn request(&self, method: Method, action: &Action) -> Result<RequestBuilder> {
        let Action { href, header } = action;
        if href.scheme() != "https" && !is_loopback(href) {
            return Err(Error::unavailable("The repository's Git LFS server has a plain http URL, which is not used."));
        }
        let mut request = shared_client()?.request(method, href.clone());
        let is_framing = |name: &str| ["content-length", "transfer-encoding"].contains(&name.to_lowercase().as_str());
        for (name, value) in header.iter().flatten().filter(|(name, _)| !is_framing(name)) {
            request = request.header(name, value);
        }
        let is_own = Url::parse(&self.upstream.url.text).is_ok_and(|own| own.origin() == href.origin());
        if is_own
            && !action.has_header("authorization")
            && let Some(own) = self.upstream.authorization()
        {
            request = request.header(header::AUTHORIZATION, own);
        }
        Ok(request)
    }

    /// A redirect is returned as it is.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let host = &self.upstream.url.host;
        let response = request.send().await.map_err(|error| {
            let cause = format!("{:#}", anyhow::Error::from(error.without_url()));
            Error::unavailable(format!("The transfer with the Git LFS server of {host} failed: {cause}"))
        })?;
        let status = response.status();
        if status.is_success() || status.is_redirection() {
            return Ok(response);
        }
        let body = read_body(response, MAX_REPLY).await.unwrap_or_default();
        let said = serde_json::from_slice::<Refusal>(&body).map(|refusal| refusal.message).unwrap_or_default();
        let advice = if status == 401 { " The owner must replace the server's credential." } else { "" };
        let said = self.upstream.mask(&said, 300);
        Err(Error::unavailable(format!("The Git LFS server of {host} answers {status}. {said}{advice}")))
    }

    fn invalid_reply(&self) -> Error {
        Error::unavailable(format!("{} does not answer as a Git LFS server does.", self.upstream.url.host))
    }
}

impl Plan {
    fn action(&self, name: &str) -> Option<&Action> {
        self.actions.as_ref()?.get(name)
    }
}

impl Action {
    fn has_header(&self, wanted: &str) -> bool {
        self.header.iter().flatten().any(|(name, _)| name.eq_ignore_ascii_case(wanted))
    }
}

/// Holds the last piece back unless the content is the object, so a host that does not check cannot be given another.
fn verified(
    content: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
    object: LfsObject,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut size = 0;
    let ended = stream::iter([Ok(None)]);
    content.map_ok(Some).chain(ended).map(move |piece| {
        let piece = piece?;
        let bytes = piece.clone().unwrap_or_default();
        hash.update(&bytes);
        size += bytes.len() as u64;
        let is_last = piece.is_none() || size >= object.size;
        if is_last && (size != object.size || hex(hash.clone().finish().as_ref()) != object.oid) {
            return Err(io::Error::other("the content does not have the object's hash"));
        }
        Ok(bytes)
    })
}
