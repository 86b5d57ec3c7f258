//! The JSON of the routes that manage sandboxes.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use axum::http::{HeaderMap, HeaderValue};
use flashpan_runtime::long_lived::{Egress, Lifecycle, LongLivedSandbox, Plan, Record, Snapshot, State};
use flashpan_types::OwnerId;
use flashpan_types::policy::{
    InvalidRequest, RequestedLimits, RequestedPolicy, RequestedSecret, Tier, null_as_default, quote,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::text;
use crate::App;

/// It tells clients which features to use.
pub const ENVD_VERSION: &str = "0.6.13";
const MAX_METADATA: usize = 32 << 10;

/// E2B's request. Its fields that are not listed are ignored, since its clients add new ones, unless they look misspelt.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSandbox {
    /// An image, or a snapshot; `base` by default
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    /// Seconds until it is killed or paused (default 300)
    pub timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    tier: Option<Tier>,
    limits: Option<RequestedLimits>,
    policy: Option<RequestedPolicy>,
    /// Whether it has `sudo` and other users; by default, wherever it can
    root: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: BTreeMap<String, Value>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AutoResume {
    enabled: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    /// Addresses and CIDRs; `allowOut` wins
    deny_out: Option<Vec<String>>,
    /// By host, the headers that the proxy adds
    #[serde(deserialize_with = "null_as_default")]
    #[schema(value_type = Object)]
    rules: BTreeMap<String, Vec<HostRule>>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: BTreeMap<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct HostRule {
    transform: Transform,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Transform {
    headers: BTreeMap<String, String>,
}

impl std::fmt::Debug for Transform {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_list().entries(self.headers.keys()).finish()
    }
}

/// Each route that takes one reads the fields that concern it.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
    /// Seconds from now
    pub timeout: Option<u32>,
    /// False keeps, or takes, the files alone
    pub memory: Option<bool>,
    /// Of forks, at most 100
    pub count: Option<u32>,
    /// Of a snapshot
    pub name: Option<String>,
    pub paused_retention_seconds: Option<u32>,
    #[schema(ignore)]
    pub cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    #[schema(ignore)]
    pub memory_mb: Option<u32>,
}

/// Passing over one of these would quietly give less than was asked for.
fn refuse_any(rest: &BTreeMap<String, Value>, names: &[&str]) -> Result<(), InvalidRequest> {
    let is_set = |value: &Value| ![json!(null), json!([]), json!({})].contains(value);
    match names.iter().find(|name| rest.get(**name).is_some_and(is_set)) {
        Some(name) => Err(InvalidRequest::new(
            "unsupported",
            format!("Flashpan does not support `{name}`; leave it out"),
        )),
        None => Ok(()),
    }
}

impl Network {
    pub fn into_egress(self, internet: Option<bool>) -> Result<Egress, InvalidRequest> {
        refuse_any(&self.rest, &["egressProxy", "dnsServers", "httpsPorts"])?;
        let secrets = self.rules.iter().flat_map(|(host, rules)| {
            let secret = |(header, value): (&String, &String)| RequestedSecret {
                host: host.clone(),
                header: header.clone(),
                value: value.clone(),
                plain_http: None,
            };
            rules.iter().flat_map(|rule| &rule.transform.headers).map(secret)
        });
        Ok(Egress {
            internet: self.allow_internet_access.or(internet),
            secrets: secrets.collect(),
            allow: self.allow_out.unwrap_or_default(),
            deny: self.deny_out.unwrap_or_default(),
        })
    }
}

impl NewSandbox {
    pub fn into_record(self, owner: &OwnerId, headers: &HeaderMap) -> Result<Record, InvalidRequest> {
        refuse_any(&self.rest, &["volumeMounts", "iam"])?;
        for meant in ["policy", "limits", "tier", "root", "network"] {
            let is_near = |name: &&String| {
                name.len() < 16 && strsim::osa_distance(&name.to_lowercase(), meant) <= meant.len() / 3
            };
            if let Some(name) = self.rest.keys().find(is_near) {
                return Err(InvalidRequest::new(
                    "unknown_field",
                    format!("unknown field {}; write `{meant}`", quote(name)),
                ));
            }
        }
        let (mut limits, network) = (self.limits.unwrap_or_default(), self.network.unwrap_or_default());
        (limits.cpus, limits.memory_mib) =
            (limits.cpus.or(self.cpu_count), limits.memory_mib.or(self.memory_mb));
        let lifecycle = Lifecycle {
            pause: (self.auto_pause == Some(true)).then_some(self.auto_pause_memory != Some(false)),
            auto_resume: self.auto_resume.is_some_and(|wish| wish.enabled),
            retention: self.paused_retention_seconds,
        };
        let (metadata, template) =
            (self.metadata.unwrap_or_default(), self.template_id.unwrap_or("base".into()));
        let (is_public, masked_host) = (network.allow_public_traffic, network.mask_request_host.clone());
        let request_key = text(headers, "idempotency-key").map(flashpan_audit::digest);
        let problem = if lifecycle.auto_resume && lifecycle.pause == Some(false) {
            "traffic cannot wake a sandbox that keeps only its files; leave `autoResume` or `autoPauseMemory` out"
        } else if json!(metadata).to_string().len() > MAX_METADATA {
            "`metadata` exceeds 32 KiB; keep the rest in a file"
        } else if masked_host
            .as_ref()
            .is_some_and(|host| host.len() > 255 || HeaderValue::from_str(host).is_err())
        {
            "`maskRequestHost` is no host; write one such as example.com:${PORT}"
        } else if limits.cpu_time.is_some() || limits.output_bytes.is_some() {
            "a long-lived sandbox has no `limits.cpu_time` or `limits.output_bytes`; give each command a timeout"
        } else {
            let (policy, env) = (self.policy.unwrap_or_default(), self.env_vars.unwrap_or_default());
            let egress = network.into_egress(self.allow_internet_access)?;
            let record = Record::new(
                owner.clone(),
                template,
                Plan { tier: self.tier, root: self.root, limits, policy, egress, env },
            );
            return Ok(Record { metadata, lifecycle, is_public, masked_host, request_key, ..record });
        };
        Err(InvalidRequest::new("invalid_field", problem))
    }
}

pub fn date(millis: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis)).to_string()
}

