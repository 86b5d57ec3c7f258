//! A run's receipt, which is its record in the audit log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_audit::{AuditLog, InProgress};
use flashpan_backend::{RunPlatform, Sandbox};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_protocol::Stream;
use flashpan_types::OwnerId;
use flashpan_types::policy::{RunSpec, Tier};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::enforced::Enforced;
use crate::outcome::{HostReport, Outcome};
use crate::shares;

/// A `Receipt` is the record of a run that has been admitted. If it is dropped unfinished, the run is recorded as
/// cancelled, and if its process is killed, as lost.
#[derive(Debug)]
pub struct Receipt {
    pub(crate) subject: RunDescription,
    log: AuditLog,
    /// It is `None` once the receipt has been written, or if there is no audit log.
    in_progress: Option<InProgress>,
    /// Whether the run has been counted in the metrics.
    is_counted: bool,
    pub(crate) output: OutputDigests,
    /// How the run was judged, if it was.
    pub judgement: Option<Value>,
    /// The changes to shares that were in conflict, or were not written back.
    pub(crate) share_denials: Vec<Value>,
}

/// A `RunDescription` is what is known of a run from its start.
#[derive(Debug)]
pub(crate) struct RunDescription {
    pub id: String,
    pub enforced: Enforced,
    pub spec: Arc<RunSpec>,
    owner: OwnerId,
    tier: Tier,
    platform: Arc<RunPlatform>,
    /// It is empty if there is no audit log.
    code_sha256: String,
    /// The description as the receipt's fields, once it has been prepared.
    fields: Option<Value>,
}

/// `OutputDigests` hashes a run's output, as the caller gets it.
#[derive(Debug, Default)]
pub(crate) struct OutputDigests {
    stdout: Sha256,
    stderr: Sha256,
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Returns the digest of a listing of `files` in the format of `sha256sum`.
fn digest_of_files<'a>(files: impl Iterator<Item = (&'a str, &'a Vec<u8>)>) -> String {
    flashpan_audit::sha256_hex(
        files
            .map(|(path, content)| format!("{}  {path}\n", flashpan_audit::sha256_hex(content)))
            .collect::<String>(),
    )
}

impl OutputDigests {
    /// Hashes the next bytes of `stream`.
    pub fn add(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Main => self.stdout.update(bytes),
            Stream::Stderr => self.stderr.update(bytes),
        }
    }
}

impl RunDescription {
    /// Hashes the run's inputs. If this is called while the program runs, the caller need not wait for it afterwards.
    pub fn prepare(&mut self) {
        self.fields = Some(self.describe());
    }

    /// Returns the fields of the receipt should the run be lost. They must be few, and quick to find.
    fn describe_as_lost(&self) -> Value {
        json!({
            "id": self.id, "key": self.owner, "tier": self.tier, "image": self.platform.image,
            "language": self.spec.language.name, "code_sha256": self.code_sha256, "outcome": {"status": "lost"},
        })
    }

    fn describe(&self) -> Value {
        let spec = &self.spec;
        let limits = &spec.limits;
        let RunPlatform { image, kernel } = &*self.platform;
        let request_files = spec.files().iter().filter(|(path, _)| **path != spec.code_path);
        json!({
            "id": self.id, "key": self.owner, "tier": self.tier, "image": image, "kernel": kernel,
            "language": spec.language.name, "code_sha256": self.code_sha256,
            "files_sha256": digest_of_files(request_files.map(|(path, content)| (path.as_str(), content))),
            "policy": spec.policy, "enforced": self.enforced,
            "limits": {
                "timeout_ms": milliseconds(limits.timeout), "cpu_time_ms": milliseconds(limits.cpu_time),
                "cpu_ms_per_second": milliseconds(Duration::from_secs_f64(limits.cpus)),
                "memory_mib": limits.memory_mib, "disk_mib": limits.disk_mib, "processes": limits.processes,
                "stack_mib": limits.stack_mib, "output_bytes": limits.output_bytes,
                "compile": spec.compile.as_ref().map(|compile| json!({"timeout_ms": milliseconds(compile.timeout), "memory_mib": compile.memory_mib})),
            },
        })
    }
}

