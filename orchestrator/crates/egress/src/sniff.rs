//! Tells a connection's protocol from the first bytes that the sandbox sends.

use std::io;
use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::metered::MeteredStream;

const MAX_SNIFFED_BYTES: usize = 64 << 10;

const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_METHODS: [&[u8]; 9] =
    [b"GET ", b"HEAD ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"OPTIONS ", b"TRACE ", b"CONNECT "];

/// A `Protocol` is what a connection speaks.
#[derive(Debug, PartialEq)]
pub enum Protocol {
    /// This holds the server name in the ClientHello, if there is one.
    Tls(Option<String>),
    Http,
    Other,
}

/// Reads from the sandbox until the protocol is known, and puts the bytes back to be read again.
pub async fn sniff(client: &mut MeteredStream, server: &TcpStream) -> io::Result<Protocol> {
    let mut bytes = Vec::new();
    let mut greeting = [0];
    let mut reads = 0;
    let protocol = loop {
        if let Some(protocol) = recognise(&bytes)? {
            break protocol;
        }
        // Each look starts afresh, so a trickle is looked at ever less often.
        reads += 1;
        if reads > 4 {
            tokio::time::sleep(Duration::from_millis(reads * 2)).await;
        }
        bytes.reserve(4096);
        tokio::select! {
            // In some protocols the server speaks first.
            _ = server.peek(&mut greeting) => break Protocol::Other,
            read = client.read_buf(&mut bytes) => if read? == 0 { break Protocol::Other },
        }
    };
    client.put_back(bytes);
    Ok(protocol)
}

/// Returns the protocol that starts with `bytes`, or `None` until there are enough bytes to tell.
///
/// A TLS handshake that cannot be parsed is an error of the kind `InvalidData`.
pub fn recognise(bytes: &[u8]) -> io::Result<Option<Protocol>> {
    match bytes {
        // The second byte is the major version.
        [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] => recognise_tls(bytes),
        _ => Ok(recognise_plain(bytes)),
    }
}

fn recognise_plain(bytes: &[u8]) -> Option<Protocol> {
    // Servers pass over empty lines before a request.
    let skipped = bytes.iter().take(64).take_while(|byte| b"\r\n".contains(byte)).count();
    let request = &bytes[skipped..];
    // The method is not enough, since Redis has a `GET` too.
    if let Some(end) = memchr::memchr(b'\n', request) {
        let last_word = request[..end].trim_ascii_end().rsplit(|&byte| byte == b' ').next();
        let is_http = last_word.is_some_and(|word| word.starts_with(b"HTTP/1."));
        return Some(if is_http { Protocol::Http } else { Protocol::Other });
    }
    if bytes.len() > MAX_SNIFFED_BYTES {
        return Some(Protocol::Http);
    }
    let has_method = HTTP_METHODS.iter().any(|method| request.starts_with(method));
    let has_only_empty_lines = skipped > 0 && request.is_empty();
    let may_become_method =
        !has_only_empty_lines && HTTP_METHODS.iter().any(|method| method.starts_with(request));
    if has_method || may_become_method { None } else { Some(Protocol::Other) }
}

fn recognise_tls(bytes: &[u8]) -> io::Result<Option<Protocol>> {
    if bytes.len() > MAX_SNIFFED_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut acceptor = Acceptor::default();
    let mut rest = bytes;
    while !rest.is_empty() {
        acceptor.read_tls(&mut rest)?;
        let accepted =
            acceptor.accept().map_err(|(error, _)| io::Error::new(io::ErrorKind::InvalidData, error))?;
        if let Some(accepted) = accepted {
            return Ok(Some(Protocol::Tls(accepted.client_hello().server_name().map(String::from))));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http_is_known_by_its_whole_first_line_however_it_arrives() {
        let request = b"\r\nGET /a HTTP/1.1\r\n";
        assert_eq!(recognise(request).unwrap(), Some(Protocol::Http));
        assert!((3..request.len()).all(|length| recognise(&request[..length]).unwrap().is_none()));
        for other in [&b"GET key\r\n"[..], b"SSH-2.0-x", b"\0\0\0\x08", b"\r\n", b"\x16\x00"] {
            assert_eq!(recognise(other).unwrap(), Some(Protocol::Other));
        }
    }
}
