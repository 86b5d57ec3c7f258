//! Running one program on the server, through `POST /execute`.

use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::ApiClient;
use crate::error::{ApiFamily, ClientError, Result};
use crate::response::{BodyLine, BodyLines, MAX_RESULT_BYTES};

/// `RunEvents` is the stream of a run's output, which ends with its result. Dropping it cancels the run.
#[derive(Debug)]
pub struct RunEvents {
    lines: BodyLines,
    bytes_left: usize,
    server_url: String,
}

impl ApiClient {
    /// Starts a run, and returns the stream of its events.
    pub async fn execute(&self, request: &impl Serialize) -> Result<RunEvents> {
        const CURE: &str = "start the server, correct FLASHPAN_URL, or unset it to run here";
        let body = self
            .request(ApiFamily::Native, Method::POST, "/execute")
            .header("accept", "application/x-ndjson")
            .json(request)
            .send()
            .await
            .map_err(|error| error.while_submitting(self.url(), CURE))?;
        Ok(RunEvents {
            lines: BodyLines::new(body, MAX_RESULT_BYTES),
            bytes_left: MAX_RESULT_BYTES,
            server_url: self.url().into(),
        })
    }
}

impl RunEvents {
    /// Returns the next event. The end of the stream is an error, since a reader stops at the result.
    pub async fn next<Event: DeserializeOwned>(&mut self) -> Result<Event> {
        let Ok(Some(BodyLine::Complete(line) | BodyLine::Unterminated(line))) = self.lines.next().await
        else {
            return Err(ClientError::NoResult);
        };
        self.bytes_left = self.bytes_left.checked_sub(line.len()).ok_or(ClientError::NoResult)?;
        serde_json::from_slice(&line)
            .map_err(|source| ClientError::NotFlashpan { url: self.server_url.clone(), source })
    }
}
