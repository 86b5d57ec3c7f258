//! This module changes which of another process's pages are resident. It never changes what they hold.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;

use crate::errno::check;

/// The kernel pins at least this much at a time, whatever the size of its pages.
const PIN_BATCH_BYTES: usize = 4 << 20;

/// Gives `pid` its own copy of each page at `addresses`, as its first write to that page would.
///
/// Linux has `MADV_POPULATE_WRITE` only for the caller's own memory. But `process_vm_writev` pins its destination for
/// writing before it reads its source, and the source here cannot be read. So no byte is written, and the process
/// can run meanwhile.
pub fn prefault_for_writing(pid: Pid, addresses: Range<usize>) -> io::Result<()> {
    let unreadable = to_iovec(0..1);
    for start in addresses.clone().step_by(PIN_BATCH_BYTES) {
        let batch = to_iovec(start..addresses.end.min(start + PIN_BATCH_BYTES));
        // SAFETY: the kernel only reads this process's memory, and checks each address. rustix lacks the call.
        let written = unsafe { libc::process_vm_writev(pid.as_raw_pid(), &unreadable, 1, &batch, 1, 0) };
        let error = io::Error::last_os_error();
        if written != -1 || error.raw_os_error() != Some(libc::EFAULT) {
            return Err(error);
        }
    }
    Ok(())
}

/// Has the kernel reclaim the pages at `addresses` that no other process maps. This needs `CAP_SYS_NICE`.
pub fn page_out(pidfd: BorrowedFd<'_>, addresses: Range<usize>) -> io::Result<()> {
    let range = to_iovec(addresses);
    // SAFETY: the kernel reads `range` alone, and this advice loses no data. rustix lacks the call.
    check(unsafe {
        libc::syscall(
            libc::SYS_process_madvise,
            pidfd.as_raw_fd(),
            &raw const range,
            1,
            libc::MADV_PAGEOUT,
            0,
        )
    })?;
    Ok(())
}

fn to_iovec(addresses: Range<usize>) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::without_provenance_mut(addresses.start), iov_len: addresses.len() }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_prefaulted_page_is_a_private_copy_with_the_same_content() {
        let page = rustix::param::page_size();
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&vec![1; 3 * page], 0).unwrap();
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this makes a new mapping, which nothing else refers to.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), 3 * page, protection, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        assert_ne!(start, libc::MAP_FAILED);

        prefault_for_writing(rustix::process::getpid(), start.addr()..start.addr() + 2 * page).unwrap();
        // Only a page that has not been copied follows the file.
        file.write_all_at(&vec![2; 3 * page], 0).unwrap();
        // SAFETY: the mapping has three readable pages, and stays.
        let first_bytes =
            [0, 1, 2].map(|index| unsafe { start.cast::<u8>().add(index * page).read_volatile() });
        assert_eq!(first_bytes, [1, 1, 2]);
    }
}
