//! The bodies of the routes that manage sandboxes, and their validation.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, HeaderValue};
use flashpan_runtime::long_lived::{EgressRules, Lifecycle, RequestedSandbox, SandboxRecord};
use flashpan_types::OwnerId;
use flashpan_types::policy::{
    InvalidRequest, RequestedLimits, RequestedPolicy, RequestedSecret, Tier, null_as_default, quote,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::headers::{IDEMPOTENCY_KEY, header_text};

const MAX_METADATA_BYTES: usize = 32 << 10;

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
    unknown_fields: BTreeMap<String, Value>,
}

// `AutoResume` says whether traffic resumes a paused sandbox.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AutoResume {
    enabled: bool,
}

// `Network` holds a sandbox's network rules, as E2B writes them.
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
    unknown_fields: BTreeMap<String, Value>,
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

/// The headers' values are secrets, so only their names are shown.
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

/// Refuses E2B's fields with these `names`, because ignoring one would quietly give less than was asked for.
fn refuse_unsupported(fields: &BTreeMap<String, Value>, names: &[&str]) -> Result<(), InvalidRequest> {
    let is_set = |value: &Value| ![json!(null), json!([]), json!({})].contains(value);
    match names.iter().find(|name| fields.get(**name).is_some_and(is_set)) {
        Some(name) => Err(InvalidRequest::new(
            "unsupported",
            format!("Flashpan does not support `{name}`; leave it out"),
        )),
        None => Ok(()),
    }
}

/// Refuses a field that looks like a misspelling of one that restricts the sandbox.
fn refuse_misspelt(fields: &BTreeMap<String, Value>) -> Result<(), InvalidRequest> {
    for meant in ["policy", "limits", "tier", "root", "network"] {
        let is_near = |name: &&String| {
            name.len() < 16 && strsim::osa_distance(&name.to_lowercase(), meant) <= meant.len() / 3
        };
        if let Some(name) = fields.keys().find(is_near) {
            let message = format!("unknown field {}; write `{meant}`", quote(name));
            return Err(InvalidRequest::new("unknown_field", message));
        }
    }
    Ok(())
}

impl Network {
    /// Returns the rules for outgoing traffic. `default_internet` applies unless they set `allow_internet_access`.
    pub fn into_egress(self, default_internet: Option<bool>) -> Result<EgressRules, InvalidRequest> {
        refuse_unsupported(&self.unknown_fields, &["egressProxy", "dnsServers", "httpsPorts"])?;
        let mut secrets = Vec::new();
        for (host, rules) in self.rules {
            for (header, value) in rules.into_iter().flat_map(|rule| rule.transform.headers) {
                secrets.push(RequestedSecret { host: host.clone(), header, value, plain_http: None });
            }
        }
        Ok(EgressRules {
            internet: self.allow_internet_access.or(default_internet),
            secrets,
            allow: self.allow_out.unwrap_or_default(),
            deny: self.deny_out.unwrap_or_default(),
        })
    }
}

impl NewSandbox {
    /// Validates the request, and returns the record of the sandbox that it asks for.
    pub fn into_record(self, owner: &OwnerId, headers: &HeaderMap) -> Result<SandboxRecord, InvalidRequest> {
        let refuse = |message| Err(InvalidRequest::new("invalid_field", message));
        refuse_unsupported(&self.unknown_fields, &["volumeMounts", "iam"])?;
        refuse_misspelt(&self.unknown_fields)?;

        let pause_keeps_memory = self.auto_pause_memory.unwrap_or(true);
        let lifecycle = Lifecycle {
            pause: (self.auto_pause == Some(true)).then_some(pause_keeps_memory),
            auto_resume: self.auto_resume.is_some_and(|auto_resume| auto_resume.enabled),
            retention: self.paused_retention_seconds,
        };
        if lifecycle.auto_resume && lifecycle.pause == Some(false) {
            return refuse(
                "traffic cannot wake a sandbox that keeps only its files; leave `autoResume` or `autoPauseMemory` out",
            );
        }

        let metadata = self.metadata.unwrap_or_default();
        if json!(metadata).to_string().len() > MAX_METADATA_BYTES {
            return refuse("`metadata` exceeds 32 KiB; keep the rest in a file");
        }

        let network = self.network.unwrap_or_default();
        let is_public = network.allow_public_traffic;
        let masked_host = network.mask_request_host.clone();
        if masked_host.as_ref().is_some_and(|host| host.len() > 255 || HeaderValue::from_str(host).is_err()) {
            return refuse("`maskRequestHost` is no host; write one such as example.com:${PORT}");
        }

        let mut limits = self.limits.unwrap_or_default();
        limits.cpus = limits.cpus.or(self.cpu_count);
        limits.memory_mib = limits.memory_mib.or(self.memory_mb);
        if limits.cpu_time.is_some() || limits.output_bytes.is_some() {
            return refuse(
                "a long-lived sandbox has no `limits.cpu_time` or `limits.output_bytes`; give each command a timeout",
            );
        }

        let requested = RequestedSandbox {
            tier: self.tier,
            root: self.root,
            limits,
            policy: self.policy.unwrap_or_default(),
            egress: network.into_egress(self.allow_internet_access)?,
            env: self.env_vars.unwrap_or_default(),
        };
        let record = SandboxRecord::new(owner.clone(), self.template_id.unwrap_or("base".into()), requested);
        let request_key = header_text(headers, IDEMPOTENCY_KEY).map(flashpan_audit::sha256_hex);
        Ok(SandboxRecord { metadata, lifecycle, is_public, masked_host, request_key, ..record })
    }
}
