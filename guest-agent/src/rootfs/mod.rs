//! The file system that a program sees is built in two stages.
//!
//! The [`shared`] root is the read-only image with a few mounts on it. The preloaded interpreter lives there.
//! The [`private`] root belongs to one sandbox or cell, and lays its [`scratch`] space over the image.

pub mod etc;
pub mod private;
pub mod scratch;
pub mod shared;
pub mod system_paths;
