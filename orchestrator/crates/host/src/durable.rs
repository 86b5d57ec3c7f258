//! Publishes files and directories atomically: stage under a temporary name, flush, rename.
//!
//! A reader, or a process that starts after this one is killed, sees the old content or the new and never a part.
//! Each caller chooses how much must also survive a power cut, since every flush waits for the disk.
//!
//! Everything here blocks. The staged path and the final path must be on the same file system.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// A `FileSync` says what is flushed to the disk when a file is committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileSync {
    /// Nothing is flushed. After a power cut the file may have its new name and lack its content.
    None,
    /// The content is flushed before the rename. After a power cut the path holds a whole file, old or new.
    Content,
    /// The parent directory is flushed too, after the rename. After a power cut the path holds the new file.
    ContentAndName,
}

/// A `DirSync` says what is flushed to the disk when a directory is committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DirSync {
    /// The files that are directly in the directory are flushed too. The caller has flushed any subdirectories.
    FilesEntriesAndName,
    /// The directory's list of entries is flushed before the rename, and its parent after. The caller has flushed the
    /// files themselves, for example with [`sync_files_in`].
    EntriesAndName,
}

/// Creates an empty file in `dir` that only this user can read, and that is removed unless it is committed.
pub fn stage_in(dir: &Path) -> io::Result<NamedTempFile> {
    // `NamedTempFile::new_in` would hide the error number, by which a shortage of descriptors is recognised.
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    tempfile::Builder::new().make_in(dir, create)
}

/// Replaces the file at `path` with one that holds `content` and that only this user can read.
pub fn write_file(path: &Path, content: &[u8], sync: FileSync) -> io::Result<()> {
    let mut staged = stage_in(parent_of(path))?;
    staged.as_file_mut().write_all(content)?;
    commit_file(staged, path, sync)
}

/// Renames a staged file to `path`, replacing any file that is there.
pub fn commit_file(staged: NamedTempFile, path: &Path, sync: FileSync) -> io::Result<()> {
    commit_with(NamedTempFile::persist, staged, path, sync)
}

/// Renames a staged file to `path`, or discards it if `path` exists. Of two concurrent callers, the first wins.
pub fn commit_file_if_absent(staged: NamedTempFile, path: &Path, sync: FileSync) -> io::Result<()> {
    match commit_with(NamedTempFile::persist_noclobber, staged, path, sync) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn commit_with<'a>(
    rename: fn(NamedTempFile, &'a Path) -> Result<File, tempfile::PersistError>,
    staged: NamedTempFile,
    path: &'a Path,
    sync: FileSync,
) -> io::Result<()> {
    if sync != FileSync::None {
        staged.as_file().sync_all()?;
    }
    rename(staged, path)?;
    if sync == FileSync::ContentAndName {
        sync_path(parent_of(path))?;
    }
    Ok(())
}

/// Renames the finished directory `staged` to `path`, which must be absent or empty.
pub fn commit_dir(staged: &Path, path: &Path, sync: DirSync) -> io::Result<()> {
    if sync == DirSync::FilesEntriesAndName {
        for entry in fs::read_dir(staged)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                sync_path(&entry.path())?;
            }
        }
    }
    sync_path(staged)?;
    rename(staged, path)
}

/// Renames a file or directory and flushes its new parent, so that a power cut cannot undo the rename.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_path(parent_of(to))
}

/// Flushes each file that is directly in `dir`.
///
/// Do not use this on an open SQLite database: closing any descriptor of a file drops the process's POSIX locks on it.
pub fn sync_files_in(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        sync_path(&entry?.path())?;
    }
    Ok(())
}

fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Returns the directory that holds `path`, which for a bare name is the working directory.
fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn names_in(dir: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn a_write_replaces_the_file_and_leaves_a_reader_the_old_content() {
        for sync in [FileSync::None, FileSync::Content, FileSync::ContentAndName] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("file");
            fs::write(&path, "old").unwrap();
            let mut reader = File::open(&path).unwrap();

            write_file(&path, b"new", sync).unwrap();

            let mut seen = String::new();
            reader.read_to_string(&mut seen).unwrap();
            assert_eq!(seen, "old");
            assert_eq!(fs::read_to_string(&path).unwrap(), "new");
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(names_in(dir.path()), ["file"]);
        }
    }

    #[test]
    fn a_failed_commit_leaves_no_staged_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("directory");
        fs::create_dir(&path).unwrap();
        write_file(&path, b"new", FileSync::Content).unwrap_err();
        assert_eq!(names_in(dir.path()), ["directory"]);
    }

    #[test]
    fn the_first_of_two_creators_wins() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        for content in ["first", "second"] {
            let mut staged = stage_in(dir.path()).unwrap();
            staged.write_all(content.as_bytes()).unwrap();
            commit_file_if_absent(staged, &path, FileSync::Content).unwrap();
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), "first");
        assert_eq!(names_in(dir.path()), ["file"]);
    }

    #[test]
    fn a_failure_to_stage_keeps_its_error_number() {
        let dir = tempfile::tempdir().unwrap();
        let error = stage_in(&dir.path().join("missing")).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(rustix::io::Errno::NOENT.raw_os_error()));
    }

    #[test]
    fn a_directory_is_committed_once_and_never_over_another() {
        let dir = tempfile::tempdir().unwrap();
        let commit = |content: &str| {
            let staged = dir.path().join(content);
            fs::create_dir(&staged).unwrap();
            fs::write(staged.join("file"), content).unwrap();
            sync_files_in(&staged).unwrap();
            commit_dir(&staged, &dir.path().join("entry"), DirSync::EntriesAndName)
        };
        commit("first").unwrap();
        commit("second").unwrap_err();
        assert_eq!(fs::read_to_string(dir.path().join("entry/file")).unwrap(), "first");
    }

    #[test]
    fn a_bare_name_lies_in_the_working_directory() {
        assert_eq!(parent_of(Path::new("name")), Path::new("."));
        assert_eq!(parent_of(Path::new("/dir/name")), Path::new("/dir"));
    }
}
