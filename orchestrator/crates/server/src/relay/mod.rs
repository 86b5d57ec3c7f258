//! In a cluster: getting each request to a node that can answer it. That node checks the request's credential again.
//!
//! `placement.rs` acts on the [`NodePlacement`](crate::route::NodePlacement) that each route declares, and is the place to start.

mod credentials;
mod lists;
mod load_balancing;
mod node;
mod placement;
mod queries;
mod router;

pub use self::credentials::forward_to_credential_holder;
pub use self::node::Relay;
pub use self::placement::place_request;
pub use self::router::{ClusterRouter, LocalNode};
