//! Telling a damaged base snapshot from a host that cannot restore a sound one just now.
//!
//! The failure alone does not tell: a timeout comes from damaged memory and from a busy host alike. So after a failure
//! the snapshot's files are read, and compared with the checksums that they were made with.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flashpan_host::shortage::Shortage;
use flate2::Crc;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::console::ConsoleError;
use super::jail::{MEMORY, SCRATCH_DISK, STATE};
use crate::failure::flatten_error;

const CHECKSUMS: &str = "checksums";
const BLOCK: usize = 4096;
static ZEROES: [u8; BLOCK] = [0; BLOCK];

/// Records the checksums of the snapshot in `dir`. It blocks.
pub fn record_checksums(dir: &Path) -> io::Result<()> {
    fs::write(dir.join(CHECKSUMS), checksums(dir)?)
}

/// Returns whether the host has run out of something, which would explain `failure` whatever the snapshot is like.
pub fn is_shortage(failure: &anyhow::Error) -> bool {
    Shortage::of(&flatten_error(failure)).is_some()
}

/// Returns whether the guest's kernel crashed. No caller's code has run in it yet, so its snapshot was bad when it was
/// made, and its checksums prove nothing.
pub fn is_guest_panic(failure: &anyhow::Error) -> bool {
    failure.downcast_ref().is_some_and(ConsoleError::is_kernel_panic)
}

/// Returns whether the snapshot in `dir` is known to differ from what was written. It blocks.
pub fn has_changed(dir: &Path) -> bool {
    match fs::read(dir.join(CHECKSUMS)).and_then(|recorded| Ok(recorded != checksums(dir)?.as_bytes())) {
        Ok(differs) => differs,
        Err(error) => {
            // The last two are how file systems report their own corruption.
            error.kind() == ErrorKind::NotFound
                || matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN))
        }
    }
}

fn checksums(dir: &Path) -> io::Result<String> {
    let line = |name| Ok(format!("{:08x} {name}\n", checksum(&dir.join(name))?));
    [STATE, MEMORY, SCRATCH_DISK].into_iter().map(line).collect()
}

/// Returns a CRC of the file's length, and of the offset and content of each block that is not all zeroes. Most of a
/// snapshot is zeroes or holes, and a copy may have the one for the other.
fn checksum(path: &Path) -> io::Result<u32> {
    let file = File::open(path)?;
    let mut crc = Crc::new();
    let size = file.metadata()?.len();
    crc.update(&size.to_le_bytes());
    let mut buffer = vec![0; 64 * BLOCK];
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(&file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(crc.sum()),
            data => data? / BLOCK as u64 * BLOCK as u64,
        };
        let length =
            usize::try_from(size.saturating_sub(offset)).map_or(buffer.len(), |rest| rest.min(buffer.len()));
        file.read_exact_at(&mut buffer[..length], offset)?;
        for block in buffer[..length].chunks(BLOCK) {
            if block != &ZEROES[..block.len()] {
                crc.update(&offset.to_le_bytes());
                crc.update(block);
            }
            offset += block.len() as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn snapshot() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for name in [STATE, MEMORY, SCRATCH_DISK] {
            let file = File::create(dir.path().join(name)).unwrap();
            file.set_len((1 << 20) + 5).unwrap();
            file.write_all_at(b"content", 1 << 19).unwrap();
        }
        record_checksums(dir.path()).unwrap();
        dir
    }

    fn has_changed_after_writing(bytes: &[u8], offset: u64) -> bool {
        let dir = snapshot();
        File::options()
            .write(true)
            .open(dir.path().join(MEMORY))
            .unwrap()
            .write_all_at(bytes, offset)
            .unwrap();
        has_changed(dir.path())
    }

    #[test]
    fn zeroes_in_the_place_of_a_hole_are_no_damage() {
        assert!(!has_changed_after_writing(&[0; 3 * BLOCK], 0));
    }

    #[test]
    fn a_changed_byte_is_damage_wherever_it_is() {
        assert!(has_changed_after_writing(b"x", 0));
        assert!(has_changed_after_writing(&[0], 1 << 19));
        assert!(has_changed_after_writing(b"x", (1 << 20) + 4));
    }

    #[test]
    fn a_missing_file_is_damage() {
        let dir = snapshot();
        fs::remove_file(dir.path().join(STATE)).unwrap();
        assert!(has_changed(dir.path()));
    }

    #[test]
    fn only_a_panic_on_the_console_condemns_an_unchanged_snapshot() {
        let timeout =
            |lines: &str| anyhow!(ConsoleError { cause: "too slow".into(), last_lines: lines.into() });
        assert!(is_guest_panic(&timeout("Kernel panic - not syncing")));
        assert!(!is_guest_panic(&timeout("")));
        assert!(is_shortage(&timeout("No space left on device")));
    }
}
