//! Starting commands in a long-lived sandbox, and explaining their network failures.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flashpan_backend::agent::Channel;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_protocol::CPU_COUNT_VARIABLES;
use flashpan_protocol::long_lived::{LongLivedReply, LongLivedRequest, SpawnRequest};
use flashpan_types::policy::{Denial, EgressRule, check_command};
use serde_json::json;
use tokio::time::timeout;

use super::connection::SandboxConnection;
use super::handle::LongLivedSandbox;
use crate::error::RuntimeError;
use crate::proxy::TRUST_VARIABLES;

/// The most failed name lookups that are reported for a sandbox with no network.
const MAX_LOOKUPS: usize = 16;

impl LongLivedSandbox {
    /// Starts a command, and records it in the audit log. The command's variables are laid over the sandbox's.
    pub fn spawn(
        &self,
        connection: &SandboxConnection,
        mut command: SpawnRequest,
    ) -> Result<Channel, RuntimeError> {
        let mut env = self.base_env(connection);
        env.extend(command.env);
        check_command(&command.argv, &env)?;
        command.env = env;
        let digest = flashpan_audit::sha256_hex(command.argv.join("\0"));
        self.audit.record("command", json!({"command_sha256": digest, "user": command.user}))?;
        Ok(connection.open(LongLivedRequest::Spawn(command.into())))
    }

    /// Returns the variables that every command gets.
    fn base_env(&self, connection: &SandboxConnection) -> BTreeMap<String, String> {
        let record = self.record();
        let mut env = BTreeMap::new();
        if !connection.spec.policy.network.secrets.is_empty() {
            env.extend(TRUST_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())));
        }
        env.extend(
            CPU_COUNT_VARIABLES.map(|name| (name.to_owned(), connection.spec.limits.cpus.ceil().to_string())),
        );
        env.insert("E2B_SANDBOX".into(), "true".into());
        env.insert("E2B_SANDBOX_ID".into(), record.id.clone());
        env.insert("E2B_TEMPLATE_ID".into(), record.template.clone());
        env.extend(record.requested.env.clone());
        env
    }

    /// Returns the network denials of the last `within`, or with `None` all that are remembered.
    pub async fn denials(&self, within: Option<Duration>) -> Vec<Denial> {
        let Some(connection) = self.connection() else { return Vec::new() };
        let mut denials = match (&connection.egress_filter, within) {
            (Some(filter), Some(within)) => filter.denials_within(within),
            (Some(filter), None) => filter.denials(),
            (None, _) => failed_lookups(&connection, within.unwrap_or(Duration::MAX)).await,
        };
        let owner = self.principals.resolve(&self.record().owner);
        let cure = if owner.is_ok_and(|owner| {
            owner.rules().is_ok_and(|rules| rules.constraints.could_allow(Some(&EgressRule::PUBLIC)))
        }) {
            "the sandbox's rules do not allow it; add it to `allowOut` or `policy.network.allow`"
        } else {
            "sandboxes have no internet here; start the server with `--allow-internet`, or have its ceiling list the host"
        };
        for denial in &mut denials {
            if denial.reason == "not_allowed" {
                denial.message = cure.into();
            }
        }
        denials
    }

    /// Returns the denials since `started`, as lines to add to the standard error of a command that has failed.
    pub async fn explain_failure(&self, started: Instant) -> String {
        let describe = |denial: Denial| {
            format!("flashpan: denied {} {}: {}\n", denial.kind, denial.target, denial.message)
        };
        self.denials(Some(started.elapsed())).await.into_iter().map(describe).collect()
    }
}

/// Returns a denial for each name that a sandbox with no network has looked up in the last `within`.
async fn failed_lookups(connection: &SandboxConnection, within: Duration) -> Vec<Denial> {
    let answer = timeout(scaled_timeout(2), connection.query(LongLivedRequest::Lookups { within })).await;
    let Ok(Ok(LongLivedReply::Lookups(names))) = answer else { return Vec::new() };
    let denial = |name: &String| Denial::new("dns", last_lines(name.as_bytes(), 1), "not_allowed", "");
    names.iter().take(MAX_LOOKUPS).map(denial).collect()
}
