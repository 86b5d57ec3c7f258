//! Templates are images that a caller with an API key builds through E2B's API. docs/templates.md has the limits.
//!
//! `service` takes the requests and spawns a `build_task` for each build. That task has `execute` turn the `plan` into
//! an image, and names the image in the owner's `catalog`.

mod archive;
mod base_image;
mod build;
mod build_log;
mod build_task;
mod catalog;
mod environment;
mod error;
mod execute;
mod format;
mod limits;
mod name;
mod plan;
mod service;
mod uploads;

pub use self::build::{Job, Status};
pub use self::catalog::{Tagged, TemplateCatalog};
pub use self::error::{Error, MAX_UPLOAD};
pub use self::format::timestamp;
pub use self::limits::Size;
pub use self::name::Name;
pub use self::plan::RequestedPlan;
pub use self::service::Templates;
