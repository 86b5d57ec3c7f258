//! This module builds seccomp filters from the lists in `seccomp/`, and answers the calls that a filter holds back.

mod call;
mod filter;
mod listener;
mod profile;
mod rules;
mod syscall_groups;

pub use self::call::{Call, PathArgument};
pub use self::filter::{Filter, SYSCALL, listening_flags, pretend_to_change_ids};
pub use self::listener::{Answer, Listener, Notice};
pub use self::profile::Profile;
