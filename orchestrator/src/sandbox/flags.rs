//! The flags that describe a new long-lived sandbox.

use std::collections::BTreeMap;

use anyhow::Result;
use flashpan_types::policy::{RequestedLimits, Tier};
use serde_json::{Value, json};

use crate::policy_flags::PolicyFlags;
use crate::run::parse_variable;

/// These belong to a single run, and the server says so to whoever gives one.
const FOR_RUNS: [&str; 5] = ["cpu_time", "output_bytes", "trace", "scrub", "validate"];

#[derive(Debug, clap::Args)]
#[command(mut_args = |arg| if FOR_RUNS.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg })]
pub struct SandboxFlags {
    /// vm or container (default: the server's)
    #[arg(long)]
    pub tier: Option<Tier>,
    /// Set a variable for every command; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Label it, for `sandbox list`; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    metadata: Vec<(String, String)>,
    /// Give it neither root nor sudo
    #[arg(long)]
    no_root: bool,
    #[command(flatten, next_help_heading = "Limits")]
    limits: RequestedLimits,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

impl SandboxFlags {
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