/// Clients take it for a whole number.
pub fn cpu_count(cpus: f64) -> u32 {
    (1..32).find(|&count| f64::from(count) >= cpus).unwrap_or(32)
}

/// With no credential in it.
pub fn listed(resident: &LongLivedSandbox) -> Value {
    let (state, record) = (resident.state(), resident.record());
    json!({
        "sandboxID": record.id, "templateID": record.template, "alias": record.template, "clientID": "flashpan",
        "envdVersion": ENVD_VERSION, "state": if state == State::Paused { "paused" } else { "running" },
        "startedAt": date(record.started_at), "endAt": date(record.end_at), "expiresAt": record.expires_at().map(date),
        "pausedRetentionSeconds": record.lifecycle.retention, "metadata": record.metadata,
        "cpuCount": cpu_count(record.facts.cpus), "memoryMB": record.facts.memory_mib, "diskSizeMB": record.facts.disk_mib,
        "tier": record.plan.tier, "root": record.plan.root, "enforced": record.facts.enforced,
        "memoryKept": record.facts.memory_kept,
    })
}

/// With all that a client needs to reach it. `headers` say by what name that client knows this server.
pub fn whole(app: &App, resident: &LongLivedSandbox, headers: &HeaderMap) -> Value {
    let (Value::Object(mut fields), record) = (listed(resident), resident.record()) else {
        return Value::Null;
    };
    let host = text(headers, "host").unwrap_or("localhost");
    // An address can have no labels before it, and every name below `localhost` is loopback.
    let local = host.parse::<std::net::SocketAddr>().ok().filter(|address| address.ip().is_loopback());
    let domain = app
        .residents
        .settings
        .domain
        .clone()
        .or(local.map(|address| format!("localhost:{}", address.port())));
    let token = if record.is_public.is_none() { format!("{}.", record.host_token) } else { String::new() };
    let (egress, lifecycle) = (&record.plan.egress, record.lifecycle);
    let mut network = json!({"allowOut": egress.allow, "denyOut": egress.deny});
    record.is_public.inspect(|is_public| network["allowPublicTraffic"] = json!(is_public));
    record.masked_host.as_ref().inspect(|host| network["maskRequestHost"] = json!(host));
    let more = json!({
        "envdAccessToken": record.access_token, "trafficAccessToken": record.traffic_token,
        "domain": token + domain.as_deref().unwrap_or(host), "allowInternetAccess": egress.internet, "network": network,
        "lifecycle": {"autoResume": lifecycle.auto_resume, "onTimeout": if lifecycle.pause.is_some() { "pause" } else { "kill" }},
    });
    fields.extend(more.as_object().cloned().unwrap_or_default());
    let mode = if record.facts.memory_kept { "full" } else { "filesystem" };
    fields.extend(record.paused_at.map(|_| ("pauseMode".into(), json!(mode))));
    fields.into()
}

pub fn snapshot(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}
