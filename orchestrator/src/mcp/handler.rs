//! The answers to MCP's requests. `rmcp` negotiates the protocol's revision, and calls these.

use std::convert::Infallible;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CustomRequest, CustomResult, ErrorCode, Implementation,
    ListToolsResult, MetaObject, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig, ToolsCapability,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;

use super::tools::{TOOL_DESCRIPTIONS, Tools, is_tool};

/// A call reports progress this often, since some clients give up on one that has been silent for a minute.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

const INSTRUCTIONS: &str = "These tools share one isolated Linux sandbox, whose files, variables and processes \
    last until it is reset or this connection ends. It has only the network access and the user's files that \
    the user granted when starting this server.";

/// An `McpHandler` is an MCP server that has tools and nothing else.
pub struct McpHandler {
    pub tools: Tools,
}

impl ServerHandler for McpHandler {
    fn get_info(&self) -> ServerConfig {
        let mut capabilities = ServerCapabilities::default();
        capabilities.tools = Some(ToolsCapability::default());
        ServerConfig::new(capabilities).with_server_info(server_info()).with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let mut result = ListToolsResult::with_all_items(TOOL_DESCRIPTIONS.clone());
        result.meta = result_metadata(&context);
        Ok(result)
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !is_tool(&call.name) {
            return Err(ErrorData::invalid_params("there is no such tool; tools/list names them", None));
        }
        let mut result = tokio::select! {
            result = self.tools.call(&call.name, call.arguments.unwrap_or_default()) => result,
            never = report_progress(&context) => match never {},
            // Dropping the call stops what it runs. The client is not sent this error.
            () = context.ct.cancelled() => return Err(ErrorData::internal_error("the call was cancelled", None)),
        };
        result.meta = result_metadata(&context);
        Ok(result.into())
    }

    async fn on_custom_request(
        &self,
        _request: CustomRequest,
        _context: RequestContext<RoleServer>,
    ) -> Result<CustomResult, ErrorData> {
        let message = "there is no such method; this server has only tools";
        Err(ErrorData::new(ErrorCode::METHOD_NOT_FOUND, message, None))
    }
}

fn server_info() -> Implementation {
    Implementation::new("flashpan", env!("CARGO_PKG_VERSION"))
}

/// Returns a result's `_meta`. In a revision that has no handshake, each result names the server.
fn result_metadata(context: &RequestContext<RoleServer>) -> Option<MetaObject> {
    if context.protocol_version()?.has_initialize() {
        return None;
    }
    let mut metadata = MetaObject::default();
    metadata.0.insert("io.modelcontextprotocol/serverInfo".into(), json!(server_info()));
    Some(metadata)
}

/// Tells a client that asked for progress how many seconds it has waited, for as long as this is polled.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let mut waited = Duration::ZERO;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        waited += PROGRESS_INTERVAL;
        let progress = ProgressNotificationParam::new(token.clone(), waited.as_secs_f64());
        // This fails only when the call is cancelled or the connection ends, which `call_tool` notices.
        let _ = context.peer.notify_progress(progress).await;
    }
}
