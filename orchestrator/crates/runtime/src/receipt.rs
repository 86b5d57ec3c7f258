//! The audit log's record of one run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_audit::Log;
use flashpan_backend::Sandbox;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_protocol::Stream;
use flashpan_types::OwnerId;
use flashpan_types::policy::{Control, RunSpec, Tier};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::outcome::{HostReport, Outcome};

/// The controls that hold for a run, by who holds it to them.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Enforced {
    host: Vec<&'static str>,
    /// A program that took over its guest's kernel could lift these.
    guest: Vec<&'static str>,
}

impl Enforced {
    pub fn new(sandbox: &Sandbox, job: &RunSpec) -> Enforced {
        let (mut host, tier) = (sandbox.enforced(), sandbox.tier());
        host.extend((tier != Tier::None && !job.policy.has_network()).then_some("no_network"));
        let mut guest = if tier == Tier::Vm { vec!["seccomp", "no_new_privs"] } else { Vec::new() };
        for control in job.policy.controls() {
            // What is read-only in a microVM is a copy, which the host never takes back.
            let is_guests = tier == Tier::Vm && !matches!(control, Control::Proxy | Control::ReadOnlyShares);
            if is_guests { &mut guest } else { &mut host }.push(control.names().0);
        }
        Enforced { host, guest }
    }

    pub(super) fn add_cell(&mut self, tier: Tier) {
        if tier == Tier::Vm { &mut self.guest } else { &mut self.host }.push("cell");
    }

    /// A long-lived sandbox that has root can gain privileges, and a container's agent watches its memory.
    pub(super) fn for_resident(mut self, tier: Tier, has_root: bool) -> Enforced {
        for controls in [&mut self.host, &mut self.guest] {
            controls.retain(|control| !(has_root && *control == "no_new_privs"));
        }
        self.host
            .extend(Some("memory_watchdog").filter(|name| tier != Tier::Vm && !self.host.contains(name)));
        self
    }

    pub fn all(&self) -> Vec<&'static str> {
        [&self.host[..], &self.guest].concat()
    }
}

/// A run that has been admitted. Dropped unfinished, it is recorded as cancelled.
#[derive(Debug)]
pub struct Receipt {
    pub subject: Subject,
    /// `None` once it has been written, or if there is no log.
    log: Option<Log>,
    is_counted: bool,
    pub output: Digests,
    /// How it was judged, if it was.
    pub judgement: Option<Value>,
}

/// What is known of a run from its start.
#[derive(Debug)]
pub struct Subject {
    pub id: String,
    pub enforced: Enforced,
    pub job: Arc<RunSpec>,
    key: OwnerId,
    tier: Tier,
    platform: Arc<[Value; 2]>,
    fields: Option<Value>,
}

/// Of the output as the caller gets it.
#[derive(Debug, Default)]
pub struct Digests([Sha256; 2]);

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn digests<'a>(files: impl Iterator<Item = (&'a str, &'a Vec<u8>)>) -> String {
    flashpan_audit::digest(
        files
            .map(|(path, content)| format!("{}  {path}\n", flashpan_audit::digest(content)))
            .collect::<String>(),
    )
}

impl Digests {
    pub fn add(&mut self, stream: Stream, bytes: &[u8]) {
        self.0[usize::from(stream == Stream::Stderr)].update(bytes);
    }
}

impl Subject {
    /// Call it while the program runs, and the caller does not wait for it afterwards.
    pub fn prepare(&mut self) {
        self.fields = Some(self.describe());
    }

    fn describe(&self) -> Value {
        let (job, limits, [image, kernel]) = (&self.job, &self.job.limits, &*self.platform);
        let given = job.files().iter().filter(|(path, _)| **path != job.file);
        json!({
            "id": self.id, "key": self.key, "tier": self.tier, "image": image, "kernel": kernel,
            "language": job.language.name, "code_sha256": flashpan_audit::digest(job.code()),
            "files_sha256": digests(given.map(|(path, content)| (path.as_str(), content))),
            "policy": job.policy, "enforced": self.enforced,
            "limits": {
                "timeout_ms": milliseconds(limits.timeout), "cpu_time_ms": milliseconds(limits.cpu_time),
                "cpu_ms_per_second": milliseconds(Duration::from_secs_f64(limits.cpus)),
                "memory_mib": limits.memory_mib, "disk_mib": limits.disk_mib, "processes": limits.processes,
                "stack_mib": limits.stack_mib, "output_bytes": limits.output_bytes,
                "compile": job.compile.as_ref().map(|own| json!({"timeout_ms": milliseconds(own.timeout), "memory_mib": own.memory_mib})),
            },
        })
    }
}

