//! This module builds seccomp filters from the lists in `seccomp/`, and answers the calls that a filter holds back.

mod call;
mod filter;
mod listener;
mod profile;
mod rewind;
mod rules;
mod syscall_groups;

pub use self::call::{PathArgument, Syscall};
pub use self::filter::{SYSCALL, SyscallFilter, listening_flags, pretend_to_change_ids};
pub use self::listener::{SeccompListener, SeccompNotification, SeccompResponse};
pub use self::profile::SeccompProfile;
pub use self::rewind::{FIRST_SPARE_DESCRIPTOR, MAX_CHOSEN_DESCRIPTOR, TracedCall};
