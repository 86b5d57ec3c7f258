//! The id by which receipts, logs, metrics and stored things name their owner.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const KEY_PREFIX: &str = "sha256:";
const LOCAL_USER_PREFIX: &str = "uid:";

/// An `OwnerId` names an API key or a user of the command line.
///
/// It is only a name, and grants nothing. The runtime's `Principals` says who, if anyone, it stands for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnerId(Arc<str>);

impl OwnerId {
    /// Returns the id of the API key whose SHA-256, in hexadecimal, is `hash`.
    pub fn of_key_hash(hash: &str) -> OwnerId {
        OwnerId::from(&*format!("{KEY_PREFIX}{}", hash.get(..12).unwrap_or(hash)))
    }

    /// Returns the id of the Unix user who runs a command on the host.
    pub fn of_local_user(uid: u32) -> OwnerId {
        OwnerId::from(&*format!("{LOCAL_USER_PREFIX}{uid}"))
    }

    /// Returns the leading digits of the key's hash, if this id names an API key.
    pub fn key_hash_prefix(&self) -> Option<&str> {
        self.0.strip_prefix(KEY_PREFIX)
    }

    /// Says whether this id names a user of the command line.
    pub fn is_local_user(&self) -> bool {
        self.0.strip_prefix(LOCAL_USER_PREFIX).is_some_and(|uid| uid.parse::<u32>().is_ok())
    }

    /// Returns the id as it is written in receipts and files.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for OwnerId {
    fn from(written: &str) -> OwnerId {
        OwnerId(written.into())
    }
}

impl fmt::Display for OwnerId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Serialize for OwnerId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for OwnerId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<OwnerId, D::Error> {
        String::deserialize(deserializer).map(|written| OwnerId(written.into()))
    }
}
