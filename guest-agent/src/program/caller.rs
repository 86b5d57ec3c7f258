//! Reading the arguments of a call that is waiting for the agent's answer.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use flashpan_confine::seccomp::PathArgument;
use flashpan_protocol::MAX_OBSERVED;

const MAX_STRING: usize = 4096;

#[derive(Debug)]
pub struct Caller {
    thread: u32,
    memory: Option<File>,
}

impl Caller {
    pub fn new(thread: u32) -> Caller {
        Caller { thread, memory: File::open(format!("/proc/{thread}/mem")).ok() }
    }

    /// Up to `length` bytes, fewer where the mapping ends.
    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let read = self.memory.as_ref()?.read_at(&mut bytes, address).ok()?;
        bytes.truncate(read);
        Some(bytes)
    }

    fn string(&self, address: u64) -> Option<OsString> {
        let mut bytes = self.bytes(address, MAX_STRING)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(MAX_STRING));
        Some(OsString::from_vec(bytes))
    }

    /// The path from the root, with the links in it left as they are.
    pub fn path(&self, argument: PathArgument) -> Option<PathBuf> {
        let given = PathBuf::from(if argument.address == 0 {
            OsString::new()
        } else {
            self.string(argument.address)?
        });
        if let Ok(rest) = given.strip_prefix("/proc/self") {
            return Some(PathBuf::from(format!("/proc/{}", self.thread)).join(rest));
        } else if given.is_absolute() {
            return Some(given);
        }
        let base = argument.dir.map_or("cwd".into(), |descriptor| format!("fd/{descriptor}"));
        Some(fs::read_link(format!("/proc/{}/{base}", self.thread)).ok()?.join(given).components().collect())
    }

    /// Like [`Caller::path`], but it also leads to an open file that has no name.
    pub fn way_to(&self, argument: PathArgument) -> Option<PathBuf> {
        match argument {
            PathArgument { dir: Some(descriptor), address: 0 } => {
                Some(format!("/proc/{}/fd/{descriptor}", self.thread).into())
            }
            _ => self.path(argument),
        }
    }

    /// The words after the first, each with a space before it.
    pub fn arguments(&self, argv: u64) -> String {
        let pointers = self.bytes(argv, 64 * 8).unwrap_or_default();
        let pointers = pointers.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        let mut line = String::new();
        for word in pointers.take_while(|&pointer| pointer != 0).skip(1).map_while(|at| self.string(at)) {
            line = format!("{line} {}", word.display());
            if line.len() > MAX_OBSERVED {
                break;
            }
        }
        line
    }

    pub fn socket_address(&self, address: u64, length: u32) -> Option<String> {
        let bytes = self.bytes(address, length.min(128) as usize)?;
        let (family, rest) = bytes.split_first_chunk()?;
        let port = u16::from_be_bytes(*rest.first_chunk()?);
        Some(match u16::from_ne_bytes(*family) {
            1 if rest[0] == 0 => format!("@{}", String::from_utf8_lossy(&rest[1..])),
            1 => String::from_utf8_lossy(rest.split(|&byte| byte == 0).next()?).into_owned(),
            2 => SocketAddr::from((*rest[2..].first_chunk::<4>()?, port)).to_string(),
            10 => SocketAddr::from((*rest.get(6..)?.first_chunk::<16>()?, port)).to_string(),
            _ => return None,
        })
    }
}
