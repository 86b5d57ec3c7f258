//! This module sets up a network namespace whose only way out is a listening socket.

pub mod divert;
mod netlink;
pub mod route;
mod tap;

pub use self::tap::make_tap;
