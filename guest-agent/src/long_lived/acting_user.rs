//! A command or a file request may name the account that it acts as.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use flashpan_layer::{account, prepare};
use flashpan_protocol::long_lived::LongLivedConfig;
use flashpan_protocol::{FailureKind, GuestConfig, User, WORKSPACE};

use crate::error::GuestError;

/// An `ActingUser` is the account in the sandbox that one request acts as.
#[derive(Debug)]
pub struct ActingUser {
    pub ids: User,
    /// The image's environment, adjusted for this account.
    pub env: BTreeMap<String, String>,
    home: PathBuf,
    /// Commands start here unless they name another directory.
    default_dir: PathBuf,
}

impl ActingUser {
    /// Looks up an account by name. With no name it returns the sandbox's own user.
    pub fn find(
        config: &GuestConfig,
        settings: &LongLivedConfig,
        name: Option<&str>,
    ) -> Result<ActingUser, GuestError> {
        let mut ids = config.user;
        let mut env = config.env.clone();
        let mut home = config.home.clone();
        if let Some(name) = name {
            match account::find("/".as_ref(), name) {
                Ok(account) if account.user.uid == ids.uid => {}
                Ok(_) if !settings.root => {
                    let message =
                        "this sandbox has no root, and so no other user than its own; leave `user` out";
                    return Err(GuestError::new(FailureKind::Denied, message));
                }
                Ok(account) => {
                    env.extend(
                        prepare::default_env(&account).into_iter().filter(|(variable, _)| variable != "PATH"),
                    );
                    ids = account.user;
                    home = env["HOME"].clone().into();
                }
                // Clients say `user` for whoever the default is.
                Err(_) if name == "user" => {}
                Err(_) => {
                    let message = format!("invalid username: '{name:.80}' is not in /etc/passwd");
                    return Err(GuestError::new(FailureKind::NoUser, message));
                }
            }
        }
        let has_working_dir = config.workspace != Path::new(WORKSPACE);
        let default_dir = if has_working_dir { config.workspace.clone() } else { home.clone() };
        Ok(ActingUser { ids, env, home, default_dir })
    }

    /// Makes a caller's path absolute. `~` and relative paths start at the home directory, and an empty path
    /// means the default directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let from_home = match path {
            "" => return self.default_dir.clone(),
            "~" => "",
            _ => path.strip_prefix("~/").unwrap_or(path),
        };
        self.home.join(from_home).components().collect()
    }
}
