//! This module decodes a call that reached a listener into a form that is the same on every architecture.

use super::profile::SeccompProfile;
use super::syscall_groups::{FILE_CHANGING_CALLS, PROCESS_TARGETING_CALLS};

/// A `PathArgument` locates a path in the calling process's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PathArgument {
    /// The path is relative to this descriptor, or with `None` to the working directory.
    pub dir: Option<i32>,
    /// A null address stands for the descriptor `dir` itself.
    pub address: u64,
}

/// A `Syscall` says what a held-back call would do. Its `u64` fields are addresses in the calling process's memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Syscall {
    /// Creates a process, under a profile that forbids that.
    Spawn,
    /// Runs a program.
    Exec { path: PathArgument, argv: u64 },
    /// Opens a file.
    Open { path: PathArgument, flags: u32, mode: u32 },
    /// Changes the file system in a way that has no variant of its own.
    Change { paths: Vec<PathArgument>, mode: u32 },
    /// Changes a file's mode.
    Chmod { path: PathArgument, mode: u32 },
    /// Changes a file's owner.
    Chown,
    /// Changes a file's times. `follow` says whether a symbolic link is followed.
    Touch { path: PathArgument, times: u64, follow: bool },
    /// Connects a socket.
    Connect { address: u64, length: u32 },
    /// Acts on the process with this pid, or on a process group if the number is negative.
    TargetsProcess(i32),
    /// Creates an internet socket, under a profile that forbids that.
    InternetSocket,
    /// The call is on the allowlist, but not with these arguments.
    Forbidden,
    /// The call is not on the allowlist.
    Unlisted,
}

impl Syscall {
    /// Decodes the call `name`, which a filter for `profile` has held back.
    pub(super) fn decode(profile: &SeccompProfile, name: &str, arguments: [u64; 6]) -> Syscall {
        // The kernel ignores the upper half of an `int`, so a check must too.
        let word = |index: usize| u32::try_from(arguments[index] & u64::from(u32::MAX)).unwrap_or(u32::MAX);
        let int = |index: usize| word(index).cast_signed();
        let path = |index: usize| {
            let takes_dir = name.trim_end_matches('2').ends_with("at") && name != "creat";
            let dir = if takes_dir { int(index - 1) } else { libc::AT_FDCWD };
            PathArgument { dir: (dir != libc::AT_FDCWD).then_some(dir), address: arguments[index] }
        };
        match name {
            "socket" if [libc::AF_INET, libc::AF_INET6].contains(&int(0)) => return Syscall::InternetSocket,
            "socket" | "socketpair" => return Syscall::Forbidden,
            "prlimit64" => {
                return if profile.on_host { Syscall::TargetsProcess(int(0)) } else { Syscall::Forbidden };
            }
            _ if !profile.allowlist().any(|allowed| allowed == name) => return Syscall::Unlisted,
            _ => {}
        }
        if let Some(call) = FILE_CHANGING_CALLS.iter().find(|call| call.name == name) {
            return Syscall::Change {
                paths: call.paths.iter().copied().map(path).collect(),
                mode: call.mode.map_or(0, word),
            };
        }
        match name {
            "fork" | "vfork" | "clone" if profile.no_spawn => Syscall::Spawn,
            "execve" => Syscall::Exec { path: path(0), argv: arguments[1] },
            "execveat" => Syscall::Exec { path: path(1), argv: arguments[2] },
            "open" => Syscall::Open { path: path(0), flags: word(1), mode: word(2) },
            "openat" => Syscall::Open { path: path(1), flags: word(2), mode: word(3) },
            "chmod" => Syscall::Chmod { path: path(0), mode: word(1) },
            "fchmod" => {
                Syscall::Chmod { path: PathArgument { dir: Some(int(0)), address: 0 }, mode: word(1) }
            }
            "fchmodat" => Syscall::Chmod { path: path(1), mode: word(2) },
            "chown" | "fchown" | "fchownat" | "lchown" => Syscall::Chown,
            "utimensat" => Syscall::Touch {
                path: path(1),
                times: arguments[2],
                follow: int(3) & libc::AT_SYMLINK_NOFOLLOW == 0,
            },
            "connect" => Syscall::Connect { address: arguments[1], length: word(2) },
            // Other values of the first argument name a whole group or user.
            "setpriority" if int(0) == 0 => Syscall::TargetsProcess(int(1)),
            "ioprio_set" if int(0) == 1 => Syscall::TargetsProcess(int(1)),
            _ if PROCESS_TARGETING_CALLS.contains(&name) => Syscall::TargetsProcess(int(0)),
            _ => Syscall::Forbidden,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON_HOST: SeccompProfile = SeccompProfile {
        on_host: true,
        strict: false,
        no_spawn: false,
        limits_commands: false,
        trace: false,
        long_lived_or_build: false,
    };

    #[test]
    fn the_upper_half_of_a_pid_hides_nothing() {
        assert_eq!(
            Syscall::decode(&ON_HOST, "kill", [7 << 32 | 0xffff_ffff, 9, 0, 0, 0, 0]),
            Syscall::TargetsProcess(-1)
        );
    }

    #[test]
    fn a_call_that_the_profile_lacks_is_never_taken_for_a_watched_one() {
        assert_eq!(Syscall::decode(&ON_HOST, "connect", [0; 6]), Syscall::Unlisted);
        assert_eq!(
            Syscall::decode(&SeccompProfile { strict: true, ..ON_HOST }, "mknodat", [0; 6]),
            Syscall::Unlisted
        );
    }

    #[test]
    fn each_path_is_paired_with_its_directory() {
        let here = u64::from(libc::AT_FDCWD.cast_unsigned());
        let paths = vec![PathArgument { dir: None, address: 10 }, PathArgument { dir: Some(4), address: 20 }];
        assert_eq!(
            Syscall::decode(&ON_HOST, "renameat2", [here, 10, 4, 20, 0, 0]),
            Syscall::Change { paths, mode: 0 }
        );
    }
}
