//! Answers each of MCP's requests.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CancelTaskParams, GetPromptRequestParams, GetPromptResponse,
    GetPromptResult, GetTaskParams, GetTaskResult, Implementation, ListPromptsResult, ListResourceTemplatesResult,
    ListResourcesResult, ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ProtocolVersion,
    ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult, ServerCapabilities, ServerConfig,
    UpdateTaskParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;

use super::exchange::Exchange;
use super::result::typed;
use super::tasks::Tasks;
use super::{prompts, resources};
use crate::server::call::dispatcher::{Dispatcher, Trail};
use crate::server::call::extras::Extras;
use crate::server::oauth::scope::Scopes;

const VERSIONS: &[ProtocolVersion] = &[
    ProtocolVersion::V_2025_03_26,
    ProtocolVersion::V_2025_06_18,
    ProtocolVersion::V_2025_11_25,
    ProtocolVersion::V_2026_07_28,
];

#[derive(Clone)]
pub struct Handler {
    dispatcher: Arc<Dispatcher>,
    /// The caller on stdio. Over HTTP, each request brings its own.
    local: Option<Arc<Exchange>>,
    extras: Arc<Extras>,
    /// Joined once, since rmcp asks for them with every request.
    instructions: Arc<str>,
}

impl Handler {
    pub fn new(dispatcher: Arc<Dispatcher>, extras: Extras, local: Option<Arc<Exchange>>) -> Self {
        Self { instructions: extras.instructions.join("\n").into(), extras: Arc::new(extras), dispatcher, local }
    }

    fn tasks<'a>(&'a self, exchange: &'a Exchange, context: &'a RequestContext<RoleServer>) -> Tasks<'a> {
        Tasks { dispatcher: &self.dispatcher, job_finders: &self.extras.job_finders, exchange, context }
    }

    fn scopes(&self, context: &RequestContext<RoleServer>) -> Result<Scopes, ErrorData> {
        Ok(self.exchange(context)?.caller.scopes)
    }

    fn exchange(&self, context: &RequestContext<RoleServer>) -> Result<Arc<Exchange>, ErrorData> {
        let sent = || context.extensions.get::<Parts>()?.extensions.get::<Arc<Exchange>>().cloned();
        self.local.clone().or_else(sent).ok_or_else(|| ErrorData::internal_error("The request has no caller.", None))
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let capabilities =
            ServerCapabilities::builder().enable_prompts().enable_resources().enable_tools().enable_tasks();
        ServerConfig::new(capabilities.build())
            .with_instructions(&*self.instructions)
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
        let tools = self.dispatcher.tools.list(self.scopes(&context)?).await;
        let with_output_schema = context.protocol_version() != Some(ProtocolVersion::V_2025_03_26);
        typed(tools.iter().map(|tool| tool.definition(with_output_schema)).collect())
            .map(ListToolsResult::with_all_items)
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        typed(prompts::definitions(&self.extras.prompts, self.scopes(&context)?)).map(ListPromptsResult::with_all_items)
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        let text = prompts::text(&self.extras.prompts, &request.name, &request.arguments.unwrap_or_default())
            .map_err(|reason| ErrorData::invalid_params(reason, None))?;
        Ok(GetPromptResult::new(typed(json!([{ "role": "user", "content": { "type": "text", "text": text } }]))?)
            .into())
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        typed(resources::definitions(&self.extras.resources, self.scopes(&context)?, false))
            .map(ListResourcesResult::with_all_items)
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        typed(resources::definitions(&self.extras.resources, self.scopes(&context)?, true))
            .map(ListResourceTemplatesResult::with_all_items)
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
            resources::call_for(&self.extras.resources, &request.uri).map_err(|reason| missing(&reason))?;
        let reply = self
            .exchange(&context)?
            .call(&self.dispatcher, tool, arguments, Trail::Record)
            .await
            .map_err(|refusal| ErrorData::invalid_request(refusal.error().message, None))?;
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
        let tasks = self.tasks(&exchange, &context);
        tokio::select! {
            biased;
            response = tasks.call_tool(request) => response,
            never = report_progress(&context) => match never {},
        }
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        context: RequestContext<RoleServer>,
    ) -> Result<GetTaskResult, ErrorData> {
        let exchange = self.exchange(&context)?;
        self.tasks(&exchange, &context).get(&request.task_id).await
    }

    async fn update_task(
        &self,
        request: UpdateTaskParams,
        context: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        let exchange = self.exchange(&context)?;
        self.tasks(&exchange, &context).update(&request.task_id).await
    }

    async fn cancel_task(
        &self,
        request: CancelTaskParams,
        context: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        let exchange = self.exchange(&context)?;
        self.tasks(&exchange, &context).cancel(&request.task_id).await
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
            // A client that has gone needs no progress.
            let _ = context.peer.notify_progress(progress).await;
        }
    }
    std::future::pending().await
}
