//! The roles that this binary can start in. Each builds a wall, then serves or runs something inside it.

pub mod build;
pub mod container;
pub mod gateway;
pub mod jail;
pub mod oci;
pub mod process;
pub mod tree;
pub mod vm;
