//! Walking a directory that a program has had the use of.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

/// Visits `top` and what is below it, following no link. It goes on past what cannot be read, and stops
/// after `limit` entries; either is an error at the end.
pub fn walk(top: &Path, limit: usize, mut visit: impl FnMut(&Path, &Metadata)) -> io::Result<()> {
    let (mut waiting, mut seen, mut outcome) = (vec![top.to_owned()], 1, Ok(()));
    while let Some(path) = waiting.pop() {
        let mut enter = || -> io::Result<()> {
            let metadata = fs::symlink_metadata(&path)?;
            visit(&path, &metadata);
            for entry in metadata.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
                seen += 1;
                if seen > limit {
                    return Err(io::Error::other("it has too many entries"));
                }
                waiting.push(entry?.path());
            }
            Ok(())
        };
        outcome = outcome.and(enter());
    }
    outcome
}
