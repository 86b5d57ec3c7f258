//! The gateway into long-lived sandboxes: E2B's in-sandbox protocols, translated to the agent's.
//!
//! A request names its sandbox and a port by its headers, its host name or a signed URL, and not by its path. So the
//! gateway is a layer (`layer.rs`) and not a set of routes. Two ports are served by the gateway itself: that of envd,
//! E2B's daemon for commands and files, and that of the code interpreter. Any other leads to a server in the sandbox.

mod address;
mod authorize;
mod connect;
mod endpoint;
mod error;
mod filesystem;
mod interpreter;
mod layer;
mod ports;
mod process;
mod rpc;
mod session;
mod signers;
mod transfer;
mod watchers;

pub use self::address::{SANDBOX_HEADERS, addressed_sandbox, is_signed_file_url};
pub use self::authorize::SandboxGateway;
pub use self::layer::divert_to_sandbox;
#[cfg(feature = "fuzz")]
pub use self::rpc::fuzz as fuzz_connect;
pub use self::signers::too_many_searches;
