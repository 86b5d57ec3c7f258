use std::fmt;

use serde::{Deserialize, Serialize};

/// The kind of wall around a program.
// Weakest first, which is the order that they compare in.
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
    /// No wall, for debugging
    None,
    /// The host's own interpreters, under Landlock and seccomp
    Process,
    /// Namespaces, cgroups and seccomp on the host's kernel
    Container,
    /// A Firecracker microVM
    Vm,
}

impl Tier {
    /// The others use the host's own files.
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
