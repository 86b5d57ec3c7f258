//! The end of what a guest's serial port and Firecracker's log have said. Nothing of it reaches a disk.

use std::collections::VecDeque;
use std::io::PipeReader;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use flashpan_host::last_lines;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

const KEPT_BYTES: usize = 8 << 10;
const SHOWN_LINES: usize = 15;

/// Between reads, so that a guest which floods its console stalls itself rather than the host.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    /// Reads until Firecracker ends.
    pub fn follow(output: PipeReader) -> Result<Console> {
        let mut output = pipe::Receiver::from_owned_fd(output.into())?;
        let kept = Arc::new(Mutex::new(VecDeque::new()));
        let console = Console(Arc::clone(&kept));
        tokio::spawn(async move {
            let mut bytes = vec![0; KEPT_BYTES];
            while let Ok(length @ 1..) = output.read(&mut bytes).await {
                keep(&kept, &bytes[..length]);
                tokio::time::sleep(PAUSE).await;
            }
        });
        Ok(console)
    }

    /// Gives the last words of a process that has just ended time to arrive.
    pub async fn settle(&self) {
        tokio::time::sleep(PAUSE * 10).await;
    }

    pub fn last_lines(&self) -> String {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(kept.make_contiguous());
        // The dump that follows a panic would push out its reason.
        let panic_end = text.find("Kernel panic").and_then(|start| Some(start + text[start..].find('\n')?));
        last_lines(text[..panic_end.unwrap_or(text.len())].as_bytes(), SHOWN_LINES)
    }
}

fn keep(kept: &Mutex<VecDeque<u8>>, bytes: &[u8]) {
    let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
    kept.extend(bytes);
    let excess = kept.len().saturating_sub(KEPT_BYTES);
    kept.drain(..excess);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_only_its_end() {
        let console = Console(Arc::default());
        (0..10_000).for_each(|line| keep(&console.0, format!("line {line}\n").as_bytes()));
        assert_eq!(console.0.lock().unwrap().len(), KEPT_BYTES);
        assert!(console.last_lines().starts_with("line 9985\n"));
    }
}
