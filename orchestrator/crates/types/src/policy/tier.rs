//! The tiers of isolation.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A tier is the kind of isolation that a program runs in.
// The variants are ordered from the weakest to the strongest, and compare in that order.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// No isolation, for debugging
    None,
    /// The host's own interpreters, under Landlock and seccomp
    Process,
    /// Namespaces, cgroups and seccomp on the host's kernel
    Container,
    /// A Firecracker microVM
    Vm,
}

impl Tier {
    /// Says whether programs on this tier run in an image. On the other tiers they use the host's own files.
    pub fn has_image(self) -> bool {
        self >= Tier::Container
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Tier::None => "none",
            Tier::Process => "process",
            Tier::Container => "container",
            Tier::Vm => "vm",
        })
    }
}
