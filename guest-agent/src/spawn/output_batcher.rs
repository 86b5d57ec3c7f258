//! Small writes to a pipe are gathered for a moment before they are read.
//!
//! A program that does not buffer makes several writes for each line. Without this, each would wake the agent and
//! become a frame, and a caller would get its lines in pieces.

use std::time::{Duration, Instant};

use super::stdio::OutputPipe;

const DELAY: Duration = Duration::from_millis(1);

/// This much output is worth a frame, and is read at once.
const FULL_BATCH_BYTES: u64 = 4096;

/// An `OutputBatcher` decides when the output pipes of one program are read.
#[derive(Debug, Default, Clone, Copy)]
pub enum OutputBatcher {
    #[default]
    Idle,
    /// The pipes are neither polled nor read until this moment.
    Gathering(Instant),
    Due,
}

impl OutputBatcher {
    /// Returns when the batch that is being gathered is due, if there is one.
    pub fn timer(self) -> Option<Instant> {
        match self {
            OutputBatcher::Gathering(until) => Some(until),
            OutputBatcher::Idle | OutputBatcher::Due => None,
        }
    }

    /// Ends the gathering if its time is up. Call this on every turn of the event loop.
    pub fn check_timer(&mut self) {
        if self.timer().is_some_and(|until| until <= Instant::now()) {
            *self = OutputBatcher::Due;
        }
    }

    /// Returns whether `pipes` are to be read now. If they hold only a little, it starts to gather.
    pub fn should_read<'a>(&mut self, pipes: impl Iterator<Item = &'a OutputPipe>) -> bool {
        *self = match *self {
            OutputBatcher::Idle if (1..FULL_BATCH_BYTES).contains(&pipes.map(unread_bytes).sum()) => {
                OutputBatcher::Gathering(Instant::now() + DELAY)
            }
            OutputBatcher::Idle | OutputBatcher::Due => OutputBatcher::Idle,
            gathering => gathering,
        };
        self.timer().is_none()
    }
}

/// Returns how many bytes wait in `pipe`.
pub fn unread_bytes(pipe: &OutputPipe) -> u64 {
    rustix::io::ioctl_fionread(&pipe.reader).unwrap_or(0)
}
