//! A role is what this binary does when it is started with one first word on its command line.
//!
//! | Word | Module | What it does |
//! |---|---|---|
//! | `vm` | [`vm`] | Boots a microVM and serves it |
//! | `launcher` | [`launcher`] | Forks containers of one image, each of which then serves itself |
//! | `userns` | [`tenant`] | Makes a user namespace for a tenant's containers |
//! | `process` | [`process`] | Serves a program that runs on the host |
//! | `runtime`, `oci` | [`oci`] | Runs an OCI runtime, and serves the container that it builds |
//! | `jail` | [`jail`] | Confines and executes Firecracker |
//! | `gateway` | [`gateway`] | Leads a sandbox's network traffic to the proxy |
//! | `build` | [`build`] | Executes a tool that makes an image's files |
//! | `tree` | [`image_tree`] | Unpacks, packs and inspects an image's tree |
//!
//! Each entry point returns the process's exit code.

pub mod build;
pub mod gateway;
pub mod image_tree;
pub mod jail;
pub mod launcher;
mod namespaces;
pub mod oci;
pub mod process;
pub mod tenant;
pub mod vm;
