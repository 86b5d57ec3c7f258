//! The languages that programs can be written in: those in `images/languages.toml`, and any that the operator adds.

mod definition;
mod java;
mod placeholders;
mod table;

pub use self::definition::{Language, Tests};
pub use self::placeholders::{ClassPlaceholders, END_MARK_PLACEHOLDER, SandboxPlaceholders};
pub use self::table::{DEFAULT_LANGUAGE, Languages, UnknownLanguage, python};
