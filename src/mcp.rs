//! MCP over Streamable HTTP and over stdio. Only this module knows rmcp.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response};
use bytes::Bytes;
use futures_util::TryStreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams, GetPromptResponse,
    GetPromptResult, Implementation, ListPromptsResult, ListResourceTemplatesResult, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ProtocolVersion, ReadResourceRequestParams,
    ReadResourceResponse, ReadResourceResult, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::call::{Refusal, call};
use crate::http::body::Share;
use crate::oauth::grant::Caller;
use crate::oauth::scope::Scope;
use crate::prompts;
use crate::tools::Reply;
use crate::wire::work::Block;

pub const MAX_BODY: usize = 16 << 20;
const VERSIONS: &[ProtocolVersion] = &[
    ProtocolVersion::V_2025_03_26,
    ProtocolVersion::V_2025_06_18,
    ProtocolVersion::V_2025_11_25,
    ProtocolVersion::V_2026_07_28,
];

pub struct Http(StreamableHttpService<Handler, NeverSessionManager>);

/// Travels with an HTTP request: who sent it, and back, which scope it lacked.
struct Exchange {
    caller: Caller,
    missing: OnceLock<Scope>,
    /// Held here, since a call runs on when its client has gone.
    share: Share,
}

#[derive(Clone)]
struct Handler {
    app: Arc<App>,
    /// The caller on stdio. Over HTTP, each request brings its own.
    local: Option<Arc<Exchange>>,
}

impl Http {
    pub fn new(app: Arc<App>) -> Self {
        // Host and origin have been checked by then, ahead of authentication.
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_json_response(true)
            .with_max_request_body_bytes(MAX_BODY)
            .disable_allowed_hosts();
        let handler = Handler { app, local: None };
        Self(StreamableHttpService::new(move || Ok(handler.clone()), Arc::default(), config))
    }

    /// Also answers the scope that a tool call was refused for.
    pub async fn handle(
        &self,
        caller: Caller,
        mut parts: Parts,
        body: Bytes,
        share: Share,
    ) -> (Response<Body>, Option<Scope>) {
        repair(&mut parts, &body);
        let exchange = Exchange::new(caller, share);
        parts.extensions.insert(exchange.clone());
        let response = self.0.handle(Request::from_parts(parts, Body::from(body))).await;
        let missing = exchange.missing.get().copied();
        let body = |body| {
            if exchange.share.is_empty() {
                return Body::new(body);
            }
            let hold = move |piece| Bytes::from_owner(Unsent { piece, _exchange: exchange.clone() });
            Body::from_stream(Body::new(body).into_data_stream().map_ok(hold))
        };
        (response.map(body), missing)
    }
}

/// A reply can echo all of a large request, in its id. So the request's share is held until the reply has left.
struct Unsent {
    piece: Bytes,
    _exchange: Arc<Exchange>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.piece
    }
}

