//! The HTTP client of a Flashpan server, which the commands and the MCP server share.
//!
//! An [`ApiClient`] runs programs and jobs through Flashpan's own routes, and makes long-lived sandboxes
//! through E2B's. A [`RemoteSandbox`] then gives access to one sandbox's files, processes and interpreters.
//!
//! The client is asynchronous because hanging up is how running code is interrupted, and a blocking read
//! cannot be abandoned. It treats every response as untrusted, since a guest writes much of it.

#![forbid(unsafe_code)]

mod client;
mod error;
mod files;
mod interpreter;
mod jobs;
mod lifecycle;
mod process;
mod response;
mod runs;
mod sandbox;

pub use self::client::{ApiClient, DEFAULT_URL};
pub use self::error::{ClientError, RemoteError, TransportError};
pub use self::files::RemoteEntry;
pub use self::interpreter::{CodeExecution, CodeOutput};
pub use self::jobs::{JobResults, RemoteJob};
pub use self::lifecycle::{CreatedSandbox, ForkContents, ListFilter, Losses, Resumed};
pub use self::process::{
    RemoteExit, RemoteProcess, RemoteProcessControl, RemoteProcessEvent, RemoteProcessSpec, WindowSize,
};
pub use self::response::ResponseBody;
pub use self::runs::RunEvents;
pub use self::sandbox::{RemoteSandbox, is_sandbox_id};
