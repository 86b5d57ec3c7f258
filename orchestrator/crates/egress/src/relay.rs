//! Carrying one TCP connection. Its first bytes say how: TLS and HTTP name a host, which must be allowed
//! too, since one address may serve many.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use flashpan_types::policy::plain_name;
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::http::Exchange;
use super::judge::{Denied, Judge, Target};
use super::metered::{self, Metered};
use super::tls::Tls;

const DIAL_PATIENCE: Duration = Duration::from_secs(10);
const MAX_OPENING: usize = 64 << 10;

const TLS_HANDSHAKE: u8 = 0x16;
const METHODS: [&[u8]; 9] =
    [b"GET ", b"HEAD ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"OPTIONS ", b"TRACE ", b"CONNECT "];

#[derive(Debug, PartialEq)]
pub(super) enum Opening {
    /// With the name that it asks for.
    Tls(Option<String>),
    Http,
    Other,
}

pub async fn serve(listener: TcpListener, judge: Arc<Judge>, tls: Arc<Tls>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The host is out of descriptors, for now.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        match stream.local_addr().map_err(|_| Denied).and_then(|dialled| judge.admit(dialled)) {
            Ok(target) => {
                drop(connections.spawn(carry(stream, target, Arc::clone(&judge), Arc::clone(&tls))))
            }
            Err(Denied) => metered::spoil(&stream),
        }
    }
}

/// Dials the addresses that were checked, and never the name.
pub async fn dial(target: &Target, judge: &Judge) -> Result<TcpStream, Denied> {
    let mut failure = io::Error::from(io::ErrorKind::TimedOut);
    for &address in &target.addresses {
        match tokio::time::timeout(DIAL_PATIENCE, TcpStream::connect((address, target.port))).await {
            Ok(Ok(stream)) => return Ok(without_delay(stream)),
            Ok(Err(error)) => failure = error,
            Err(_) => {}
        }
    }
    Err(judge.deny(
        "connect",
        &target.label(),
        "unreachable",
        &format!("it is allowed, but did not answer: {failure}"),
    ))
}

fn without_delay(stream: TcpStream) -> TcpStream {
    // A failure costs only latency.
    let _ = stream.set_nodelay(true);
    stream
}

async fn carry(stream: TcpStream, target: Target, judge: Arc<Judge>, tls: Arc<Tls>) {
    let mut client = Metered::new(without_delay(stream), Arc::clone(&judge), target.label());
    let Ok(mut server) = dial(&target, &judge).await else { return client.spoil() };
    let opening = match read_opening(&mut client, &server).await {
        Ok(opening) => opening,
        Err(error) => {
            if error.kind() == io::ErrorKind::InvalidData {
                let message =
                    format!("the proxy cannot tell what host it names; use TLS 1.2 or later: {error}");
                judge.deny("connect", &target.label(), "tls", &message);
            }
            return client.spoil();
        }
    };

    let has_secret = judge.network.secrets.iter().any(|secret| secret.is_for(&target.host, target.port));
    match opening {
        Opening::Http => return Exchange::new(target, judge, None, server).serve(client).await,
        Opening::Tls(_) if has_secret => {
            match tls.accept(&target.host, client).await {
                Ok(client) => Exchange::new(target, judge, Some(tls), server).serve(client).await,
                Err(error) => {
                    let message = format!(
                        "the program must trust the proxy's certificate for a secret to be added: {error}"
                    );
                    judge.deny("connect", &target.label(), "tls", &message);
                }
            }
            return;
        }
        Opening::Tls(Some(name)) if check_claim(&judge, &target, "connect", &name).is_err() => {
            return client.spoil();
        }
        Opening::Tls(_) | Opening::Other => {}
    }
    if tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 32 << 10, 32 << 10).await.is_err() {
        client.spoil();
    }
}

/// An address was allowed whatever it serves. A name was not allowed to stand in for another.
pub fn check_claim(judge: &Judge, target: &Target, kind: &str, claimed: &str) -> Result<(), Denied> {
    if !target.is_named {
        return Ok(());
    }
    let name = plain_name(claimed).unwrap_or_else(|| claimed.escape_default().take(253).collect());
    judge.check_name(kind, &name, Some(target.port))
}

/// Leaves what it read to be read again.
async fn read_opening(client: &mut Metered, server: &TcpStream) -> io::Result<Opening> {
    let (mut bytes, mut greeting, mut reads) = (Vec::new(), [0], 0);
    let opening = loop {
        if let Some(opening) = recognise(&bytes)? {
            break opening;
        }
        // Each look starts afresh, so a trickle is looked at ever less often.
        reads += 1;
        if reads > 4 {
            tokio::time::sleep(Duration::from_millis(reads * 2)).await;
        }
        bytes.reserve(4096);
        tokio::select! {
            // In some protocols the server speaks first.
            _ = server.peek(&mut greeting) => break Opening::Other,
            read = client.read_buf(&mut bytes) => if read? == 0 { break Opening::Other },
        }
    };
    client.put_back(bytes);
    Ok(opening)
}

/// `None` until there are enough bytes to tell.
pub(super) fn recognise(bytes: &[u8]) -> io::Result<Option<Opening>> {
    if bytes.first() != Some(&TLS_HANDSHAKE) || bytes.get(1).is_some_and(|&major| major != 3) {
        // Servers pass over empty lines before a request.
        let start = bytes.iter().take(64).take_while(|byte| b"\r\n".contains(byte)).count();
        let could_be_http = METHODS.iter().any(|method| method.starts_with(&bytes[start..]))
            && (start == 0 || start < bytes.len());
        let is_http = METHODS.iter().any(|method| bytes[start..].starts_with(method));
        // Redis has a `GET` too.
        let line =
            bytes[start..].split_inclusive(|&byte| byte == b'\n').next().filter(|line| line.ends_with(b"\n"));
        return Ok(match line {
            Some(line) => Some(
                if line
                    .trim_ascii_end()
                    .rsplit(|&byte| byte == b' ')
                    .next()
                    .is_some_and(|word| word.starts_with(b"HTTP/1."))
                {
                    Opening::Http
                } else {
                    Opening::Other
                },
            ),
            None if bytes.len() > MAX_OPENING => Some(Opening::Http),
            None if is_http || could_be_http => None,
            None => Some(Opening::Other),
        });
    }
    let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
    while !rest.is_empty() && bytes.len() <= MAX_OPENING {
        acceptor.read_tls(&mut rest)?;
        if let Some(accepted) =
            acceptor.accept().map_err(|(error, _)| io::Error::new(io::ErrorKind::InvalidData, error))?
        {
            return Ok(Some(Opening::Tls(accepted.client_hello().server_name().map(String::from))));
        }
    }
    if bytes.len() > MAX_OPENING { Err(io::ErrorKind::InvalidData.into()) } else { Ok(None) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http_is_known_by_its_whole_first_line_however_it_arrives() {
        let request = b"\r\nGET /a HTTP/1.1\r\n";
        assert_eq!(recognise(request).unwrap(), Some(Opening::Http));
        assert!((3..request.len()).all(|length| recognise(&request[..length]).unwrap().is_none()));
        for other in [&b"GET key\r\n"[..], b"SSH-2.0-x", b"\0\0\0\x08", b"\r\n", b"\x16\x00"] {
            assert_eq!(recognise(other).unwrap(), Some(Opening::Other));
        }
    }
}
