//! The flags that describe a new long-lived sandbox.

use std::collections::BTreeMap;

use anyhow::Result;
use flashpan_types::policy::{RequestedLimits, Tier};
use serde_json::{Value, json};

use super::name_value::parse_name_value;
use super::policy::PolicyFlags;

/// These flags apply only to a run. The help hides them, and the server refuses them with a reason.
const RUN_ONLY_FLAGS: [&str; 5] = ["cpu_time", "output_bytes", "trace", "scrub", "validate"];

/// `SandboxFlags` are the flags that `sandbox create` and `mcp` share.
#[derive(Debug, clap::Args)]
#[command(mut_args = |arg| if RUN_ONLY_FLAGS.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg })]
pub struct SandboxFlags {
    /// vm or container (default: the server's)
    #[arg(long)]
    pub tier: Option<Tier>,
    /// Set a variable for every command; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    env: Vec<(String, String)>,
    /// Label the sandbox, for `sandbox list`; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    metadata: Vec<(String, String)>,
    /// Give the sandbox neither root nor sudo
    #[arg(long)]
    no_root: bool,
    #[command(flatten, next_help_heading = "Limits")]
    limits: RequestedLimits,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

impl SandboxFlags {
    /// Returns the body of the request that makes a sandbox from `image`, to live for `seconds`.
    pub fn into_request(self, image: &str, seconds: u32) -> Result<Value> {
        Ok(json!({
            "templateID": image,
            "timeout": seconds,
            "tier": self.tier,
            "envVars": BTreeMap::from_iter(self.env),
            "metadata": BTreeMap::from_iter(self.metadata),
            "root": self.no_root.then_some(false),
            "limits": self.limits,
            "policy": self.policy.into_policy()?,
        }))
    }
}
