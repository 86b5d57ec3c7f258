//! The pointer arguments of a system call that waits for the agent's answer are read from the caller's
//! memory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use flashpan_confine::seccomp::PathArgument;
use flashpan_protocol::MAX_OBSERVATION_BYTES;

const MAX_STRING_BYTES: usize = 4096;
const MAX_ARGV_WORDS: usize = 64;
const MAX_SOCKET_ADDRESS_BYTES: u32 = 128;

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// A `CallingThread` is a thread of the program that is blocked in a system call.
#[derive(Debug)]
pub struct CallingThread {
    id: u32,
    /// The thread's `/proc/ID/mem`, if the agent may open it.
    memory: Option<File>,
}

impl CallingThread {
    /// Opens the memory of the thread with this id.
    pub fn open(id: u32) -> CallingThread {
        CallingThread { id, memory: File::open(format!("/proc/{id}/mem")).ok() }
    }

    /// Reads up to `length` bytes, and fewer where the mapping ends.
    pub fn read_bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let read = self.memory.as_ref()?.read_at(&mut bytes, address).ok()?;
        bytes.truncate(read);
        Some(bytes)
    }

    fn read_string(&self, address: u64) -> Option<OsString> {
        let mut bytes = self.read_bytes(address, MAX_STRING_BYTES)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(MAX_STRING_BYTES));
        Some(OsString::from_vec(bytes))
    }

    /// Reads a path and makes it absolute. The links in it are left as they are.
    pub fn read_path(&self, argument: PathArgument) -> Option<PathBuf> {
        let given = match argument.address {
            0 => PathBuf::new(),
            address => self.read_string(address)?.into(),
        };
        if let Ok(rest) = given.strip_prefix("/proc/self") {
            return Some(PathBuf::from(format!("/proc/{}", self.id)).join(rest));
        }
        if given.is_absolute() {
            return Some(given);
        }
        let base = argument.dir.map_or("cwd".into(), |descriptor| format!("fd/{descriptor}"));
        Some(fs::read_link(format!("/proc/{}/{base}", self.id)).ok()?.join(given).components().collect())
    }

    /// Reads a path as [`CallingThread::read_path`] does, except that a bare descriptor gives a path that
    /// leads to the open file even if that has no name.
    pub fn read_openable_path(&self, argument: PathArgument) -> Option<PathBuf> {
        match argument {
            PathArgument { dir: Some(descriptor), address: 0 } => {
                Some(format!("/proc/{}/fd/{descriptor}", self.id).into())
            }
            _ => self.read_path(argument),
        }
    }

    /// Reads the words of an `argv` array after the first, and returns them with a space before each.
    pub fn read_arguments(&self, argv: u64) -> String {
        let pointers = self.read_bytes(argv, MAX_ARGV_WORDS * size_of::<u64>()).unwrap_or_default();
        let pointers = pointers.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        let words = pointers.take_while(|&pointer| pointer != 0).skip(1).map_while(|at| self.read_string(at));
        let mut line = String::new();
        for word in words {
            line = format!("{line} {}", word.display());
            if line.len() > MAX_OBSERVATION_BYTES {
                break;
            }
        }
        line
    }

    /// Reads a `sockaddr` and returns it as text. An abstract Unix address starts with `@`.
    pub fn read_socket_address(&self, address: u64, length: u32) -> Option<String> {
        let bytes = self.read_bytes(address, length.min(MAX_SOCKET_ADDRESS_BYTES) as usize)?;
        let (family, rest) = bytes.split_first_chunk()?;
        let port = u16::from_be_bytes(*rest.first_chunk()?);
        Some(match u16::from_ne_bytes(*family) {
            AF_UNIX if rest[0] == 0 => format!("@{}", String::from_utf8_lossy(&rest[1..])),
            AF_UNIX => String::from_utf8_lossy(rest.split(|&byte| byte == 0).next()?).into_owned(),
            AF_INET => SocketAddr::from((*rest[2..].first_chunk::<4>()?, port)).to_string(),
            AF_INET6 => SocketAddr::from((*rest.get(6..)?.first_chunk::<16>()?, port)).to_string(),
            _ => return None,
        })
    }
}
