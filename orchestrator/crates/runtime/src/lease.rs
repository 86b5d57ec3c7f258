//! One caller's use of a sandbox: the policy is put in place, the program runs, and the run is recorded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use flashpan_backend::Sandbox;
use flashpan_egress::{Judge, ProxySession};
use flashpan_host::{scaled_timeout, sized};
use flashpan_protocol::{Reply, Request, Stream, network};
use flashpan_types::policy::{Network, RunSpec};
use tokio::time::timeout;

use super::receipt::Receipt;
use super::run::{Executed, Execution};
use super::scrub::{Lines, Scrubber};
use super::shares::Shares;
use super::{Engine, Error, Input, Outcome, Output, Place, Services, Status, Trace, trace};

/// Most clients carry their own list of authorities, and each has a variable that names another.
pub(super) const TRUST: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", network::TRUSTED),
    ("REQUESTS_CA_BUNDLE", network::TRUSTED),
    ("PIP_CERT", network::TRUSTED),
    ("NODE_EXTRA_CA_CERTS", network::AUTHORITY),
];

/// A sandbox for one caller. Dropping it cancels the run, if any, and destroys the sandbox.
#[derive(Debug)]
pub struct Lease {
    pub(super) receipt: Receipt,
    pub(super) sandbox: Sandbox,
    pub(super) shares: Shares,
    pub(super) engine: Arc<Engine>,
    pub(super) queue_time: Duration,
    pub(super) admitted: Instant,
    pub(super) place: Option<Place>,
    pub(super) has_run: bool,
}

impl Lease {
    /// Of the run, and of its receipt.
    pub fn id(&self) -> &str {
        &self.receipt.subject.id
    }

    /// The lease is only borrowed so that the caller can answer before the teardown begins.
    pub async fn run(&mut self, input: Input, output: Output<'_>) -> Result<Outcome, Error> {
        let _place = self.place.take();
        if std::mem::replace(&mut self.has_run, true) {
            return Err(Error::Broken(anyhow!("a sandbox serves one run")));
        }
        let (outcome, network_bytes) = self.try_run(input, output).await.map_err(|error| {
            let error = Error::sort(error, &self.receipt.subject.job, |error| self.sandbox.explain(error));
            self.receipt.abandon(error.code());
            error
        })?;
        self.receipt.conclude(&outcome, network_bytes).map_err(Error::Unrecorded)?;
        Ok(outcome)
    }

    async fn try_run(&mut self, input: Input, output: Output<'_>) -> Result<(Outcome, u64)> {
        let (job, tier) = (Arc::clone(&self.receipt.subject.job), self.sandbox.tier());
        let session = if job.policy.has_network() { Some(self.connect(&job).await?) } else { None };
        let mut shares = std::mem::take(&mut self.shares);
        let copying = scaled_timeout(60 + job.limits.disk_mib / 8);
        timeout(copying, shares.send(self.sandbox.agent.opener(), &job))
            .await
            .context("copying the shares in")??;

        let env = if job.policy.network.secrets.is_empty() { Vec::new() } else { TRUST.into() };
        let execution = Execution {
            sandbox: &self.sandbox,
            job: &job,
            env,
            restrictions: shares.restrictions(&job, tier),
        };
        let (scrubber, mut held) = (Scrubber(&job.policy), [Lines::default(), Lines::default()]);
        let mut pass_on = |stream, bytes: Vec<u8>| {
            if !bytes.is_empty() {
                self.receipt.output.add(stream, &bytes);
                output(stream, bytes);
            }
        };
        let mut scrub = |stream, bytes| {
            pass_on(stream, held[usize::from(stream == Stream::Stderr)].push(scrubber, bytes))
        };
        let prepare = async {
            // The request goes to the agent first.
            tokio::task::yield_now().await;
            self.engine.services.log.is_enabled().then(|| self.receipt.subject.prepare());
            Ok(())
        };
        let (executed, ()) = tokio::try_join!(execution.run(input, &mut scrub), prepare)?;
        let Executed { mut ended, started, mut compilation, files, truncated } = executed;
        compilation.iter_mut().for_each(|compiled| scrubber.clean_text(&mut compiled.output));
        for (stream, lines) in [Stream::Main, Stream::Stderr].into_iter().zip(held) {
            pass_on(stream, lines.finish(scrubber));
        }

        let (mut denials, network_bytes) =
            if let Some(session) = session { session.finish().await } else { Default::default() };
        ended.observations.iter_mut().for_each(|seen| scrubber.clean_text(&mut seen.target));
        ended.observations.iter().filter_map(trace::denial).for_each(|denial| denial.add_to(&mut denials));
        // Nothing that a failed compiler left is the program's work.
        if ended.status != Status::CompileError {
            let writing = timeout(copying, shares.write_back(self.sandbox.agent.opener(), &job));
            denials.extend(writing.await.context("writing the shares back")??);
        }
        denials.iter_mut().for_each(|denial| scrubber.clean_text(&mut denial.target));
        let size = files.iter().map(|(_, content)| content.len()).sum();
        let files = files.into_iter().map(|(path, content)| {
            let mut path = path.as_str().to_owned();
            scrubber.clean_text(&mut path);
            (path, scrubber.clean_file(content))
        });
        let outcome = Outcome {
            id: self.receipt.subject.id.clone(),
            status: ended.status,
            compilation,
            truncated,
            files: sized(size, || files.collect()),
            denials,
            trace: job.policy.trace.then(|| Trace::new(ended.observations, ended.exit.unreported)),
            exit: ended.exit,
            tier,
            enforced: self.receipt.subject.enforced.all(),
            queue_time: self.queue_time,
            start_time: started - self.admitted,
        };
        Ok((outcome, network_bytes))
    }

    async fn connect(&mut self, job: &RunSpec) -> Result<ProxySession> {
        connect(&mut self.sandbox, &self.receipt.subject.id, &job.policy.network, &self.engine.services).await
    }
}

/// Leads the sandbox's traffic through the proxy, for as long as the session lives.
pub(super) async fn connect(
    sandbox: &mut Sandbox,
    id: &str,
    network: &Network,
    services: &Services,
) -> Result<ProxySession> {
    let judge = Judge::new(id, network.clone(), services.log.clone());
    let session = ProxySession::start(sandbox.open_gateway().await?, judge, &services.tls)?;
    point_at_proxy(sandbox, network, services).await.map(|()| session)
}

pub(super) async fn point_at_proxy(sandbox: &Sandbox, network: &Network, services: &Services) -> Result<()> {
    let authority = (!network.secrets.is_empty()).then(|| services.tls.authority()).transpose()?;
    let mut channel = sandbox.agent.open(Request::UseProxy { authority });
    timeout(scaled_timeout(30), channel.expect(&Reply::Done)).await.context("setting up the network")?
}
