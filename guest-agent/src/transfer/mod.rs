//! These modules move files between the host and the sandbox, one channel for each transfer.

pub mod download;
pub mod export;
pub mod share_changes;
pub mod upload;
