//! The identity of whoever runs a command on this machine.

use flashpan_types::OwnerId;

/// Returns the id that receipts give the user of this command.
pub fn local_user_id() -> OwnerId {
    OwnerId::of_local_user(rustix::process::getuid().as_raw())
}
