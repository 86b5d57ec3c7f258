//! A long-lived sandbox's agent does some work that the host does not ask for.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::PollFd;

use super::nested_cells::NestedCellListener;
use super::offline_resolver::OfflineResolver;
use super::setup::LongLivedSetup;
use super::usage;
use crate::guest::{Guest, GuestIsolation};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A `BackgroundTasks` answers DNS queries, starts nested cells, and enforces a container's memory limit.
#[derive(Debug)]
pub struct BackgroundTasks {
    pub resolver: OfflineResolver,
    nested_cells: Option<NestedCellListener>,
    /// This is `None` in a microVM, whose kernel enforces the memory limit.
    next_memory_check: Option<Instant>,
}

impl BackgroundTasks {
    /// Opens the sockets that the sandbox's own code can reach.
    pub fn start(guest: &Guest, setup: &LongLivedSetup) -> Result<BackgroundTasks> {
        let resolver = OfflineResolver::open();
        let restrictions = &setup.settings.restrictions;
        let mut nested_cells = None;
        // A nested cell would be a way round either of these restrictions.
        if guest.shared_root_mounts.is_some() && !restrictions.no_spawn && restrictions.commands.is_none() {
            nested_cells = Some(NestedCellListener::open().context("listening for cells")?);
        }
        let next_memory_check = match guest.isolation {
            GuestIsolation::Vm(_) => None,
            _ => Some(Instant::now()),
        };
        Ok(BackgroundTasks { resolver, nested_cells, next_memory_check })
    }

    /// Returns what the event loop must poll for.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.resolver.poll_fd().into_iter().chain(self.nested_cells.iter().map(NestedCellListener::poll_fd))
    }

    /// Returns when [`BackgroundTasks::run_once`] must be called even if no socket is readable.
    pub fn next_timer(&self) -> Option<Instant> {
        self.next_memory_check
    }

    /// Answers one query, accepts one request for a cell, and checks the memory, as far as each is due.
    pub fn run_once(&mut self, guest: &Guest, setup: &LongLivedSetup) {
        self.resolver.answer_one();
        if let Some(nested_cells) = &mut self.nested_cells {
            nested_cells.accept_one(guest, setup);
        }
        if self.next_memory_check.is_some_and(|due| due <= Instant::now()) {
            // What cannot be read now is read at the next check.
            let _ = usage::enforce_memory_limit(guest, guest.memory_limit(&setup.settings.limits));
            self.next_memory_check = Some(Instant::now() + MEMORY_CHECK_INTERVAL);
        }
    }
}
