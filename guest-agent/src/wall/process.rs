//! The supervisor of a program that runs on the host: the `process` and `none` tiers.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use flashpan_confine::cgroup::Gauges;
use flashpan_confine::landlock::Grant;
use flashpan_confine::process::Reaper;
use flashpan_confine::tube::Tube;
use flashpan_protocol::{Access, GuestPath, Node, ProcessConfig, Restrictions, Run};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;

use crate::fault::misfit;
use crate::guest::{Cgroup, Guest, Wall};
use crate::scratch::Scratch;
use crate::server::Server;
use crate::tree;
use crate::upload::Upload;

/// All of the host that a confined program may read.
const READABLE: &str = "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ld.so.cache /etc/localtime \
    /etc/timezone /etc/passwd /etc/group /etc/nsswitch.conf /etc/os-release /etc/mime.types /etc/terminfo \
    /etc/ssl/certs /etc/ssl/openssl.cnf /etc/crypto-policies /etc/python3* /proc/cpuinfo /proc/meminfo \
    /sys/devices/system/cpu /dev/random /dev/urandom";
const DEVICES: [&str; 3] = ["/dev/null", "/dev/zero", "/dev/full"];

/// The program's own directories besides the workspace, with the variables that name them.
const PLACES: [(&str, &str); 2] = [("HOME", "home"), ("TMPDIR", "tmp")];

const MAX_ENTRIES: usize = 131_072;

#[derive(Debug)]
pub struct Host {
    pub dir: PathBuf,
    pub confined: bool,
    pub user: Option<u32>,
    hidden: Vec<PathBuf>,
}

pub fn supervise() -> Result<u8> {
    let (config, descriptors) = Tube::from_stdin()?.receive::<ProcessConfig>()?;
    let ProcessConfig { dir, confined, hidden, user, cgroup, guest: mut config } = config;
    let mut descriptors = descriptors.into_iter();
    let socket = descriptors.next().context("the agent's socket is missing")?;
    let gauges = cgroup.then(|| Gauges::take(&mut descriptors)).transpose()?;
    let cgroup = gauges.map(|gauges| Cgroup { gauges, entrances: descriptors.collect() });

    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if user.is_some() {
        rustix::thread::set_thread_groups(&[]).context("dropping groups")?;
    }
    config.env.extend(PLACES.map(|(name, place)| (name.into(), dir.join(place).display().to_string())));
    let host = Host { dir: dir.clone(), confined, user, hidden };
    fs::create_dir(host.shared_memory())?;
    fs::set_permissions(host.shared_memory(), Permissions::from_mode(0o700))?;
    let mut guest = Guest::new(config, Wall::Host(host), cgroup);
    for place in PLACES.map(|(_, place)| place).into_iter().chain(["workspace"]) {
        Upload::create(&guest, &GuestPath::new(&format!("/{place}"))?, &Node::Dir { mode: 0o700 })?;
    }
    guest.scratch = Some(Scratch::sized_already(&dir)?);
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let served = Server::new(guest, Reaper::new()?).serve_one(socket);
    // Done here so that nothing is left even if the host was killed. The program may have locked some of it.
    let _ = tree::walk(&dir, usize::MAX, |path, metadata| {
        let _ = metadata.is_dir().then(|| fs::set_permissions(path, Permissions::from_mode(0o700)));
    });
    fs::remove_dir_all(&dir)?;
    served.map(|_| 0)
}

impl Host {
    pub fn shared_memory(&self) -> PathBuf {
        self.dir.join("shm")
    }

    /// A share that has another path in the sandbox is reached by a link.
    pub fn link_shares(&self, guest: &Guest, asked: &Restrictions) -> Result<()> {
        for (real, path, _) in
            asked.lent.iter().filter(|(_, path, _)| path.below(&GuestPath::workspace()).is_some())
        {
            Upload::create(
                guest,
                path,
                &Node::Link { target: real.to_str().context("a share's path is not text")?.into() },
            )?;
        }
        Ok(())
    }

    /// What the program may touch, and the holes in that.
    pub fn reach(&self, guest: &Guest, asked: &Restrictions) -> (Vec<(PathBuf, Grant)>, Vec<PathBuf>) {
        let system =
            READABLE.split_whitespace().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
        let mut grants: Vec<_> =
            system.filter_map(|path| Some((path.canonicalize().ok()?, Grant::Read))).collect();
        grants.extend(DEVICES.map(|device| (device.into(), Grant::Write)));
        let own = if asked.read_only_root { Grant::Read } else { Grant::Write };
        grants.extend(PLACES.map(|(_, place)| (self.dir.join(place), own)));
        grants.extend([
            (self.dir.join("support"), Grant::Read),
            (guest.locate(&GuestPath::workspace()), Grant::Write),
        ]);

        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut hidden: Vec<_> = self.hidden.iter().map(|path| real(path)).collect();
        // A share was named on purpose, so only `blocked` makes a hole in one.
        let lent = || asked.lent.iter().map(|(path, ..)| path);
        hidden.retain(|hole| {
            grants.iter().any(|(path, _)| hole.starts_with(path))
                && !lent().any(|share| share.starts_with(hole))
        });
        hidden.extend(asked.blocked.iter().map(|path| match path.below(&GuestPath::workspace()) {
            Some(_) => real(&guest.locate(path)),
            None => real(path.as_ref()),
        }));
        let grant = |access| if access == Access::ReadWrite { Grant::Write } else { Grant::Read };
        grants.extend(asked.lent.iter().map(|(path, _, access)| (path.clone(), grant(*access))));
        (grants, hidden)
    }

    pub fn watch_disk(&self, run: &Run) -> Result<DiskWatch> {
        let lent = run.restrictions.lent.iter().filter(|(.., access)| *access == Access::ReadWrite);
        let lent: Vec<_> = lent.map(|(path, ..)| path.clone()).collect();
        let too_many = || {
            misfit(format!("a writable share has over {MAX_ENTRIES} entries, too many to watch; share less"))
        };
        let limit = run.limits.disk_bytes + usage(&lent).with_context(too_many)?;
        let mut watch =
            DiskWatch { places: [lent, vec![self.dir.clone()]].concat(), limit, due: Instant::now() };
        if watch.is_over(true) { Err(Errno::NOSPC.into()) } else { Ok(watch) }
    }
}

/// Adds up a program's files, where no file system of its own does.
#[derive(Debug)]
pub struct DiskWatch {
    places: Vec<PathBuf>,
    limit: u64,
    due: Instant,
}

impl DiskWatch {
    /// Unless told to look `now`, it spends at most a tenth of the time looking.
    pub fn is_over(&mut self, now: bool) -> bool {
        let started = Instant::now();
        if !now && started < self.due {
            return false;
        }
        let used = usage(&self.places);
        self.due = started + 10 * started.elapsed();
        used.unwrap_or(u64::MAX) > self.limit
    }
}

/// `None` if there are too many files to count.
fn usage(places: &[PathBuf]) -> Option<u64> {
    let mut bytes = 0;
    for place in places {
        let mut entries = 0;
        // Files come and go as it runs.
        let _ = tree::walk(place, MAX_ENTRIES, |_, metadata| {
            bytes += metadata.blocks() * 512;
            entries += 1;
        });
        if entries >= MAX_ENTRIES {
            return None;
        }
    }
    Some(bytes)
}
