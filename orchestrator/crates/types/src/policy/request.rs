//! A policy as a caller or an operator writes it. Every field may be left out.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// A policy says what a program may touch. A level is a preset, which the other fields override.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestedPolicy {
    pub level: Option<Level>,
    #[serde(deserialize_with = "null_as_default")]
    #[schema(value_type = Option<RequestedNetwork>)]
    pub network: RequestedNetwork,
    #[serde(deserialize_with = "null_as_default")]
    #[schema(value_type = Option<RequestedCommands>)]
    pub commands: RequestedCommands,
    /// False forbids new processes, and leaves threads
    pub spawn: Option<bool>,
    pub syscalls: Option<Syscalls>,
    #[serde(deserialize_with = "null_as_default")]
    #[schema(value_type = Option<RequestedFilesystem>)]
    pub filesystem: RequestedFilesystem,
    /// Record execs, file writes, connections and refused syscalls
    pub trace: Option<bool>,
    /// Take control characters and the operator's patterns out of the output
    pub scrub: Option<bool>,
    /// Refuse input that hides text or brings in a program
    pub validate: Option<bool>,
}

/// A level is a preset for the other fields of a policy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// No network, read-only outside the workspace, no spawning, and the tightest filter
    Strict,
    /// Listed hosts only
    #[default]
    Standard,
    /// Public hosts at a low rate, and scrubbed output
    Light,
    /// No writable shares, validated input and scrubbed output
    Minimal,
}

/// This chooses the allowlist of system calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Syscalls {
    #[default]
    Default,
    Strict,
}

/// These settings say which hosts a program may reach, and how much traffic it may cause.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestedNetwork {
    /// Names, `*.suffix`, addresses, CIDRs, or `*` for all public hosts; each may end in `:PORT`
    pub allow: Option<Vec<String>>,
    /// Open at one time (default 64)
    pub max_connections: Option<u32>,
    /// In both directions together (default 1 GiB)
    pub max_bytes: Option<u64>,
    /// Lookups, connections and visible HTTP requests (default 6000)
    pub requests_per_minute: Option<u32>,
    /// Headers that the proxy adds, and that the program never sees
    pub secrets: Option<Vec<RequestedSecret>>,
}

/// A secret is a header that the proxy adds to requests for one host.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedSecret {
    /// One name or address, with a port if it is to go to no other
    pub host: String,
    pub header: String,
    pub value: String,
    /// Also send it without TLS
    pub plain_http: Option<bool>,
}

/// These settings say which programs may be started.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestedCommands {
    /// Names or paths. The language's own interpreter is always allowed; if this is absent, everything is
    pub allow: Option<Vec<String>>,
}

/// These settings say which host paths are shared with a program, and which of its own paths it may use.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestedFilesystem {
    /// Host paths, as `PATH` or `HOST:GUEST`
    pub read_only: Option<Vec<String>>,
    /// The same, but the program's changes come back
    pub read_write: Option<Vec<String>>,
    /// Guest paths that can be neither read nor written
    pub blocked: Option<Vec<String>>,
    /// Only /workspace and `read_write` shares can be written
    pub read_only_root: Option<bool>,
}

/// Deserialises `null` as the type's default, for use with `#[serde(deserialize_with)]`.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl fmt::Debug for RequestedSecret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("RequestedSecret").field("host", &self.host).finish_non_exhaustive()
    }
}

impl Level {
    /// Returns a policy that has only the fields that this level sets.
    pub fn preset(self) -> RequestedPolicy {
        let mut preset = RequestedPolicy { level: Some(self), ..RequestedPolicy::default() };
        match self {
            Level::Standard => {}
            Level::Strict => {
                preset.network.allow = Some(Vec::new());
                preset.filesystem.read_only_root = Some(true);
                preset.filesystem.read_write = Some(Vec::new());
                preset.spawn = Some(false);
                preset.syscalls = Some(Syscalls::Strict);
            }
            Level::Light => {
                preset.network.allow = Some(vec!["*".into()]);
                preset.scrub = Some(true);
            }
            Level::Minimal => {
                preset.filesystem.read_write = Some(Vec::new());
                preset.scrub = Some(true);
                preset.validate = Some(true);
            }
        }
        preset
    }
}

impl RequestedPolicy {
    /// Returns the policy with its level's preset in the fields that it leaves out.
    pub fn with_level_expanded(self) -> RequestedPolicy {
        let preset = self.level.map(Level::preset).unwrap_or_default();
        self.with_fallback(preset)
    }

    /// Returns the policy with the values of `fallback` in the fields that it leaves out.
    pub fn with_fallback(self, fallback: RequestedPolicy) -> RequestedPolicy {
        let network = self.network;
        let filesystem = self.filesystem;
        RequestedPolicy {
            level: self.level.or(fallback.level),
            network: RequestedNetwork {
                allow: network.allow.or(fallback.network.allow),
                max_connections: network.max_connections.or(fallback.network.max_connections),
                max_bytes: network.max_bytes.or(fallback.network.max_bytes),
                requests_per_minute: network.requests_per_minute.or(fallback.network.requests_per_minute),
                secrets: network.secrets.or(fallback.network.secrets),
            },
            commands: RequestedCommands { allow: self.commands.allow.or(fallback.commands.allow) },
            spawn: self.spawn.or(fallback.spawn),
            syscalls: self.syscalls.or(fallback.syscalls),
            filesystem: RequestedFilesystem {
                read_only: filesystem.read_only.or(fallback.filesystem.read_only),
                read_write: filesystem.read_write.or(fallback.filesystem.read_write),
                blocked: filesystem.blocked.or(fallback.filesystem.blocked),
                read_only_root: filesystem.read_only_root.or(fallback.filesystem.read_only_root),
            },
            trace: self.trace.or(fallback.trace),
            scrub: self.scrub.or(fallback.scrub),
            validate: self.validate.or(fallback.validate),
        }
    }
}
