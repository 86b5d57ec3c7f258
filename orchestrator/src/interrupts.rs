//! The signals that ask a command to stop.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::exit_code::{HUNG_UP, INTERRUPTED, TERMINATED};

/// `Interrupts` catches SIGINT, SIGTERM and SIGHUP, so that a command can clear up before it exits.
#[derive(Debug)]
pub struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
    /// This is `None` under `nohup`, where SIGHUP stays ignored.
    hangup: Option<Signal>,
}

impl Interrupts {
    /// Starts to catch the signals.
    pub fn new() -> Result<Interrupts> {
        Ok(Interrupts {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: if is_hangup_ignored()? { None } else { Some(signal(SignalKind::hangup())?) },
        })
    }

    /// Waits for the next signal, and returns the exit code that a shell would report for it.
    pub async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.interrupt.recv() => INTERRUPTED,
            _ = self.terminate.recv() => TERMINATED,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => HUNG_UP,
        }
    }

    /// Returns the exit code of `work`. If a signal comes first, this drops `work` and returns the signal's code.
    pub async fn cancel_on_signal(&mut self, work: impl Future<Output = Result<u8>>) -> Result<u8> {
        tokio::select! {
            code = work => code,
            code = self.next() => Ok(code),
        }
    }
}

fn is_hangup_ignored() -> Result<bool> {
    const HANGUP_BIT: u64 = 1;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Ok(ignored.unwrap_or(0) & HANGUP_BIT != 0)
}
