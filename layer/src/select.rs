//! This module selects the files that go into a layer.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;

use crate::format::{OPAQUE_WHITEOUT, WHITEOUT_PREFIX};
use crate::ignore::DockerIgnore;
use crate::pack::PackEntry;
use crate::resolve::{climbs_out, resolve};

/// Visits everything below `top` in a fixed order, by its path from `top`. `visit` returns whether to enter a
/// directory.
pub(crate) fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> bool) -> Result<()> {
    let mut remaining = vec![PathBuf::new()];
    while let Some(name) = remaining.pop() {
        let full_path = top.join(&name);
        let metadata = full_path.symlink_metadata().with_context(|| format!("reading {full_path:?}"))?;
        if (name.as_os_str().is_empty() || visit(&name, &metadata)) && metadata.is_dir() {
            remaining.extend(names_in(&full_path)?.iter().rev().map(|child| name.join(child)));
        }
    }
    Ok(())
}

/// Returns the names in a directory, sorted.
pub(crate) fn names_in(dir: &Path) -> Result<Vec<OsString>> {
    let names = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = names.with_context(|| format!("reading {dir:?}"))?;
    names.sort();
    Ok(names)
}

/// Returns an entry for everything below `root`.
pub fn all_files(root: &Path) -> Result<Vec<PackEntry>> {
    let mut items = Vec::new();
    walk(root, |name, _| {
        items.push(PackEntry { source: Some(root.join(name)), name: name.into() });
        true
    })?;
    Ok(items)
}

/// Returns the bytes that the files below `root` take on disk. A file with several hard links counts once.
pub fn disk_usage(root: &Path) -> Result<u64> {
    let mut bytes = 0;
    walk(root, |_, metadata| {
        let links = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
        bytes += metadata.blocks() * 512 / links;
        true
    })?;
    Ok(bytes)
}

/// Returns the entries of a layer for the upper directory of an overlay, except for the `excluded` paths. The
/// overlay's own marks of removal become whiteouts.
pub fn overlay_changes(upper: &Path, excluded: &[&str]) -> Result<Vec<PackEntry>> {
    let mut entries = Vec::new();
    walk(upper, |name, metadata| {
        if excluded.iter().any(|path| name == Path::new(path)) {
            return false;
        }
        // An overlay marks a removed file with the character device 0:0.
        if metadata.file_type().is_char_device() && metadata.rdev() == 0 {
            let mut whiteout = OsString::from(WHITEOUT_PREFIX);
            whiteout.push(name.file_name().unwrap_or_default());
            entries.push(PackEntry { source: None, name: name.with_file_name(whiteout) });
            return false;
        }
        let source = upper.join(name);
        let hides_lower_layers = metadata.is_dir() && is_opaque(&source);
        entries.push(PackEntry { source: Some(source), name: name.into() });
        if hides_lower_layers {
            entries.push(PackEntry { source: None, name: name.join(OPAQUE_WHITEOUT) });
        }
        true
    })?;
    Ok(entries)
}

/// Returns whether an overlay has marked `dir` as hiding what the lower layers have there.
fn is_opaque(dir: &Path) -> bool {
    ["user.overlay.opaque", "trusted.overlay.opaque"].into_iter().any(|attribute| {
        let mut value = [0];
        rustix::fs::lgetxattr(dir, attribute, &mut value).is_ok() && value == *b"y"
    })
}

/// `MatchedSources` holds the files that the patterns of a `COPY` select.
#[derive(Debug)]
pub struct MatchedSources {
    pub items: Vec<PackEntry>,
    /// The patterns matched exactly one path, and it is not a directory.
    pub is_one_file: bool,
}

/// Selects the sources of a `COPY`. A file is packed under its last component, and a directory gives its content.
pub fn copy_sources(root: &Path, patterns: &[String], ignore: &DockerIgnore) -> Result<MatchedSources> {
    let mut items = Vec::new();
    let mut matches = 0;
    let mut is_one_file = false;
    for pattern in patterns {
        ensure!(!climbs_out(0, pattern.as_ref()), "the source {pattern:?} lies outside the context");
        let matches_before = matches;
        for path in expand(root, pattern)? {
            let resolved = resolve(root, &path)?;
            let full_path = root.join(&resolved);
            let Ok(metadata) = full_path.symlink_metadata() else { continue };
            let items_before = items.len();
            let is_ignored = ignore.is_ignored(&resolved) || ignore.is_ignored(&path);
            if metadata.is_dir() {
                add_dir_content(root, &resolved, ignore, &mut items)?;
            } else if !is_ignored {
                items.push(PackEntry {
                    source: Some(full_path),
                    name: path.file_name().unwrap_or_default().into(),
                });
            }
            if !is_ignored || items.len() > items_before {
                matches += 1;
                is_one_file = matches == 1 && !metadata.is_dir();
            }
        }
        // As in Docker, a wildcard may match nothing.
        ensure!(
            matches > matches_before || has_wildcard(pattern),
            "the source {pattern:?} does not exist, or .dockerignore leaves it out"
        );
    }
    Ok(MatchedSources { items, is_one_file })
}

/// Adds what is below `dir` and is not ignored. An ignored directory is added too, once something in it is included.
fn add_dir_content(root: &Path, dir: &Path, ignore: &DockerIgnore, items: &mut Vec<PackEntry>) -> Result<()> {
    let full_dir = root.join(dir);
    // These are the current entry and those of its ancestors that have not been added.
    let mut pending: Vec<PathBuf> = Vec::new();
    walk(&full_dir, |name, metadata| {
        pending.retain(|ancestor| name.starts_with(ancestor));
        pending.push(name.into());
        if ignore.is_ignored(&dir.join(name)) {
            return metadata.is_dir() && ignore.may_include_below(&dir.join(name));
        }
        items.extend(pending.drain(..).map(|name| PackEntry { source: Some(full_dir.join(&name)), name }));
        true
    })
}

fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Returns the paths that `pattern` stands for, by expanding one component at a time. They need not exist.
fn expand(root: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if !has_wildcard(part) {
            for path in &mut paths {
                path.push(part);
            }
            continue;
        }
        let wildcard = Pattern::new(&part.replace("**", "*"))
            .with_context(|| format!("the source {pattern:?} is no valid pattern"))?;
        let mut expanded = Vec::new();
        for path in &paths {
            let names = names_in(&root.join(resolve(root, path)?)).unwrap_or_default();
            let matching = names.iter().filter(|name| wildcard.matches(&name.to_string_lossy()));
            expanded.extend(matching.map(|name| path.join(name)));
        }
        paths = expanded;
    }
    Ok(paths)
}
