//! A host path that is shared with a sandbox.

use std::path::{Path, PathBuf};

use flashpan_protocol::{GuestPath, ShareAccess, WorkspacePath};
use serde::Serialize;

use super::error::{InvalidRequest, quote};

/// These belong to the kernel in every sandbox, so no share may be put in them.
const KERNEL_DIRS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// A `Share` makes a file or directory of the host visible at a path in the sandbox.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Share {
    pub host: PathBuf,
    pub guest: GuestPath,
    pub access: ShareAccess,
    /// These are the server's root and then the key's, which `host` must stay below once its links are followed.
    #[serde(skip)]
    pub roots: Vec<PathBuf>,
}

/// Parses a path in the policy's `field`, which is either absolute or relative to the workspace.
pub(super) fn guest_path(field: &str, text: &str) -> Result<GuestPath, InvalidRequest> {
    let path = match text.trim_end_matches('/') {
        _ if text.starts_with('/') => GuestPath::new(text),
        "." => Ok(GuestPath::workspace()),
        relative => WorkspacePath::new(relative).map(|path| (&path).into()),
    };
    path.map_err(|error| InvalidRequest::policy(format!("{} in `{field}` {error}", quote(text))))
}

impl Share {
    /// Returns the name of the policy field that lists shares with this access.
    pub fn policy_field(access: ShareAccess) -> &'static str {
        if access == ShareAccess::ReadOnly { "filesystem.read_only" } else { "filesystem.read_write" }
    }

    /// Parses a share that is written as `PATH` or as `HOST:GUEST`.
    pub fn new(text: &str, access: ShareAccess) -> Result<Share, InvalidRequest> {
        let field = Share::policy_field(access);
        let (host, guest) = text.rsplit_once(':').unwrap_or((text, text));
        let invalid =
            |problem: &str| InvalidRequest::policy(format!("{} in `{field}` {problem}", quote(text)));
        if host != text && ["ro", "rw"].contains(&guest) {
            return Err(invalid("ends in a mode; leave it out, since the field gives the mode"));
        }
        let host = GuestPath::new(host).map_err(|error| invalid(&format!("has a host path that {error}")))?;
        let guest = guest_path(field, guest)?;
        if KERNEL_DIRS.iter().any(|dir| Path::new(guest.as_str()).starts_with(dir)) {
            return Err(invalid("would lie in /proc, /sys or /dev; give it another place, as HOST:GUEST"));
        }
        Ok(Share { host: host.as_str().into(), guest, access, roots: Vec::new() })
    }

    /// Says whether this share, as a root in a ceiling, permits shares with `access`. What may be written may be read.
    pub(super) fn permits(&self, access: ShareAccess) -> bool {
        self.access == ShareAccess::ReadWrite || access == ShareAccess::ReadOnly
    }

    /// Says whether the share has the same path in the sandbox as on the host.
    pub fn keeps_host_path(&self) -> bool {
        self.host == Path::new(self.guest.as_str())
    }

    /// Says whether the share lies in the sandbox's workspace.
    pub fn is_in_workspace(&self) -> bool {
        self.guest.relative_to(&GuestPath::workspace()).is_some()
    }
}
