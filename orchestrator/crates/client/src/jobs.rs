//! Having the server grade a job, through the `/jobs` routes.

use std::io;

use futures_util::Stream;
use reqwest::Method;
use serde::de::DeserializeOwned;

use crate::client::{ApiClient, streamed_body};
use crate::error::{ApiFamily, ClientError, Result};
use crate::response::{BodyLine, BodyLines, MAX_MESSAGE_BYTES, MAX_RESULT_BYTES, ResponseBody};

const JSON_LINES: &str = "application/x-ndjson";

/// A `RemoteJob` is a job on a server.
#[derive(Debug)]
pub struct RemoteJob {
    client: ApiClient,
    path: String,
}

/// `JobResults` is the stream of a job's results, in the order of its samples.
#[derive(Debug)]
pub struct JobResults(BodyLines);

impl ApiClient {
    /// Sends a job as JSON Lines, and returns the server's record of it. Sending the same `idempotency_key`
    /// again finds the same job.
    pub async fn submit_job<Record: DeserializeOwned>(
        &self,
        idempotency_key: &str,
        lines: impl Stream<Item = io::Result<Vec<u8>>> + Send + Sync + 'static,
    ) -> Result<Record> {
        let body = self
            .request(ApiFamily::Native, Method::POST, "/jobs")
            .header("idempotency-key", idempotency_key)
            .body(JSON_LINES, streamed_body(lines))
            .send()
            .await
            .map_err(|error| error.while_submitting(self.url(), "start the server, or correct the URL"))?;
        self.read_job_record(body).await
    }

    /// Returns a handle to the job with this id, without asking the server.
    pub fn job(&self, id: &str) -> RemoteJob {
        RemoteJob { client: self.clone(), path: format!("/jobs/{id}") }
    }

    async fn read_job_record<Record: DeserializeOwned>(&self, body: ResponseBody) -> Result<Record> {
        serde_json::from_slice(&body.read_to_end(MAX_MESSAGE_BYTES).await?)
            .map_err(|source| ClientError::NotFlashpan { url: self.url().into(), source })
    }
}

impl RemoteJob {
    /// Returns the URL at which the server keeps the job's results.
    pub fn results_url(&self) -> String {
        format!("{}{}/results", self.client.url(), self.path)
    }

    /// Returns the server's record of the job.
    pub async fn record<Record: DeserializeOwned>(&self) -> Result<Record> {
        let request = self.client.request(ApiFamily::Native, Method::GET, &self.path);
        self.client.read_job_record(request.header("accept", "application/json").send().await?).await
    }

    /// Follows the results from the sample with index `first_sample` on, as they are graded.
    pub async fn results(&self, first_sample: u64) -> Result<JobResults> {
        let path = format!("{}/results?from={first_sample}", self.path);
        let request = self.client.request(ApiFamily::Native, Method::GET, &path);
        let body = request.header("accept", JSON_LINES).send().await?;
        Ok(JobResults(BodyLines::new(body, MAX_RESULT_BYTES)))
    }

    /// Deletes the job and its results from the server.
    pub async fn delete(&self) -> Result<()> {
        self.client.request(ApiFamily::Native, Method::DELETE, &self.path).send().await?;
        Ok(())
    }
}

impl JobResults {
    /// Returns the next result as a line of JSON, or `None` when the server ends the stream.
    pub async fn next(&mut self) -> Result<Option<String>> {
        match self.0.next().await? {
            Some(BodyLine::Complete(line) | BodyLine::Unterminated(line)) => {
                String::from_utf8(line).map(Some).map_err(|_| ClientError::Malformed)
            }
            Some(BodyLine::TooLong) => Err(ClientError::Malformed),
            None => Ok(None),
        }
    }
}
