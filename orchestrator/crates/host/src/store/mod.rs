//! What Flashpan keeps on disk: the home, the cache, and the directory of each running process.

pub mod cache;
pub mod copy;
mod dirs;
pub mod disk_reserve;
#[cfg(test)]
mod golden_tests;
pub mod home;
pub mod keys;
pub mod operator_ids;
pub mod process_dir;
mod seal;
mod secret;

pub use self::dirs::{make_private_dir, remove_tree};
