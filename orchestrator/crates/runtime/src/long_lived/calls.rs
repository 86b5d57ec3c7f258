//! Asking things of a running sandbox's agent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{Channel, Event, Opener};
use flashpan_egress::Judge;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_protocol::resident::{Ask, MAX_COMMANDS, MAX_LABEL, Spawn, Tell, Wiring};
use flashpan_protocol::{Ending, Reply, Request};
use flashpan_types::policy::{Denial, InvalidRequest, Rule, RunSpec, check_command};
use serde_json::json;
use tokio::time::timeout;

use super::LongLivedSandbox;
use super::base::Base;
use super::body::Body;
use crate::Error;
use crate::proxy::TRUST_VARIABLES;

/// The way to the agent, and to the proxy's record of it.
#[derive(Debug, Clone)]
pub struct Line {
    opener: Opener,
    judge: Option<Arc<Judge>>,
    job: Arc<RunSpec>,
}

/// `None` once the agent is done. It waits only so long.
pub async fn next_tell(channel: &mut Channel) -> Result<Option<Tell>> {
    match timeout(scaled_timeout(120), channel.next())
        .await
        .context("the sandbox did not answer in time")??
    {
        Event::Reply(Reply::Resident(tell)) => Ok(Some(tell)),
        Event::Reply(Reply::Done | Reply::Started) => Ok(None),
        _ => bail!("the agent answered out of turn"),
    }
}

impl Line {
    pub(super) fn to(body: &Body) -> Line {
        Line { opener: body.sandbox.agent.opener(), judge: body.uplink.judge(), job: Arc::clone(&body.job) }
    }

    pub fn is_connected(&self) -> bool {
        self.opener.is_connected()
    }

    pub(super) fn sever(&self, why: &str) {
        self.opener.sever(why);
    }

    pub fn open(&self, ask: Ask) -> Channel {
        self.opener.open(Request::Resident(ask))
    }

    /// Returns once the agent has answered `Done` or `Started`.
    pub async fn ask(&self, ask: Ask) -> Result<Channel> {
        let mut channel = self.open(ask);
        ensure!(next_tell(&mut channel).await?.is_none(), "the agent answered out of turn");
        Ok(channel)
    }

    pub async fn tell(&self, ask: Ask) -> Result<Tell> {
        next_tell(&mut self.open(ask)).await?.context("the agent did not answer")
    }

    /// Each with its label.
    pub async fn commands(&self) -> Result<Vec<(u32, String)>> {
        let (mut channel, mut found) = (self.open(Ask::Commands), Vec::new());
        while let Some(Tell::Running { pid, label }) = next_tell(&mut channel).await? {
            ensure!(
                found.len() < MAX_COMMANDS && label.len() <= MAX_LABEL,
                "the agent sent more than it may"
            );
            found.push((pid, label));
        }
        Ok(found)
    }

    /// Returns when the command has taken it all.
    pub async fn feed(&self, pid: u32, bytes: &[u8]) -> Result<()> {
        let mut channel = self.open(Ask::Feed { pid });
        channel.send(bytes).await?;
        channel.input().end();
        channel.expect(&Reply::Done).await
    }
}

