//! `flashpan setup --host`: the few changes that let an ordinary user run containers and microVMs.

use std::fmt;
use std::fs;
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashpan_confine::idmap::{self, RANGE};
use flashpan_host::{helper, is_root, setting, setup_host_cure, tools};

const PROFILE: &str = "/etc/apparmor.d/flashpan";

/// Where `useradd` starts handing out subordinate ids.
const FIRST_SUBORDINATE_ID: u32 = 100_000;

#[derive(Debug, clap::Args)]
#[group(id = "host_options")]
pub struct Options {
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

/// What is wrong with the host.
#[derive(Debug, Default)]
struct Wants {
    packages: Vec<&'static str>,
    /// The profile's text, where one is needed and is not installed as it should be.
    profile: Option<String>,
    user: String,
    kvm_group: bool,
    /// `usermod`'s flag, and the first id of a free range.
    ranges: Vec<(&'static str, u32)>,
}

#[derive(Debug, PartialEq)]
enum Change {
    Run(Vec<String>),
    Write(PathBuf, String),
}

pub async fn setup_host(options: Options) -> Result<()> {
    ensure!(is_root() || options.dry_run, "changing the host needs root; {}", setup_host_cure());
    let user = options.user.or_else(|| setting("SUDO_USER")).map_or_else(|| ask_id(&["-un"]), Ok)?;
    let wants = Wants::survey(user)?;
    let changes = wants.changes();
    if changes.is_empty() {
        println!("This host needs no changes for {}.", wants.user);
        return Ok(());
    }
    println!("Changes for {}:", wants.user);
    changes.iter().for_each(|change| println!("  {change}"));
    if options.dry_run {
        return Ok(());
    }
    if !options.yes && std::io::stdin().is_terminal() {
        ensure!(confirm().await?, "nothing was changed");
    }
    changes.iter().try_for_each(|change| change.make().with_context(|| change.to_string()))?;
    println!("Done.{}", if wants.kvm_group { " Log in again for the kvm group to take effect." } else { "" });
    Ok(())
}

async fn confirm() -> Result<bool> {
    eprint!("Make them? [y/N] ");
    // A plain thread, which an interrupted process need not wait for.
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(std::io::stdin().lines().next()));
    Ok(answer.await?.transpose()?.is_some_and(|line| line.trim().to_ascii_lowercase().starts_with('y')))
}

fn ask_id(arguments: &[&str]) -> Result<String> {
    let output = Command::new("id").args(arguments).output().context("running id")?;
    ensure!(
        output.status.success(),
        "there is no user {:?}; name one with --user",
        arguments[arguments.len() - 1]
    );
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

impl Wants {
    fn survey(user: String) -> Result<Wants> {
        let needs =
            [tools::FOR_IMAGES, tools::FOR_DISKS, tools::FOR_KERNEL, tools::FOR_SUBORDINATE_IDS].concat();
        let uid = ask_id(&["-u", "--", &user])?;
        let mut wants = Wants { packages: tools::missing_packages(&needs), user, ..Wants::default() };
        if uid == "0" {
            return Ok(wants);
        }
        if helper::apparmor_restricts_namespaces() {
            let profile = profile(&std::env::current_exe()?.to_string_lossy())?;
            wants.profile =
                Some(profile).filter(|profile| fs::read_to_string(PROFILE).ok().as_ref() != Some(profile));
        }
        let groups = ask_id(&["-nG", "--", &wants.user])?;
        let is_closed = fs::metadata("/dev/kvm").is_ok_and(|device| device.mode() & 0o006 != 0o006);
        wants.kvm_group = is_closed && !groups.split(' ').any(|group| group == "kvm");
        for (path, flag) in [("/etc/subuid", "--add-subuids"), ("/etc/subgid", "--add-subgids")] {
            let granted = fs::read_to_string(path).unwrap_or_default();
            if idmap::subordinate_range(&granted, &[&wants.user, &uid]).is_none() {
                wants.ranges.push((flag, free_range(&granted)));
            }
        }
        Ok(wants)
    }

    fn changes(&self) -> Vec<Change> {
        let run = |words: &[&str]| Change::Run(words.iter().map(|&word| word.into()).collect());
        let mut changes = Vec::new();
        if !self.packages.is_empty() {
            changes.push(run(&["apt-get", "update"]));
            changes.push(run(&[
                &["apt-get", "install", "-y", "--no-install-recommends"],
                &self.packages[..],
            ]
            .concat()));
        }
        if let Some(profile) = &self.profile {
            changes.push(Change::Write(PROFILE.into(), profile.clone()));
            changes.push(run(&["apparmor_parser", "--replace", PROFILE]));
        }
        if self.kvm_group {
            changes.push(run(&["groupadd", "--force", "--system", "kvm"]));
            changes.push(run(&["usermod", "--append", "--groups", "kvm", "--", &self.user]));
            // udev does the same at every boot.
            changes.push(run(&["chgrp", "kvm", "/dev/kvm"]));
            changes.push(run(&["chmod", "g+rw", "/dev/kvm"]));
        }
        for (flag, first) in &self.ranges {
            changes.push(run(&[
                "usermod",
                flag,
                &format!("{first}-{}", first + RANGE - 1),
                "--",
                &self.user,
            ]));
        }
        changes
    }
}

/// Confines nothing: it only lets this one program, and what it starts, use user namespaces.
fn profile(program: &str) -> Result<String> {
    let is_literal = |c: char| !c.is_control() && !"\"\\*?[]{}^@".contains(c);
    ensure!(
        program.chars().all(is_literal),
        "AppArmor would read {program:?} as a pattern; move the program"
    );
    Ok(format!("abi <abi/4.0>,\n\nprofile flashpan \"{program}\" flags=(unconfined) {{\n  userns,\n}}\n"))
}

/// The lowest range that overlaps nobody's.
fn free_range(granted: &str) -> u32 {
    let mut taken: Vec<_> =
        idmap::subordinate_entries(granted).map(|(_, first, count)| (first, count)).collect();
    taken.sort_unstable();
    taken.into_iter().fold(FIRST_SUBORDINATE_ID, |free, (first, count)| {
        if free.saturating_add(RANGE) <= first { free } else { free.max(first.saturating_add(count)) }
    })
}

impl Change {
    fn make(&self) -> Result<()> {
        match self {
            Change::Write(path, text) => fs::write(path, text)?,
            Change::Run(words) => {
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

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Change::Run(words) => write!(out, "run {}", words.join(" ")),
            Change::Write(path, text) => {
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
        let wants = Wants { profile: Some(profile("/opt/my tools/flashpan").unwrap()), ..Wants::default() };
        let shown: Vec<_> = wants.changes().iter().map(Change::to_string).collect();
        assert!(
            shown[0].contains(
                "profile flashpan \"/opt/my tools/flashpan\" flags=(unconfined) {\n        userns,"
            )
        );
        assert_eq!(shown[1..], ["run apparmor_parser --replace /etc/apparmor.d/flashpan"]);
    }

    #[test]
    fn a_path_that_apparmor_would_expand_is_refused() {
        assert!(profile("/tmp/*/flashpan").unwrap_err().to_string().contains("as a pattern"));
    }

    #[test]
    fn a_new_range_overlaps_no_other() {
        assert_eq!(free_range(""), 100_000);
        assert_eq!(free_range("b:165536:65536\na:100000:65536\nc:231100:10\nd:900000:65536\n"), 231_110);
    }
}
