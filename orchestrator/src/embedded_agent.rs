//! The guest agent that `build.rs` builds, embedded so that Flashpan is one file.

use flashpan_host::agent_executable::AgentExecutable;

/// This is the agent of every sandbox that this executable starts.
pub const AGENT: AgentExecutable = AgentExecutable {
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/flashpan-agent")),
    digest: env!("FLASHPAN_AGENT_DIGEST"),
};
