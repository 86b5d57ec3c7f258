//! What a call that reached a listener means, whichever architecture made it.

use super::Profile;

/// The flags that make an `open` more than a read.
pub(super) const WRITING: libc::c_int = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;

/// Calls that change files, each with the places of its paths and of its mode. In a call named `…at`, a
/// path follows the descriptor of its directory.
pub(super) const CHANGES: [(&str, &[usize], Option<usize>); 16] = [
    ("creat", &[0], Some(1)),
    ("truncate", &[0], None),
    ("mkdir", &[0], None),
    ("mkdirat", &[1], None),
    ("mknod", &[0], Some(1)),
    ("mknodat", &[1], Some(2)),
    ("rmdir", &[0], None),
    ("unlink", &[0], None),
    ("unlinkat", &[1], None),
    ("rename", &[0, 1], None),
    ("renameat", &[1, 3], None),
    ("renameat2", &[1, 3], None),
    ("link", &[0, 1], None),
    ("linkat", &[1, 3], None),
    ("symlink", &[1], None),
    ("symlinkat", &[2], None),
];

/// Calls that change a file's attributes, which Landlock does not guard.
pub(super) const ATTRIBUTES: [&str; 8] =
    ["chmod", "fchmod", "fchmodat", "utimensat", "chown", "fchown", "fchownat", "lchown"];

/// Calls whose first argument is the process that they act on.
pub(super) const AIMED: [&str; 10] = [
    "kill",
    "tkill",
    "tgkill",
    "rt_sigqueueinfo",
    "rt_tgsigqueueinfo",
    "prlimit64",
    "sched_setaffinity",
    "sched_setparam",
    "sched_setscheduler",
    "sched_setattr",
];

/// A path in the caller's memory. A null address stands for the descriptor itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PathArgument {
    /// `None` is the working directory.
    pub dir: Option<i32>,
    pub address: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Call {
    /// A new process, under a profile that forbids one.
    Spawn,
    Exec {
        path: PathArgument,
        argv: u64,
    },
    Open {
        path: PathArgument,
        flags: u32,
        mode: u32,
    },
    /// Any other change to the file system.
    Change {
        paths: Vec<PathArgument>,
        mode: u32,
    },
    Chmod {
        path: PathArgument,
        mode: u32,
    },
    Chown,
    Touch {
        path: PathArgument,
        times: u64,
        follow: bool,
    },
    Connect {
        address: u64,
        length: u32,
    },
    /// It acts on this process, or if the number is negative on that group.
    Aimed(i32),
    /// Under a profile that forbids one.
    InternetSocket,
    /// It is on the allowlist, but not with these arguments.
    Forbidden,
    Unlisted,
}

impl Call {
    pub(super) fn decode(profile: &Profile, name: &str, arguments: [u64; 6]) -> Call {
        // The kernel ignores the upper half of an `int`, so a check must too.
        let word = |place: usize| u32::try_from(arguments[place] & u64::from(u32::MAX)).unwrap_or(u32::MAX);
        let int = |place: usize| word(place).cast_signed();
        let path = |place: usize| PathArgument {
            dir: (name.trim_end_matches('2').ends_with("at") && name != "creat")
                .then(|| int(place - 1))
                .filter(|&dir| dir != libc::AT_FDCWD),
            address: arguments[place],
        };
        match name {
            "socket" if [libc::AF_INET, libc::AF_INET6].contains(&int(0)) => return Call::InternetSocket,
            "socket" | "socketpair" => return Call::Forbidden,
            "prlimit64" => return if profile.on_host { Call::Aimed(int(0)) } else { Call::Forbidden },
            _ if !profile.listed().any(|listed| listed == name) => return Call::Unlisted,
            _ => {}
        }
        if let Some((_, paths, mode)) = CHANGES.iter().find(|(known, ..)| *known == name) {
            return Call::Change {
                paths: paths.iter().copied().map(path).collect(),
                mode: mode.map_or(0, word),
            };
        }
        match name {
            "fork" | "vfork" | "clone" if profile.no_spawn => Call::Spawn,
            "execve" => Call::Exec { path: path(0), argv: arguments[1] },
            "execveat" => Call::Exec { path: path(1), argv: arguments[2] },
            "open" => Call::Open { path: path(0), flags: word(1), mode: word(2) },
            "openat" => Call::Open { path: path(1), flags: word(2), mode: word(3) },
            "chmod" => Call::Chmod { path: path(0), mode: word(1) },
            "fchmod" => Call::Chmod { path: PathArgument { dir: Some(int(0)), address: 0 }, mode: word(1) },
            "fchmodat" => Call::Chmod { path: path(1), mode: word(2) },
            "chown" | "fchown" | "fchownat" | "lchown" => Call::Chown,
            "utimensat" => Call::Touch {
                path: path(1),
                times: arguments[2],
                follow: int(3) & libc::AT_SYMLINK_NOFOLLOW == 0,
            },
            "connect" => Call::Connect { address: arguments[1], length: word(2) },
            // Other values of the first argument name a whole group or user.
            "setpriority" if int(0) == 0 => Call::Aimed(int(1)),
            "ioprio_set" if int(0) == 1 => Call::Aimed(int(1)),
            _ if AIMED.contains(&name) => Call::Aimed(int(0)),
            _ => Call::Forbidden,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON_HOST: Profile = Profile {
        on_host: true,
        strict: false,
        no_spawn: false,
        commands: false,
        trace: false,
        resident: false,
    };

    #[test]
    fn the_upper_half_of_a_pid_hides_nothing() {
        assert_eq!(Call::decode(&ON_HOST, "kill", [7 << 32 | 0xffff_ffff, 9, 0, 0, 0, 0]), Call::Aimed(-1));
    }

    #[test]
    fn a_call_that_the_profile_lacks_is_never_taken_for_a_watched_one() {
        assert_eq!(Call::decode(&ON_HOST, "connect", [0; 6]), Call::Unlisted);
        assert_eq!(Call::decode(&Profile { strict: true, ..ON_HOST }, "mknodat", [0; 6]), Call::Unlisted);
    }

    #[test]
    fn each_path_is_paired_with_its_directory() {
        let here = u64::from(libc::AT_FDCWD.cast_unsigned());
        let paths = vec![PathArgument { dir: None, address: 10 }, PathArgument { dir: Some(4), address: 20 }];
        assert_eq!(
            Call::decode(&ON_HOST, "renameat2", [here, 10, 4, 20, 0, 0]),
            Call::Change { paths, mode: 0 }
        );
    }
}
