//! Reading standard input for a program.
//!
//! The reading is done on a plain thread, which is left behind if the command ends first. The runtime would wait
//! for a read on one of its own threads.

use std::io::{self, IsTerminal, Read};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_host::spawn_detached;
use flashpan_protocol::CHUNK_BYTES;
use rustix::event::{PollFd, PollFlags};
use tokio::sync::mpsc;

const MAX_BYTES: u64 = 64 << 20;

/// The user is told that Flashpan is waiting for input after this long without any.
const SILENCE_BEFORE_HINT: Duration = Duration::from_secs(2);

/// Reads all of standard input as text. A terminal counts as empty.
pub async fn read_to_string() -> Result<String> {
    const LIMITS: &str = "input for a server, or for validation, must be UTF-8 and at most 64 MiB";
    spawn_detached(|| {
        let stdin = io::stdin();
        let mut text = String::new();
        if stdin.is_terminal() {
            return Ok(text);
        }
        let timeout = SILENCE_BEFORE_HINT.try_into()?;
        if rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&timeout))? == 0 {
            eprintln!("flashpan: waiting for standard input to end; if there is none, add `</dev/null`");
        }
        stdin.take(MAX_BYTES + 1).read_to_string(&mut text).context(LIMITS)?;
        ensure!(text.len() as u64 <= MAX_BYTES, LIMITS);
        Ok(text)
    })
    .await
}

/// Streams standard input. Returns `None` in the background of a terminal, where a read would stop this process.
pub fn stream_chunks() -> Option<mpsc::Receiver<Vec<u8>>> {
    if io::stdin().is_terminal() && is_in_background() {
        return None;
    }
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
    });
    Some(chunks)
}

fn is_in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}