impl Receipt {
    /// Opens the receipt of a run that is about to start in `sandbox`.
    pub(crate) fn new(
        log: &AuditLog,
        owner: &OwnerId,
        sandbox: &Sandbox,
        platform: Arc<RunPlatform>,
        spec: Arc<RunSpec>,
    ) -> Receipt {
        let subject = RunDescription {
            id: flashpan_audit::new_id(),
            enforced: Enforced::new(sandbox, &spec.policy),
            code_sha256: if log.is_enabled() {
                flashpan_audit::sha256_hex(spec.code())
            } else {
                String::new()
            },
            spec,
            owner: owner.clone(),
            tier: sandbox.tier(),
            platform,
            fields: None,
        };
        Receipt {
            in_progress: log.is_enabled().then(|| log.begin("run", subject.describe_as_lost())),
            subject,
            log: log.clone(),
            is_counted: false,
            output: OutputDigests::default(),
            judgement: None,
            share_denials: Vec::new(),
        }
    }

    /// Says whether this receipt is still to be written to an audit log.
    pub(crate) fn is_recorded(&self) -> bool {
        self.in_progress.is_some()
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

    /// Records the run's outcome, in the metrics and in the audit log.
    pub fn write_outcome(&mut self, outcome: &Outcome, network_bytes: u64) -> Result<()> {
        self.count(json!(outcome.status).as_str().unwrap_or_default());
        observe_metrics(outcome);
        if !self.is_recorded() {
            return Ok(());
        }
        let trace = outcome.trace.as_ref().map(serde_json::to_vec).transpose()?;
        if let Some(trace) = &trace {
            self.log.store_trace(&self.subject.id, self.subject.owner.as_str(), trace)?;
        }
        self.share_denials = shares::audit_entries(&outcome.denials);
        let (exit_code, signal) = outcome.exit.reason.code_and_signal();
        self.write(json!({
            "status": outcome.status, "exit_code": exit_code, "signal": signal, "truncated": outcome.truncated,
            "denials": outcome.denials.len(), "network_bytes": network_bytes,
            "wall_ms": milliseconds(outcome.exit.wall_time), "cpu_ms": milliseconds(outcome.exit.cpu_time),
            "peak_memory_bytes": outcome.exit.peak_memory_bytes,
            "files_sha256": digest_of_files(outcome.files.iter().map(|(path, content)| (path.as_str(), content))),
            "trace_sha256": trace.map(flashpan_audit::sha256_hex),
        }))
    }

    /// Records a run that has no outcome, with the code of its error as its `status`.
    pub fn write_failure(&mut self, status: &str) {
        self.count(status);
        if let Err(error) = self.write(json!({"status": status})) {
            tracing::error!("{error:#}");
        }
    }

    fn count(&mut self, status: &str) {
        if !std::mem::replace(&mut self.is_counted, true) {
            let RunDescription { tier, owner, .. } = &self.subject;
            METRICS.runs.get_or_create(&labels([("tier", tier), ("status", &status), ("key", owner)])).inc();
        }
    }

    fn write(&mut self, mut outcome: Value) -> Result<()> {
        let Some(in_progress) = self.in_progress.take() else { return Ok(()) };
        let OutputDigests { stdout, stderr } = std::mem::take(&mut self.output);
        outcome["stdout_sha256"] = json!(hex::encode(stdout.finalize()));
        outcome["stderr_sha256"] = json!(hex::encode(stderr.finalize()));
        if !self.share_denials.is_empty() {
            outcome["share_denials"] = json!(self.share_denials);
        }
        let mut fields = self.subject.fields.take().unwrap_or_else(|| self.subject.describe());
        if let Some(judgement) = self.judgement.take() {
            fields["judgement"] = judgement;
        }
        fields["outcome"] = outcome;
        in_progress.finish(fields)
    }
}

/// Adds a run's times and denials to the metrics.
fn observe_metrics(outcome: &Outcome) {
    let tier = labels([("tier", &outcome.tier)]);
    METRICS.queue_time.get_or_create(&tier).observe(outcome.queue_time.as_secs_f64());
    METRICS.start_time.get_or_create(&tier).observe(outcome.start_time.as_secs_f64());
    METRICS.run_time.get_or_create(&tier).observe(outcome.exit.wall_time.as_secs_f64());
    for denial in &outcome.denials {
        // The proxy counts the other kinds itself.
        if matches!(&*denial.kind, "exec" | "spawn" | "share") {
            METRICS.denials.get_or_create(&labels([("kind", &denial.kind)])).inc();
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.write_failure("cancelled");
    }
}
