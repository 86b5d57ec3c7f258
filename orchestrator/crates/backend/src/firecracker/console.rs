//! The last output of a guest's serial port and of Firecracker's log. None of it is written to a disk.

use std::collections::VecDeque;
use std::io::PipeReader;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use flashpan_host::{last_lines, lock};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

const TAIL_BYTES: usize = 8 << 10;
const SHOWN_LINES: usize = 15;
const KERNEL_PANIC: &str = "Kernel panic";

/// The pause between reads, so that a guest which floods its console stalls itself rather than the host.
const READ_INTERVAL: Duration = Duration::from_millis(10);

/// A `Console` keeps the last few KiB that a microVM has printed.
#[derive(Debug)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

/// A `ConsoleError` is a microVM's failure, with the last lines of its console.
#[derive(Debug, thiserror::Error)]
pub struct ConsoleError {
    pub cause: String,
    pub last_lines: String,
}

impl ConsoleError {
    /// Returns whether the console shows that the guest's kernel crashed.
    pub fn is_kernel_panic(&self) -> bool {
        self.last_lines.contains(KERNEL_PANIC)
    }
}

impl std::fmt::Display for ConsoleError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.last_lines.as_str() {
            "" => write!(out, "{}; its console is empty", self.cause),
            lines => write!(out, "{}; its console ends:\n{lines}", self.cause),
        }
    }
}

impl Console {
    /// Starts a task that reads `output` until Firecracker ends.
    pub fn follow(output: PipeReader) -> Result<Console> {
        let mut output = pipe::Receiver::from_owned_fd(output.into())?;
        let tail = Arc::new(Mutex::new(VecDeque::new()));
        let console = Console(Arc::clone(&tail));
        tokio::spawn(async move {
            let mut bytes = vec![0; TAIL_BYTES];
            while let Ok(length @ 1..) = output.read(&mut bytes).await {
                append(&tail, &bytes[..length]);
                tokio::time::sleep(READ_INTERVAL).await;
            }
        });
        Ok(console)
    }

    /// Gives the last output of a process that has just ended time to arrive.
    pub async fn wait_for_last_output(&self) {
        tokio::time::sleep(READ_INTERVAL * 10).await;
    }

    /// Returns the last lines, or those up to a kernel panic's reason if there was one.
    pub fn last_lines(&self) -> String {
        let mut tail = lock(&self.0);
        let text = String::from_utf8_lossy(tail.make_contiguous());
        // The dump that follows a panic would push out its reason.
        let panic_end = text.find(KERNEL_PANIC).and_then(|start| Some(start + text[start..].find('\n')?));
        last_lines(text[..panic_end.unwrap_or(text.len())].as_bytes(), SHOWN_LINES)
    }
}

fn append(tail: &Mutex<VecDeque<u8>>, bytes: &[u8]) {
    let mut tail = lock(tail);
    tail.extend(bytes);
    let excess = tail.len().saturating_sub(TAIL_BYTES);
    tail.drain(..excess);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_only_its_end() {
        let console = Console(Arc::default());
        for line in 0..10_000 {
            append(&console.0, format!("line {line}\n").as_bytes());
        }
        assert_eq!(console.0.lock().unwrap().len(), TAIL_BYTES);
        assert!(console.last_lines().starts_with("line 9985\n"));
    }
}
