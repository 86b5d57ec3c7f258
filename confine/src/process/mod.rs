//! This module starts children with fewer rights, and waits for them to end.

mod confinement;
mod fork;
mod kill_on_close;
mod privileges;
mod reaper;
mod remote_memory;
mod signal_mask;

pub use self::confinement::Confinement;
pub use self::fork::{exit_forked, fork_with_descriptors};
pub use self::kill_on_close::kill_on_close;
pub use self::privileges::{become_user, drop_privileges};
pub use self::reaper::{ReapedChild, Reaper};
pub use self::remote_memory::{page_out, prefault_for_writing};
