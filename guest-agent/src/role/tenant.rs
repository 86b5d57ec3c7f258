//! A tenant's user namespace, which encloses all of that tenant's containers.
//!
//! The kernel charges inotify instances and watches, processes, pending signals, message queues and locked shared memory
//! at every level of user namespaces, and in the end to the owner of the outermost. So where the server is root, that
//! namespace has an owner of the tenant's own. Any other server must own it, and holds each tenant to half of each quota.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use flashpan_confine::idmap;
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::{self, Namespaces};
use flashpan_confine::process::exit_forked;
use flashpan_protocol::{TenantEntry, UserNamespaceConfig};
use rustix::process::{Resource, Rlimit, Uid, WaitOptions, getrlimit, setrlimit};
use rustix::thread::{CapabilitiesSecureBits, LinkNameSpaceType};

use super::namespaces;

/// These quotas bind each user of the namespace in which they are set. Programs can make neither namespaces nor
/// fanotify groups, which the other files there count.
const SYSCTL_QUOTAS: [&str; 2] =
    ["/proc/sys/user/max_inotify_instances", "/proc/sys/user/max_inotify_watches"];

/// These limits, as they are when a user namespace is made, bind the total of all the namespaces that its maker owns.
const RLIMIT_QUOTAS: [Resource; 4] =
    [Resource::Nproc, Resource::Sigpending, Resource::Msgqueue, Resource::Memlock];

/// Makes a user namespace, and stays in it until the host has opened it and hangs up.
pub fn make_user_namespace() -> Result<u8> {
    let host = IpcSocket::from_stdin()?;
    let (config, _) = host.receive::<UserNamespaceConfig>()?;
    let made = match config.owner {
        Some(owner) => unshare_as(owner),
        None => unshare_with_half_quotas(),
    };
    report(&host, &made)?;
    made?;
    // The host sends nothing more, so this ends in an error when it hangs up.
    let _ = host.receive::<()>();
    Ok(0)
}

fn unshare_as(owner: u32) -> Result<()> {
    // Some hosts let only a process with capabilities make a user namespace.
    rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(owner), Uid::ROOT).context("changing uid")?;
    Ok(namespace::unshare(Namespaces::NEWUSER)?)
}

fn unshare_with_half_quotas() -> Result<()> {
    // A kernel without inotify has no such files.
    let quotas = SYSCTL_QUOTAS.map(|path| Some((path, fs::read_to_string(path).ok()?)));
    namespace::unshare(Namespaces::NEWUSER)?;
    for (path, whole) in quotas.into_iter().flatten() {
        let half = whole.trim().parse::<u64>()?.div_ceil(2);
        fs::write(path, half.to_string()).with_context(|| format!("writing {path}"))?;
    }
    Ok(())
}

/// Enters a new user namespace inside the tenant's, and the [`namespaces::PRIVATE`] namespaces. Returns the mount of the
/// image that the host has made for the tenant's ids, if it has.
pub fn enter(host: &IpcSocket) -> Result<Option<OwnedFd>> {
    let (entry, descriptors) = host.receive::<TenantEntry>()?;
    let mut descriptors = descriptors.into_iter();
    let tenant = descriptors.next().context("the tenant's user namespace is missing")?;
    let entered = enter_inside(&tenant, &entry);
    report(host, &entered)?;
    entered?;
    Ok(descriptors.next())
}

fn enter_inside(tenant: &OwnedFd, entry: &TenantEntry) -> Result<()> {
    rustix::thread::move_into_link_name_space(tenant.as_fd(), Some(LinkNameSpaceType::User))
        .context("entering the tenant's user namespace")?;

    // Only a process in the enclosing namespace may map a range of ids, so a child stays behind to do that.
    let own_pid = std::process::id();
    let (mut unshared_reader, mut unshared_writer) = io::pipe()?;
    let Some(mapper) = namespace::fork_into(Namespaces::empty())? else {
        drop(unshared_writer);
        let map = format!("0 0 {}", entry.id_count);
        let is_mapped =
            unshared_reader.read_exact(&mut [0]).is_ok() && idmap::write_maps(own_pid, &map, &map).is_ok();
        exit_forked(u8::from(!is_mapped))
    };
    let unshared = unshare_private(entry.shares_quotas).and_then(|()| unshared_writer.write_all(&[0]));
    drop(unshared_writer);
    let (_, status) = rustix::process::waitpid(Some(mapper), WaitOptions::empty())?.context("no status")?;
    unshared?;
    ensure!(status.exit_status() == Some(0), "the ids could not be mapped");
    Ok(())
}

fn unshare_private(shares_quotas: bool) -> io::Result<()> {
    let halved = if shares_quotas { &RLIMIT_QUOTAS[..] } else { &[] };
    let usual: Vec<_> = halved.iter().map(|&resource| (resource, getrlimit(resource))).collect();
    for &(resource, limit) in &usual {
        setrlimit(resource, Rlimit { current: limit.current.map(|whole| whole.div_ceil(2)), ..limit })?;
    }
    namespace::unshare(Namespaces::NEWUSER | namespaces::PRIVATE)?;
    for (resource, limit) in usual {
        setrlimit(resource, limit)?;
    }
    Ok(())
}

fn report(host: &IpcSocket, outcome: &Result<()>) -> io::Result<()> {
    host.send(&outcome.as_ref().map_err(|error| format!("{error:#}")), &[])
}
