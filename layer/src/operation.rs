//! This module defines the request with which the host has the agent work on a tree.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::prepare::PrepareConfig;
use crate::unpack::UnpackLimits;

/// A `TreeOperation` is something that the agent does to a tree, as root of the tree's user namespace and with the
/// tree as its `/`. An operation that reads or writes a tar comes with a stream for it.
#[derive(Debug, Serialize, Deserialize)]
pub enum TreeOperation {
    /// Applies the layer in the stream. The answer is a [`crate::UnpackReport`].
    Apply(UnpackLimits),
    /// Writes the whole tree to the stream.
    Pack,
    /// Writes the sources of a `COPY` to the stream. The answer is [`crate::select::MatchedSources::is_one_file`].
    Copy(Vec<String>),
    /// Asks which of these paths are directories. The answer is [`crate::is_dir`] of each.
    AreDirs(Vec<PathBuf>),
    /// Looks up `USER[:GROUP]`. The answer is an [`crate::account::Account`].
    Account(String),
    /// Makes the directories that a sandbox mounts on.
    #[serde(rename = "MountPoints")]
    MakeMountPoints,
    /// Adds what sandboxes rely on. The answer describes the prepared tree.
    #[serde(rename = "Furnish")]
    Prepare(PrepareConfig),
    /// Asks for the tree's size. The answer is the bytes that its files take on disk.
    Measure,
    /// Flushes the tree to the disk.
    Flush,
}
