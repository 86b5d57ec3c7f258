//! A host path that a sandbox is given.

use std::path::{Path, PathBuf};

use flashpan_protocol::{Access, GuestPath, WorkspacePath};
use serde::Serialize;

use super::{InvalidRequest, quote};

/// The kernel's, in every sandbox.
const RESERVED: [&str; 3] = ["/proc", "/sys", "/dev"];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Share {
    pub host: PathBuf,
    pub guest: GuestPath,
    pub access: Access,
    /// The server's root and then the key's, which `host` must stay below once its links are followed.
    #[serde(skip)]
    pub roots: Vec<PathBuf>,
}

/// An absolute path, or one relative to the workspace.
pub fn guest_path(field: &str, text: &str) -> Result<GuestPath, InvalidRequest> {
    let path = match text.trim_end_matches('/') {
        _ if text.starts_with('/') => GuestPath::new(text),
        "." => Ok(GuestPath::workspace()),
        relative => WorkspacePath::new(relative).map(|path| (&path).into()),
    };
    path.map_err(|error| InvalidRequest::policy(format!("{} in `{field}` {error}", quote(text))))
}

impl Share {
    pub fn field(access: Access) -> &'static str {
        if access == Access::ReadOnly { "filesystem.read_only" } else { "filesystem.read_write" }
    }

    /// Reads `PATH` or `HOST:GUEST`.
    pub fn new(text: &str, access: Access) -> Result<Share, InvalidRequest> {
        let field = Share::field(access);
        let (host, guest) = text.rsplit_once(':').unwrap_or((text, text));
        let invalid =
            |problem: &str| InvalidRequest::policy(format!("{} in `{field}` {problem}", quote(text)));
        if host != text && ["ro", "rw"].contains(&guest) {
            return Err(invalid("ends in a mode; leave it out, since the field gives the mode"));
        }
        let host = GuestPath::new(host).map_err(|error| invalid(&format!("has a host path that {error}")))?;
        let guest = guest_path(field, guest)?;
        if RESERVED.iter().any(|reserved| Path::new(guest.as_str()).starts_with(reserved)) {
            return Err(invalid("would lie in /proc, /sys or /dev; give it another place, as HOST:GUEST"));
        }
        Ok(Share { host: host.as_str().into(), guest, access, roots: Vec::new() })
    }

    pub fn is_in_place(&self) -> bool {
        self.host == Path::new(self.guest.as_str())
    }

    pub fn is_in_workspace(&self) -> bool {
        self.guest.below(&GuestPath::workspace()).is_some()
    }
}
