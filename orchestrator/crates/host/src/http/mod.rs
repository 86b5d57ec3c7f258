//! The HTTP client for the requests that Flashpan itself makes: to registries, for downloads, and to its own server.

mod builder;
mod download;
mod tls;

pub use self::builder::{client_builder, is_loopback_host};
pub use self::download::{DestinationCheck, DownloadClient, RequestError};
