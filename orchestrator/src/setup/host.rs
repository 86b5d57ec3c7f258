//! `flashpan setup --host` makes the few changes that let an ordinary user run containers and microVMs.

use std::fmt;
use std::fs;
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashpan_confine::idmap::{self, RANGE_SIZE};
use flashpan_host::{env_var, helper, is_root, setup_host_cure, spawn_detached, tools};

const APPARMOR_PROFILE_PATH: &str = "/etc/apparmor.d/flashpan";

/// `useradd` hands out subordinate ids from this one up.
const FIRST_SUBORDINATE_ID: u32 = 100_000;

/// These are the flags that go with `--host`.
#[derive(Debug, clap::Args)]
pub struct HostSetupArgs {
    /// The user who will run Flashpan (default: the one who ran sudo)
    #[arg(long, requires = "host")]
    user: Option<String>,
    /// Show the changes and make none
    #[arg(long, requires = "host")]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, requires = "host")]
    yes: bool,
}

/// `HostNeeds` are what this host lacks for one user.
#[derive(Debug, Default)]
struct HostNeeds {
    user: String,
    packages: Vec<&'static str>,
    /// The AppArmor profile's text, if one is needed and is not installed as it should be.
    profile: Option<String>,
    /// The user must join the group that may open /dev/kvm.
    kvm_group: bool,
    id_ranges: Vec<SubordinateIds>,
}

/// `SubordinateIds` are a free range of uids or gids to grant.
#[derive(Debug)]
struct SubordinateIds {
    usermod_flag: &'static str,
    first: u32,
}

/// A `HostChange` is one step, which is shown to the user before it is made.
#[derive(Debug, PartialEq)]
enum HostChange {
    Run(Vec<String>),
    Write { path: PathBuf, text: String },
}

/// Shows the changes that this host needs, asks if there is a terminal, and makes them.
pub async fn set_up_host(args: HostSetupArgs) -> Result<()> {
    ensure!(is_root() || args.dry_run, "changing the host needs root; {}", setup_host_cure());
    let user = match args.user.or_else(|| env_var("SUDO_USER")) {
        Some(user) => user,
        None => run_id(&["-un"])?,
    };
    let needs = HostNeeds::survey(user)?;
    let changes = needs.changes();
    if changes.is_empty() {
        println!("This host needs no changes for {}.", needs.user);
        return Ok(());
    }
    println!("Changes for {}:", needs.user);
    for change in &changes {
        println!("  {change}");
    }
    if args.dry_run {
        return Ok(());
    }
    if !args.yes && std::io::stdin().is_terminal() {
        ensure!(confirm().await?, "nothing was changed");
    }
    for change in &changes {
        change.make().with_context(|| change.to_string())?;
    }
    println!("Done.{}", if needs.kvm_group { " Log in again for the kvm group to take effect." } else { "" });
    Ok(())
}

async fn confirm() -> Result<bool> {
    eprint!("Make them? [y/N] ");
    let answer = spawn_detached(|| Ok(std::io::stdin().lines().next().transpose()?)).await?;
    Ok(answer.is_some_and(|line| line.trim().starts_with(['y', 'Y'])))
}