pub async fn serve_stdio(app: Arc<App>, caller: Caller) -> anyhow::Result<()> {
    let handler = Handler { app, local: Some(Exchange::new(caller, Share::default())) };
    match handler.serve(rmcp::transport::stdio()).await {
        Ok(service) => Ok(service.waiting().await.map(drop)?),
        Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Mends what real clients send and rmcp would refuse.
fn repair(parts: &mut Parts, body: &[u8]) {
    let headers = &mut parts.headers;
    let accept = headers.get("accept").and_then(|value| value.to_str().ok()).unwrap_or("*/*");
    if accept.contains("*/*") || accept.contains("application/json") {
        headers.insert("accept", HeaderValue::from_static("application/json, text/event-stream"));
    }
    // claude.ai has been seen to send a 2026-07-28 body under the header of 2025-11-25.
    if headers.get("mcp-protocol-version").is_none_or(|version| version != "2025-11-25")
        || memchr::memmem::find(body, b"\"2026-07-28\"").is_none()
    {
        return;
    }
    let message: Value = serde_json::from_slice(body).unwrap_or_default();
    let header = |pointer| HeaderValue::from_str(message.pointer(pointer)?.as_str()?).ok();
    if let Some(version) =
        header("/params/_meta/io.modelcontextprotocol~1protocolVersion").filter(|version| version == "2026-07-28")
    {
        headers.insert("mcp-protocol-version", version);
        for (name, value) in
            [("mcp-method", header("/method")), ("mcp-name", header("/params/name").or(header("/params/uri")))]
        {
            if let Some(value) = value {
                headers.entry(name).or_insert(value);
            }
        }
    }
}

fn typed<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    serde_json::from_value(value).map_err(|error| ErrorData::internal_error(error.to_string(), None))
}

impl Exchange {
    fn new(caller: Caller, share: Share) -> Arc<Self> {
        Arc::new(Self { caller, missing: OnceLock::new(), share })
    }

    async fn call(&self, app: &App, tool: &str, arguments: Map<String, Value>) -> Result<Reply, Refusal> {
        let outcome = Box::pin(call(app, &self.caller, tool, arguments)).await;
        if let Err(Refusal::Scope(scope)) = outcome {
            let _ = self.missing.set(scope);
        }
        outcome
    }
}

impl Handler {
    /// The items, or none for a caller that cannot use sandboxes.
    fn for_sandboxes<T: serde::de::DeserializeOwned>(
        &self,
        context: &RequestContext<RoleServer>,
        items: Value,
    ) -> Result<Vec<T>, ErrorData> {
        if self.exchange(context)?.caller.scopes.allows(Scope::Sandbox) { typed(items) } else { Ok(Vec::new()) }
    }

    fn exchange(&self, context: &RequestContext<RoleServer>) -> Result<Arc<Exchange>, ErrorData> {
        let sent = || context.extensions.get::<Parts>()?.extensions.get::<Arc<Exchange>>().cloned();
        self.local.clone().or_else(sent).ok_or_else(|| ErrorData::internal_error("The request has no caller.", None))
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_prompts().enable_resources().enable_tools().build())
            .with_server_info(Implementation::new("mcp-sandbox", env!("CARGO_PKG_VERSION")))
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        Cow::Borrowed(VERSIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.app.tools.list(&self.app, self.exchange(&context)?.caller.scopes).await;
        typed(tools.iter().map(|tool| tool.definition()).collect()).map(ListToolsResult::with_all_items)
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        self.for_sandboxes(&context, prompts::definitions()).map(ListPromptsResult::with_all_items)
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        let text = prompts::text(&request.name, &request.arguments.unwrap_or_default())
            .map_err(|reason| ErrorData::invalid_params(reason, None))?;
        Ok(GetPromptResult::new(typed(json!([{ "role": "user", "content": { "type": "text", "text": text } }]))?)
            .into())
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        let list = json!([{
            "uri": "sandbox://list",
            "name": "sandboxes",
            "description": "All sandboxes",
            "mimeType": "application/json",
        }]);
        self.for_sandboxes(&context, list).map(ListResourcesResult::with_all_items)
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        let status = json!([{
            "uriTemplate": "sandbox://{name}/status",
            "name": "sandbox-status",
            "description": "One sandbox, with its latest output",
            "mimeType": "application/json",
        }]);
        self.for_sandboxes(&context, status).map(ListResourceTemplatesResult::with_all_items)
    }

    /// A resource is a tool call by another name, and takes the same path.
    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let missing =
            |reason: &str| ErrorData::resource_not_found(reason.to_owned(), Some(json!({ "uri": request.uri })));
        let (tool, arguments) =
            match request.uri.strip_prefix("sandbox://").map(|rest| (rest, rest.strip_suffix("/status"))) {
                Some(("list", _)) => ("sandbox_list", Map::new()),
                Some((_, Some(name))) => ("sandbox_status", Map::from_iter([("sandbox".into(), name.into())])),
                _ => return Err(missing("The resources are sandbox://list and sandbox://{name}/status.")),
            };
        let reply = self
            .exchange(&context)?
            .call(&self.app, tool, arguments)
            .await
            .map_err(|refusal| ErrorData::invalid_request(refusal.to_string(), None))?;
        let text = reply.structured.as_ref().ok_or_else(|| missing(reply.text()))?.to_string();
        Ok(ReadResourceResult::new(typed(
            json!([{ "uri": request.uri, "mimeType": "application/json", "text": text }]),
        )?)
        .into())
    }

    /// Runs to its end even if the client goes away, so that the outcome is recorded.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let exchange = self.exchange(&context)?;
        let outcome = tokio::select! {
            biased;
            outcome = exchange.call(&self.app, &request.name, request.arguments.unwrap_or_default()) => outcome,
            never = report_progress(&context) => match never {},
        };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(refusal @ Refusal::UnknownTool(_)) => return Err(ErrorData::invalid_params(refusal.to_string(), None)),
            Err(refusal) => Reply::error(refusal.to_string()),
        };
        let content = reply.content.into_iter().map(|block| match block {
            Block::Text(text) => ContentBlock::text(text),
            Block::Image { mime, base64 } => ContentBlock::image(base64, mime),
        });
        let mut result =
            if reply.is_error { CallToolResult::error } else { CallToolResult::success }(content.collect());
        result.structured_content = reply.structured;
        Ok(result.into())
    }
}

/// No header leaves before the first message, so this is also what gets the client its first byte.
/// A quick call ends before it starts, and stays plain JSON.
async fn report_progress(context: &RequestContext<RoleServer>) -> std::convert::Infallible {
    if let Some(token) = context.meta.get_progress_token() {
        let began = tokio::time::Instant::now();
        for second in (1..60).step_by(2) {
            tokio::time::sleep_until(began + Duration::from_secs(second)).await;
            let progress = ProgressNotificationParam::new(token.clone(), second as f64)
                .with_message(format!("Running for {second} s"));
            let _ = context.peer.notify_progress(progress).await;
        }
    }
    std::future::pending().await
}
