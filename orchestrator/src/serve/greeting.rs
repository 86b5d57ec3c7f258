//! The first thing that a server says: where it listens, and a request to try.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Result;
use flashpan_host::progress::notice;

/// A `KeyLocation` says which file a shell can read the server's key from.
pub enum KeyLocation<'a> {
    Stored(&'a Path),
    /// The key came from the environment, so it must first be written here.
    WriteTo(&'a Path),
}

/// Prints the address and a `curl` command. A log must not hold the key, yet the command must work in any shell of
/// this user's. So unless it goes to a terminal, the command reads the key from a file.
pub fn greet(scheme: &str, listening: SocketAddr, key: &str, key_location: KeyLocation) -> Result<()> {
    let key_word = match key_location {
        _ if io::stderr().is_terminal() => shell_quote(key),
        KeyLocation::Stored(path) => shell_read(path),
        KeyLocation::WriteTo(path) => {
            writeln!(File::options().write(true).create_new(true).mode(0o600).open(path)?, "{key}")?;
            shell_read(path)
        }
    };
    let mut local = listening;
    if local.ip().is_unspecified() {
        local.set_ip(if local.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    notice(&format!(
        "listening on {scheme}://{listening}. Try:\n\n\
         curl -s '{scheme}://{local}/execute' -H X-API-Key:{key_word} -d '{{\"code\": \"print(6*7)\"}}'\n"
    ));
    Ok(())
}

/// Returns a shell word that expands to the contents of the file at `path`.
fn shell_read(path: &Path) -> String {
    format!("\"$(cat {})\"", shell_quote(&path.to_string_lossy()))
}

fn shell_quote(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