/// Returns what `id` prints. Unlike /etc/passwd, it also knows the users of a directory service.
fn run_id(arguments: &[&str]) -> Result<String> {
    let output = Command::new("id").args(arguments).output().context("running id")?;
    ensure!(
        output.status.success(),
        "there is no user {:?}; name one with --user",
        arguments[arguments.len() - 1]
    );
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

impl HostNeeds {
    fn survey(user: String) -> Result<HostNeeds> {
        let programs =
            [tools::FOR_IMAGES, tools::FOR_DISKS, tools::FOR_KERNEL, tools::FOR_SUBORDINATE_IDS].concat();
        let uid = run_id(&["-u", "--", &user])?;
        let mut needs =
            HostNeeds { packages: tools::missing_packages(&programs), user, ..HostNeeds::default() };
        if uid == "0" {
            return Ok(needs);
        }
        if helper::apparmor_restricts_namespaces() {
            let profile = apparmor_profile(&std::env::current_exe()?.to_string_lossy())?;
            if !fs::read_to_string(APPARMOR_PROFILE_PATH).is_ok_and(|installed| installed == profile) {
                needs.profile = Some(profile);
            }
        }
        let groups = run_id(&["-nG", "--", &needs.user])?;
        let is_kvm_restricted = fs::metadata("/dev/kvm").is_ok_and(|device| device.mode() & 0o006 != 0o006);
        needs.kvm_group = is_kvm_restricted && !groups.split(' ').any(|group| group == "kvm");
        for (path, usermod_flag) in [("/etc/subuid", "--add-subuids"), ("/etc/subgid", "--add-subgids")] {
            let granted = fs::read_to_string(path).unwrap_or_default();
            if idmap::subordinate_range(&granted, &[&needs.user, &uid]).is_none() {
                needs.id_ranges.push(SubordinateIds { usermod_flag, first: free_range(&granted) });
            }
        }
        Ok(needs)
    }

    fn changes(&self) -> Vec<HostChange> {
        let run = |words: &[&str]| HostChange::Run(words.iter().map(|&word| word.into()).collect());
        let mut changes = Vec::new();
        if !self.packages.is_empty() {
            changes.push(run(&["apt-get", "update"]));
            let install = ["apt-get", "install", "-y", "--no-install-recommends"];
            changes.push(run(&[&install, &self.packages[..]].concat()));
        }
        if let Some(profile) = &self.profile {
            changes.push(HostChange::Write { path: APPARMOR_PROFILE_PATH.into(), text: profile.clone() });
            changes.push(run(&["apparmor_parser", "--replace", APPARMOR_PROFILE_PATH]));
        }
        if self.kvm_group {
            changes.push(run(&["groupadd", "--force", "--system", "kvm"]));
            changes.push(run(&["usermod", "--append", "--groups", "kvm", "--", &self.user]));
            // udev does the same at every boot.
            changes.push(run(&["chgrp", "kvm", "/dev/kvm"]));
            changes.push(run(&["chmod", "g+rw", "/dev/kvm"]));
        }
        for SubordinateIds { usermod_flag, first } in &self.id_ranges {
            let range = format!("{first}-{}", first + RANGE_SIZE - 1);
            changes.push(run(&["usermod", usermod_flag, &range, "--", &self.user]));
        }
        changes
    }
}

/// Returns a profile that confines nothing. It only lets this one program, and what it starts, use user namespaces.
fn apparmor_profile(program: &str) -> Result<String> {
    let is_literal = |c: char| !c.is_control() && !"\"\\*?[]{}^@".contains(c);
    ensure!(
        program.chars().all(is_literal),
        "AppArmor would read {program:?} as a pattern; move the program"
    );
    Ok(format!("abi <abi/4.0>,\n\nprofile flashpan \"{program}\" flags=(unconfined) {{\n  userns,\n}}\n"))
}

/// Returns the first id of the lowest range that overlaps none of those in `granted`.
fn free_range(granted: &str) -> u32 {
    let mut taken: Vec<_> =
        idmap::subordinate_entries(granted).map(|(_, first, count)| (first, count)).collect();
    taken.sort_unstable();
    taken.into_iter().fold(FIRST_SUBORDINATE_ID, |free, (first, count)| {
        if free.saturating_add(RANGE_SIZE) <= first { free } else { free.max(first.saturating_add(count)) }
    })
}

impl HostChange {
    fn make(&self) -> Result<()> {
        match self {
            HostChange::Write { path, text } => fs::write(path, text)?,
            HostChange::Run(words) => {
                let mut command = Command::new(&words[0]);
                command
                    .args(&words[1..])
                    .env("PATH", tools::search_path())
                    .env("DEBIAN_FRONTEND", "noninteractive");
                let status = command.stdout(std::io::stderr()).status()?;
                // One unreachable third-party source should not stop the rest.
                ensure!(status.success() || words[1] == "update", "it failed ({status})");
            }
        }
        Ok(())
    }
}

impl fmt::Display for HostChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            HostChange::Run(words) => write!(out, "run {}", words.join(" ")),
            HostChange::Write { path, text } => {
                write!(out, "write {}:\n      {}", path.display(), text.trim().replace('\n', "\n      "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restricted_host_gets_a_profile_for_this_program_and_loads_it() {
        let needs = HostNeeds {
            profile: Some(apparmor_profile("/opt/my tools/flashpan").unwrap()),
            ..HostNeeds::default()
        };
        let shown: Vec<_> = needs.changes().iter().map(HostChange::to_string).collect();
        assert!(
            shown[0].contains(
                "profile flashpan \"/opt/my tools/flashpan\" flags=(unconfined) {\n        userns,"
            )
        );
        assert_eq!(shown[1..], ["run apparmor_parser --replace /etc/apparmor.d/flashpan"]);
    }

    #[test]
    fn a_path_that_apparmor_would_expand_is_refused() {
        assert!(apparmor_profile("/tmp/*/flashpan").unwrap_err().to_string().contains("as a pattern"));
    }

    #[test]
    fn a_new_range_overlaps_no_other() {
        assert_eq!(free_range(""), 100_000);
        assert_eq!(free_range("b:165536:65536\na:100000:65536\nc:231100:10\nd:900000:65536\n"), 231_110);
    }
}
