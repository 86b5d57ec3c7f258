//! The `vm` tier, whose sandboxes are Firecracker microVMs.
//!
//! For each tenant, image and machine configuration, one cold boot makes a base snapshot, and sandboxes are its restores.

mod api;
mod backend;
mod boot;
pub(crate) mod checkpoint;
mod clock;
mod compatibility;
mod console;
mod damage;
mod disk_budget;
mod disk_limiter;
mod idle_trim;
mod initramfs;
mod jail;
mod machine;
pub mod probe;
mod process;
pub mod release;
mod scratch_disk;
mod snapshot_budget;
mod spare;
mod upkeep;
mod vmm;
mod warm_up;
mod working_set;

pub(crate) use self::backend::FirecrackerBackend;
pub(crate) use self::console::ConsoleError;
pub(crate) use self::disk_budget::{DiskBudget, DiskShare};
pub(crate) use self::machine::MachineConfig;
pub(crate) use self::spare::SpareVmm;
pub(crate) use self::vmm::Vmm;