impl Receipt {
    pub(super) fn new(
        log: &Log,
        key: &OwnerId,
        sandbox: &Sandbox,
        platform: Arc<[Value; 2]>,
        job: Arc<RunSpec>,
    ) -> Receipt {
        let (id, enforced, tier) = (flashpan_audit::new_id(), Enforced::new(sandbox, &job), sandbox.tier());
        let subject = Subject { id, enforced, job, key: key.clone(), tier, platform, fields: None };
        Receipt {
            subject,
            log: log.is_enabled().then(|| log.clone()),
            is_counted: false,
            output: Digests::default(),
            judgement: None,
        }
    }

    /// Says whether this receipt is still to be written to an audit log.
    pub(crate) fn is_recorded(&self) -> bool {
        self.log.is_some()
    }

    /// Returns the host's part of the run's outcome, with no denials yet.
    pub(crate) fn host_report(&self, queue_time: Duration, admitted: Instant) -> HostReport {
        HostReport {
            id: self.subject.id.clone(),
            tier: self.subject.tier,
            enforced: self.subject.enforced.all(),
            queue_time,
            admitted,
            network_denials: Vec::new(),
            share_denials: Vec::new(),
        }
    }

    pub fn conclude(&mut self, outcome: &Outcome, network_bytes: u64) -> Result<()> {
        self.count(json!(outcome.status).as_str().unwrap_or_default());
        let tier = labels([("tier", &outcome.tier)]);
        for (times, time) in [
            (&METRICS.queue_time, outcome.queue_time),
            (&METRICS.start_time, outcome.start_time),
            (&METRICS.run_time, outcome.exit.wall),
        ] {
            times.get_or_create(&tier).observe(time.as_secs_f64());
        }
        // The proxy counts its own.
        for denial in
            outcome.denials.iter().filter(|denial| matches!(&*denial.kind, "exec" | "spawn" | "share"))
        {
            METRICS.denials.get_or_create(&labels([("kind", &denial.kind)])).inc();
        }
        let Some(log) = &self.log else { return Ok(()) };
        let trace = outcome.trace.as_ref().map(serde_json::to_vec).transpose()?;
        trace.as_ref().map(|trace| log.store_trace(&self.subject.id, trace)).transpose()?;
        let (exit_code, signal) = outcome.exit.ending.parts();
        self.write(json!({
            "status": outcome.status, "exit_code": exit_code, "signal": signal, "truncated": outcome.truncated,
            "denials": outcome.denials.len(), "network_bytes": network_bytes,
            "wall_ms": milliseconds(outcome.exit.wall), "cpu_ms": milliseconds(outcome.exit.cpu),
            "peak_memory_bytes": outcome.exit.peak_memory_bytes,
            "files_sha256": digests(outcome.files.iter().map(|(path, content)| (path.as_str(), content))),
            "trace_sha256": trace.map(flashpan_audit::digest),
        }))
    }

    /// For a run that has no verdict.
    pub fn abandon(&mut self, status: &str) {
        self.count(status);
        if let Err(error) = self.write(json!({"status": status})) {
            tracing::error!("{error:#}");
        }
    }

    fn count(&mut self, status: &str) {
        if !std::mem::replace(&mut self.is_counted, true) {
            let Subject { tier, key, .. } = &self.subject;
            METRICS.runs.get_or_create(&labels([("tier", tier), ("status", &status), ("key", key)])).inc();
        }
    }

    fn write(&mut self, mut outcome: Value) -> Result<()> {
        let Some(log) = self.log.take() else { return Ok(()) };
        let [stdout, stderr] =
            std::mem::take(&mut self.output.0).map(|hash| json!(hex::encode(hash.finalize())));
        (outcome["stdout_sha256"], outcome["stderr_sha256"]) = (stdout, stderr);
        let mut fields = self.subject.fields.take().unwrap_or_else(|| self.subject.describe());
        if let Some(judgement) = self.judgement.take() {
            fields["judgement"] = judgement;
        }
        fields["outcome"] = outcome;
        log.append("run", fields)
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.abandon("cancelled");
    }
}
