//! The agent sets a sandbox's host name, and writes the files in `/etc` that point it at the egress proxy.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_protocol::network;

use crate::sys::files::replace;

/// This is the host name of every sandbox.
pub const HOSTNAME: &str = "sandbox";

/// Points the resolver at the proxy, and trusts the proxy's certificate authority, given in PEM, if it
/// has one.
pub fn use_proxy(authority: Option<&str>) -> Result<()> {
    replace("/etc/resolv.conf", &format!("nameserver {}\n", network::IPV4.gateway))
        .context("setting the resolver")?;
    let Some(authority) = authority else { return Ok(()) };
    let image_bundle = if Path::new(network::CA_BUNDLE_PATH).is_file() {
        fs::read(network::CA_BUNDLE_PATH)?
    } else {
        Vec::new()
    };
    let bundle = format!("{}\n{authority}", String::from_utf8_lossy(&image_bundle));
    replace(network::PROXY_CA_PATH, authority)
        .and_then(|()| replace(network::CA_BUNDLE_PATH, &bundle))
        .context("trusting the proxy's certificate")
}
