//! Having a server grade a job, and copying its results into the local one.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_eval::{Batch, Record, Row, State};
use flashpan_host::{detached, http_client, last_lines, scaled_timeout};
use flashpan_server::JobLine;
use flashpan_server::text::json_line;
use ureq::SendBody;

use crate::remote::{Refused, accepted, key_for};

/// How long a server that was working may be away.
const ABSENCE_SECONDS: u32 = 120;

#[derive(Clone)]
pub struct Server {
    url: String,
    authorization: String,
}

impl Server {
    pub fn new(url: &str) -> Result<Server> {
        Ok(Server {
            url: url.trim_end_matches('/').into(),
            authorization: format!("Bearer {}", key_for(url)?),
        })
    }

    pub async fn grade(self, batch: Arc<Batch>) -> Result<()> {
        detached(move || {
            let job = self.submit(&batch)?;
            eprintln!(
                "flashpan: job {} on {}; if this command stops, the job goes on",
                last_lines(job.id.as_bytes(), 1),
                self.url
            );
            let (address, mut heard) = (format!("{}/jobs/{}", self.url, job.id), Instant::now());
            let job = loop {
                match self.follow(&address, &batch, &mut heard) {
                    Ok(job) if job.state != State::Running => break job,
                    Err(error)
                        if error
                            .downcast_ref()
                            .is_some_and(|Refused(status, _)| status.is_client_error()) =>
                    {
                        return Err(error);
                    }
                    Err(error) if heard.elapsed() > scaled_timeout(ABSENCE_SECONDS) => {
                        return Err(
                            error.context("the server has gone; the same command resumes when it is back")
                        );
                    }
                    _ => std::thread::sleep(Duration::from_millis(500)),
                }
            };
            if job.state != State::Done {
                batch.delete()?;
                let how = job.error.map_or("was cancelled".into(), |error| format!("failed: {}", last_lines(error.as_bytes(), 20)));
                bail!("the job {how}; what it had graded is at {address}/results, and this command starts afresh");
            }
            let progress = batch.record().progress;
            ensure!(
                progress.done == progress.samples,
                "the server sent too few results; run this again with --restart"
            );
            // If this fails, the server removes it in time.
            let _ = http_client().delete(&address).header("authorization", &self.authorization).call();
            batch.end(State::Done, None)
        })
        .await
    }

    /// The local job's id is the idempotency key, so sending it again finds the same job.
    fn submit(&self, batch: &Batch) -> Result<Record> {
        let ((mut reader, writer), store) = (io::pipe()?, batch.store()?);
        let first = json_line(&JobLine::Options(&batch.order.options));
        let (answer, written) = std::thread::scope(|scope| {
            let writing = scope.spawn(move || {
                let mut writer = BufWriter::new(writer);
                writer.write_all(first.as_bytes())?;
                store.export(writer)
            });
            let request =
                http_client().post(format!("{}/jobs", self.url)).header("authorization", &self.authorization);
            let request =
                request.header("idempotency-key", batch.record().id).content_type("application/x-ndjson");
            let answer = request.send(SendBody::from_reader(&mut reader));
            drop(reader);
            (answer, writing.join())
        });
        let answer = answer
            .with_context(|| format!("no answer from {}; start the server, or correct the URL", self.url))?;
        let body = accepted(answer).map_err(|error| name_sample(error, batch))?;
        written.map_err(|_| anyhow!("sending the job failed"))??;
        serde_json::from_reader(body).with_context(|| format!("{} is no Flashpan server", self.url))
    }

    fn follow(&self, address: &str, batch: &Batch, heard: &mut Instant) -> Result<Record> {
        let get = |url: String, kind| {
            accepted(
                http_client()
                    .get(url)
                    .header("authorization", &self.authorization)
                    .header("accept", kind)
                    .call()?,
            )
        };
        let from =
            batch.store()?.pending(0)?.first().map_or(batch.record().progress.samples, |sample| sample.index);
        let mut lines = BufReader::with_capacity(
            256 << 10,
            get(format!("{address}/results?from={from}"), "application/x-ndjson")?,
        );
        let (mut line, mut fresh) = (String::new(), Vec::new());
        while (lines.read_line(&mut line), *heard = Instant::now()).0? > 0 {
            let row = Row::parse(&std::mem::take(&mut line))?;
            fresh.push((row.need("sample_index")?, row));
            if !lines.buffer().contains(&b'\n') {
                batch.add(&std::mem::take(&mut fresh))?;
            }
        }
        Ok(serde_json::from_reader(get(address.into(), "application/json")?)?)
    }
}

/// The server counts the lines that it was sent, which are not those of the user's file.
fn name_sample(error: anyhow::Error, batch: &Batch) -> anyhow::Error {
    let named = || {
        let Refused(_, text) = error.downcast_ref()?;
        let (line, fault) = text.strip_prefix(": line ")?.split_once(": ")?;
        let number =
            line.parse::<u64>().ok()?.checked_sub(1 + batch.store().ok()?.problems_attempted().ok()?)?;
        Some(anyhow!("the server refuses sample {number} of the samples' file, counting from 1: {fault}"))
    };
    named().unwrap_or(error)
}
