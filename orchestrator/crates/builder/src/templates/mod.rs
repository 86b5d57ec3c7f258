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
mod uncollected;
mod uploads;

pub use self::build::{BuildStatus, TemplateBuild};
pub use self::catalog::{TemplateCatalog, TemplateTag};
pub use self::error::{MAX_UPLOAD_BYTES, TemplateError};
pub use self::format::timestamp;
pub use self::limits::TemplateResources;
pub use self::name::TemplateName;
pub use self::plan::RequestedPlan;
pub use self::service::TemplateService;