impl LongLivedSandbox {
    /// Adds the sandbox's own variables under the command's, and records it.
    pub fn spawn(&self, line: &Line, mut spawn: Spawn) -> Result<Channel, Error> {
        let mut env = BTreeMap::new();
        if !line.job.policy.network.secrets.is_empty() {
            env.extend(TRUST_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())));
        }
        env.extend(
            flashpan_protocol::CPU_COUNTS
                .map(|name| (name.to_owned(), line.job.limits.cpus.ceil().to_string())),
        );
        let record = self.record();
        let own =
            [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &record.id), ("E2B_TEMPLATE_ID", &record.template)];
        env.extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
        env.extend(record.plan.env.clone().into_iter().chain(spawn.env));
        drop(record);
        check_command(&spawn.argv, &env)?;
        spawn.env = env;
        self.note(
            "command",
            json!({"command_sha256": flashpan_audit::digest(spawn.argv.join("\0")), "user": spawn.user}),
        )?;
        Ok(line.open(Ask::Spawn(spawn.into())))
    }

    /// With `None`, as many as are remembered.
    pub async fn denials(&self, within: Option<Duration>) -> Vec<Denial> {
        let Some(line) = self.line() else { return Vec::new() };
        let mut denials = match (&line.judge, within) {
            (Some(judge), Some(time)) => judge.denials_within(time),
            (Some(judge), None) => judge.denials(),
            (None, _) => {
                let asked = timeout(
                    scaled_timeout(2),
                    line.tell(Ask::Lookups { within: within.unwrap_or(Duration::MAX) }),
                )
                .await;
                let Ok(Ok(Tell::Lookups(names))) = asked else { return Vec::new() };
                let denial =
                    |name: &String| Denial::new("dns", last_lines(name.as_bytes(), 1), "not_allowed", "");
                names.iter().take(16).map(denial).collect()
            }
        };
        let cure = match self.tenant().is_ok_and(|owner| {
            owner.rules().is_ok_and(|rules| rules.constraints.could_allow(Some(&Rule::PUBLIC)))
        }) {
            true => "the sandbox's rules do not allow it; add it to `allowOut` or `policy.network.allow`",
            false => {
                "sandboxes have no internet here; start the server with `--allow-internet`, or have its ceiling list the host"
            }
        };
        denials
            .iter_mut()
            .filter(|denial| denial.reason == "not_allowed")
            .for_each(|denial| denial.message = cure.into());
        denials
    }

    /// For the standard error of something that started then, and has failed.
    pub async fn explain_failure(&self, started: Instant) -> String {
        let line = |denial: Denial| {
            format!("flashpan: denied {} {}: {}\n", denial.kind, denial.target, denial.message)
        };
        self.denials(Some(started.elapsed())).await.into_iter().map(line).collect()
    }

    /// Runs the template's start command, and waits until its ready command succeeds.
    pub(super) async fn start_template(&self, base: &Base) -> Result<(), Error> {
        let (Base::InUse(backend, _), Some(line)) = (base, self.line()) else { return Ok(()) };
        let start = |label: &str| {
            let text = backend.image()?.labels.get(label).filter(|text| !text.is_empty())?;
            let argv = ["/bin/bash", "-l", "-c", text].map(String::from).into();
            let (env, user, cwd, lifetime, label) = Default::default();
            Some(self.spawn(
                &line,
                Spawn { argv, env, user, cwd, wiring: Wiring::Pipes { input: false }, lifetime, label },
            ))
        };
        if let Some(mut command) = start("flashpan.start").transpose()? {
            next_tell(&mut command).await.map_err(|error| {
                InvalidRequest::new("template_failed", format!("its start command: {error}"))
            })?;
        }
        // E2B's `wait_for_port` is this command, and few images have `ss`.
        let port = backend.image().and_then(|image| {
            image
                .labels
                .get("flashpan.ready")?
                .strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#)?
                .strip_suffix(r#")" ]"#)?
                .parse()
                .ok()
        });
        let ready = async {
            while let Some(mut command) = start("flashpan.ready").transpose()? {
                if let Some(port) = port
                    && line.ask(Ask::Dial { port }).await.is_ok()
                {
                    break;
                }
                loop {
                    match command.next().await.map_err(Error::Broken)? {
                        Event::Reply(Reply::Resident(Tell::Ended { ending: Ending::Code(0), .. })) => {
                            return Ok(());
                        }
                        Event::Reply(Reply::Resident(Tell::Ended { .. })) => break,
                        _ => {}
                    }
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        };
        let late =
            "the template's ready command did not succeed within 50 s; correct it, or its start command";
        timeout(scaled_timeout(50), ready).await.map_err(|_| InvalidRequest::new("template_failed", late))?
    }
}
