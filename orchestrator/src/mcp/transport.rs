//! Carrying MCP's messages between the standard streams and `rmcp`, a message a line.
//!
//! This stands in for the transport that `rmcp` has, for three reasons: the requests in progress are bounded, a
//! client that stops reading holds up no interrupt, and characters at which some clients split lines are escaped.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_protocol::Stream;
use flashpan_server::text::json_line;
use rmcp::model::{ClientJsonRpcMessage, JsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;
use tokio::sync::mpsc;

use super::open_requests::{InputAction, OpenRequests};
use crate::console::printer::{BoundedPrinter, Neutralise, exit_code_of_write};

const MAX_LINE_BYTES: usize = 16 << 20;

/// The last answers get this long to be read, since a client that reads nothing must not keep the sandbox alive.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves one client until it closes either stream. Calls in progress are cancelled then, or if this is dropped.
pub async fn serve_stdio(handler: impl ServerHandler) -> Result<()> {
    let (to_service, incoming) = mpsc::channel(1);
    let (outgoing, mut from_service) = mpsc::channel(1);
    // Unlike `serve`, this also answers a client that skips the handshake.
    let service = rmcp::service::serve_directly(handler, ChannelTransport { incoming, outgoing }, None);

    let (printer, mut printer_done) = BoundedPrinter::start(Neutralise::Never);
    let mut lines = read_lines();
    let mut requests = OpenRequests::default();
    loop {
        let output = tokio::select! {
            line = lines.recv(), if requests.accepts_input() => {
                let Some(line) = line else { break };
                match admit(&mut requests, line.context("reading the input")?) {
                    InputAction::Forward(message) => {
                        to_service.send(*message).await.ok().context("the MCP service has stopped")?;
                        continue;
                    }
                    InputAction::Refuse(response) => json_line(&response),
                    InputAction::Ignore => continue,
                }
            }
            message = from_service.recv() => {
                let message = message.context("the MCP service has stopped")?;
                if let Some(id) = answered_request(&message) {
                    requests.close(id);
                }
                json_line(&message)
            }
            failed_write = &mut printer_done => return exit_code_of_write(failed_write?).map(drop),
        };
        printer.print(Stream::Main, output.into_bytes()).await;
    }
    drop(service);
    drop(printer);
    let _ = tokio::time::timeout(FLUSH_TIMEOUT, printer_done).await;
    Ok(())
}

fn admit(requests: &mut OpenRequests, line: InputLine) -> InputAction {
    match line {
        InputLine::Read(line) => requests.admit(&line),
        InputLine::TooLong => {
            let error = ErrorData::invalid_request("the message exceeds 16 MiB; send less at once", None);
            InputAction::refuse(&Value::Null, error)
        }
    }
}

fn answered_request(message: &ServerJsonRpcMessage) -> Option<&RequestId> {
    match message {
        JsonRpcMessage::Response(response) => Some(&response.id),
        JsonRpcMessage::Error(error) => error.id.as_ref(),
        JsonRpcMessage::Request(_) | JsonRpcMessage::Notification(_) => None,
    }
}

/// A `ChannelTransport` is the end of the two channels that `rmcp` holds.
struct ChannelTransport {
    incoming: mpsc::Receiver<ClientJsonRpcMessage>,
    outgoing: mpsc::Sender<ServerJsonRpcMessage>,
}

impl Transport<RoleServer> for ChannelTransport {
    type Error = std::convert::Infallible;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send + 'static {
        let outgoing = self.outgoing.clone();
        async move {
            // Once `serve_stdio` has returned, the answers of the calls that it cancelled are dropped here.
            let _ = outgoing.send(message).await;
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }
}

enum InputLine {
    Read(Vec<u8>),
    /// A line of over [`MAX_LINE_BYTES`], which was skipped.
    TooLong,
}

/// Reads standard input on a plain thread, which the runtime need not wait for.
fn read_lines() -> mpsc::Receiver<io::Result<InputLine>> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut stdin = io::stdin().lock();
        loop {
            let mut line = Vec::new();
            let result = match stdin.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line) {
                Ok(0) => return,
                Ok(MAX_LINE_BYTES) if !line.ends_with(b"\n") => {
                    stdin.skip_until(b'\n').map(|_| InputLine::TooLong)
                }
                Ok(_) => Ok(InputLine::Read(line)),
                Err(error) => Err(error),
            };
            if sender.blocking_send(result).is_err() {
                return;
            }
        }
    });
    lines
}
