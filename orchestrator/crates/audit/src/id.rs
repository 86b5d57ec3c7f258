//! The ids of runs, jobs, sandboxes and refusals.
//!
//! An id is 32 hex digits. The first 12 are the time in milliseconds, which says where in the log to look for the id.
//! In a cluster the next 8 name the node that made it. The rest are random.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use flashpan_host::{random, since_epoch};

static NODE_ID: OnceLock<[u8; 4]> = OnceLock::new();

/// Returns a new id.
pub fn new_id() -> String {
    let mut rest = random::<10>();
    if let Some(node) = NODE_ID.get() {
        rest[..4].copy_from_slice(node);
    }
    format!("{:012x}{}", since_epoch().as_millis(), hex::encode(rest))
}

/// Makes every later id name `node` as its maker. Only the first call has an effect.
pub fn set_node_id(node: [u8; 4]) {
    NODE_ID.get_or_init(|| node);
}

/// Returns the digits of `id` that name the node that made it. They are random if no node of a cluster did.
pub fn node_id_of(id: &str) -> Option<&str> {
    is_id(id).then(|| &id[12..20])
}

/// Returns whether `text` has the shape of an id, which also makes it safe as a file name.
pub fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns when `id` was made, or `None` if it is no id.
pub fn time_of(id: &str) -> Option<SystemTime> {
    if !is_id(id) {
        return None;
    }
    let milliseconds = u64::from_str_radix(&id[..12], 16).ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds))
}
