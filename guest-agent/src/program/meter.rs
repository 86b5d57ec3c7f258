//! What a program has used: from its cgroup, or without one by watching `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use flashpan_confine::process::Reaped;
use flashpan_protocol::{Ending, Exit, GuestLimits, Run, Stop};

use crate::census::{Process, census};
use crate::guest::{Guest, Wall};
use crate::wall::process::DiskWatch;

pub const INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub struct Meter {
    /// What the cgroup had used before the program started.
    cpu_before: Duration,
    refused_before: u64,
    killed_before: u64,
    cpu_reaped: Duration,
    cpu: Duration,
    peak_memory: u64,
    out_of_memory: bool,
    out_of_processes: bool,
    out_of_disk: bool,
    /// Present where nothing but the agent holds the program to its disk limit.
    disk: Option<DiskWatch>,
    /// A limit was passed that the kernel did not hold.
    passed: Option<Stop>,
}

impl Meter {
    pub fn start(guest: &Guest, run: &Run) -> Result<Meter> {
        let cpu_before = guest.cgroup.as_ref().map(|cgroup| cgroup.gauges.cpu()).transpose()?;
        let disk = if let Wall::Host(host) = &guest.wall { Some(host.watch_disk(run)?) } else { None };
        let refused_before = guest.cgroup.as_ref().map_or(Ok(0), |cgroup| cgroup.gauges.refused_forks())?;
        let killed_before = guest.cgroup.as_ref().map_or(Ok(0), |cgroup| cgroup.gauges.memory_kills())?;
        Ok(Meter {
            disk,
            cpu_before: cpu_before.unwrap_or_default(),
            refused_before,
            killed_before,
            ..Meter::default()
        })
    }

    pub fn add(&mut self, child: &Reaped) {
        self.cpu_reaped += child.cpu;
        self.peak_memory = self.peak_memory.max(child.peak_resident_bytes);
    }

    /// `ended` says that the first process has just gone.
    pub fn sample(&mut self, guest: &Guest, limits: &GuestLimits, ended: bool) -> Result<()> {
        match &mut self.disk {
            Some(disk) => self.passed = self.passed.or(disk.is_over(ended).then_some(Stop::Disk)),
            None => self.out_of_disk |= guest.scratch()?.is_full()?,
        }
        if let Some(cgroup) = &guest.cgroup {
            self.cpu = cgroup.gauges.cpu()?.saturating_sub(self.cpu_before);
            self.out_of_memory |= cgroup.gauges.memory_kills()? > self.killed_before;
            self.out_of_processes = cgroup.gauges.refused_forks()? > self.refused_before;
            if !ended {
                let memory = cgroup.gauges.anonymous_bytes()?;
                self.peak_memory = self.peak_memory.max(memory);
                // A container's cgroup has room for its files on top, which is not for this.
                self.out_of_memory |= memory > guest.memory_limit(limits);
            }
            return Ok(());
        }
        let processes = census(guest)?;
        self.cpu = self.cpu.max(self.cpu_reaped + processes.iter().map(|process| process.cpu).sum());
        let tasks = u64::from(ended) + processes.iter().map(|process| process.threads).sum::<u64>();
        // Nothing records a refused fork here, so a full house of several stands for one.
        self.out_of_processes |= tasks >= limits.processes.max(2).into();
        if tasks - u64::from(ended) > limits.processes.into() {
            self.passed.get_or_insert(Stop::Processes);
        }
        let mut memory = processes.iter().map(|process| process.resident).sum();
        if memory > self.peak_memory && processes.len() > 1 {
            memory = processes.iter().map(Process::own_share).sum();
        }
        self.peak_memory = self.peak_memory.max(memory);
        self.out_of_memory = self.peak_memory > guest.memory_limit(limits);
        Ok(())
    }

    pub fn overrun(&self, run: &Run, wall: Duration) -> Option<Stop> {
        if self.out_of_memory {
            Some(Stop::Memory)
        } else {
            self.passed.or((wall >= run.timeout || self.cpu > run.cpu_time).then_some(Stop::Time))
        }
    }

    /// A limit that was passed between two samples counts as much as one that was caught.
    pub fn conclude(&self, run: &Run, ending: Ending, wall: Duration, stop: Option<Stop>) -> Exit {
        Exit {
            ending,
            stop: stop.or_else(|| self.overrun(run, wall)),
            met_disk_limit: self.out_of_disk,
            met_process_limit: self.out_of_processes,
            wall,
            cpu: self.cpu,
            peak_memory_bytes: self.peak_memory,
            unreported: 0,
        }
    }
}

/// The longest that a thread of this process has been kept from a CPU, where the kernel counts that.
pub fn waited(pid: u32) -> Duration {
    let of = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    Duration::from_nanos(threads.filter_map(of).max().unwrap_or(0))
}
