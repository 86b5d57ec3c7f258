//! These lists group the system calls that filters and their listeners treat alike.

/// Every filter allows these calls, and the strict filter allows no others.
pub(super) const STRICT_LIST: &str = include_str!("../../seccomp/strict.txt");

/// The default filter allows these calls too.
pub(super) const DEFAULT_LIST: &str = include_str!("../../seccomp/default.txt");

/// The `process` tier takes these calls away.
pub(super) const NOT_PROCESS_LIST: &str = include_str!("../../seccomp/not-process.txt");

/// A filter that is installed before a sandbox is set up must allow these calls too.
pub(super) const SETUP_LIST: &str = include_str!("../../seccomp/setup.txt");

/// Any of these flags makes an `open` more than a read.
pub(super) const WRITE_FLAGS: libc::c_int = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;

/// A `FileChangingCall` says where a call that changes files has its arguments.
pub(super) struct FileChangingCall {
    pub name: &'static str,
    /// These arguments are paths. In a call named `…at`, each follows the descriptor of its directory.
    pub paths: &'static [usize],
    /// This argument is the new file's mode.
    pub mode: Option<usize>,
}

/// These calls create, remove, rename or truncate files.
pub(super) const FILE_CHANGING_CALLS: [FileChangingCall; 16] = [
    FileChangingCall { name: "creat", paths: &[0], mode: Some(1) },
    FileChangingCall { name: "truncate", paths: &[0], mode: None },
    FileChangingCall { name: "mkdir", paths: &[0], mode: None },
    FileChangingCall { name: "mkdirat", paths: &[1], mode: None },
    FileChangingCall { name: "mknod", paths: &[0], mode: Some(1) },
    FileChangingCall { name: "mknodat", paths: &[1], mode: Some(2) },
    FileChangingCall { name: "rmdir", paths: &[0], mode: None },
    FileChangingCall { name: "unlink", paths: &[0], mode: None },
    FileChangingCall { name: "unlinkat", paths: &[1], mode: None },
    FileChangingCall { name: "rename", paths: &[0, 1], mode: None },
    FileChangingCall { name: "renameat", paths: &[1, 3], mode: None },
    FileChangingCall { name: "renameat2", paths: &[1, 3], mode: None },
    FileChangingCall { name: "link", paths: &[0, 1], mode: None },
    FileChangingCall { name: "linkat", paths: &[1, 3], mode: None },
    FileChangingCall { name: "symlink", paths: &[1], mode: None },
    FileChangingCall { name: "symlinkat", paths: &[2], mode: None },
];

/// These calls change a file's attributes, which Landlock does not guard.
pub(super) const ATTRIBUTE_CALLS: [&str; 8] =
    ["chmod", "fchmod", "fchmodat", "utimensat", "chown", "fchown", "fchownat", "lchown"];

/// The first argument of each of these calls is the process that it acts on.
pub(super) const PROCESS_TARGETING_CALLS: [&str; 10] = [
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
