//! Running the program on the server that `FLASHPAN_URL` names.

use anyhow::{Result, bail};
use flashpan_client::ApiClient;
use flashpan_host::last_lines;
use flashpan_protocol::Stream;
use flashpan_server::wire::{ExecuteRequest, ExecuteResult, StreamEvent};

use crate::console::printer::Printer;
use crate::console::stdin;

/// Runs `request` on the server at `url`. With a `printer`, the output is also printed as it arrives.
pub async fn run(url: &str, mut request: ExecuteRequest, printer: Option<&Printer>) -> Result<ExecuteResult> {
    let client = ApiClient::new(url)?;
    request.stdin = Some(stdin::read_to_string().await?);
    let mut events = client.execute(&request).await?;
    loop {
        let (stream, chunk) = match events.next().await? {
            StreamEvent::Stdout(chunk) => (Stream::Main, chunk),
            StreamEvent::Stderr(chunk) => (Stream::Stderr, chunk),
            StreamEvent::Result(result) => return Ok(*result),
            StreamEvent::Error(error) => bail!(last_lines(error.message.as_bytes(), 20)),
        };
        if let Some(printer) = printer {
            printer.print(stream, chunk.into_bytes()?);
        }
    }
}
