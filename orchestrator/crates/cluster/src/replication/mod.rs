//! Keeps a home's API keys and named images the same as the cluster's, whichever side changes.
//!
//! The home's `cluster.json` has a digest of each item as it was when both sides last agreed. As in a three-way merge,
//! that tells which side has changed the item.

mod image_sync;
mod images;
mod keys;
mod migration;
pub(crate) mod plan;
mod replicator;
mod sync_loop;
pub(crate) mod sync_state;

pub use self::keys::wait_for_key_replication;
pub(crate) use self::migration::migrate_templates;
pub use self::replicator::Replicator;
