//! Which files go into a layer.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;

use crate::resolve::{climbs_out, resolve};
use crate::{Ignore, Item, OPAQUE, WHITEOUT};

/// Visits what is below `top` in a fixed order, by its path from there. `visit` says whether to enter it.
fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> bool) -> Result<()> {
    let mut waiting = vec![PathBuf::new()];
    while let Some(name) = waiting.pop() {
        let place = top.join(&name);
        let found = place.symlink_metadata().with_context(|| format!("reading {place:?}"))?;
        if (name.as_os_str().is_empty() || visit(&name, &found)) && found.is_dir() {
            waiting.extend(names_in(&place)?.iter().rev().map(|child| name.join(child)));
        }
    }
    Ok(())
}

pub(crate) fn names_in(dir: &Path) -> Result<Vec<OsString>> {
    let names = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = names.with_context(|| format!("reading {dir:?}"))?;
    names.sort();
    Ok(names)
}

pub fn whole(root: &Path) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    walk(root, |name, _| {
        items.push(Item { source: Some(root.join(name)), name: name.into() });
        true
    })?;
    Ok(items)
}

/// What the files take on disk.
pub fn measure(root: &Path) -> Result<u64> {
    let mut bytes = 0;
    walk(root, |_, found| {
        bytes += found.blocks() * 512 / if found.is_dir() { 1 } else { found.nlink().max(1) };
        true
    })?;
    Ok(bytes)
}

/// The upper directory of an overlay, with its marks of removal turned into whiteouts.
pub fn changes(upper: &Path, left_out: &[&str]) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    walk(upper, |name, found| {
        let source = upper.join(name);
        let is_opaque = |attribute: &str| {
            let mut value = [0];
            rustix::fs::lgetxattr(&source, attribute, &mut value).is_ok() && value == *b"y"
        };
        if left_out.iter().any(|path| name == Path::new(path)) {
            return false;
        } else if found.file_type().is_char_device() && found.rdev() == 0 {
            let mut whiteout = OsString::from(WHITEOUT);
            whiteout.push(name.file_name().unwrap_or_default());
            items.push(Item { source: None, name: name.with_file_name(whiteout) });
            return false;
        }
        let hides =
            found.is_dir() && ["user.overlay.opaque", "trusted.overlay.opaque"].into_iter().any(is_opaque);
        items.push(Item { source: Some(source), name: name.into() });
        items.extend(hides.then(|| Item { source: None, name: name.join(OPAQUE) }));
        true
    })?;
    Ok(items)
}

#[derive(Debug)]
pub struct Selection {
    pub items: Vec<Item>,
    matches: usize,
    pub is_one_file: bool,
}

/// The sources of a `COPY`: a file goes by its last name, and a directory gives its content.
pub fn sources(root: &Path, patterns: &[String], ignore: &Ignore) -> Result<Selection> {
    let mut selection = Selection { items: Vec::new(), matches: 0, is_one_file: false };
    for pattern in patterns {
        ensure!(!climbs_out(0, pattern.as_ref()), "the source {pattern:?} lies outside the context");
        let before = selection.matches;
        for path in expand(root, pattern)? {
            let real = resolve(root, &path)?;
            let place = root.join(&real);
            let Ok(found) = place.symlink_metadata() else { continue };
            let items = &mut selection.items;
            let (count, is_ignored) = (items.len(), ignore.has(&real) || ignore.has(&path));
            if found.is_dir() {
                // Ignored directories that are entered all the same come too, once something in them is wanted.
                let mut above: Vec<PathBuf> = Vec::new();
                walk(&place, |name, found| {
                    above.retain(|dir| name.starts_with(dir));
                    above.push(name.into());
                    if ignore.has(&real.join(name)) {
                        return found.is_dir() && ignore.may_spare_below(&real.join(name));
                    }
                    items.extend(above.drain(..).map(|name| Item { source: Some(place.join(&name)), name }));
                    true
                })?;
            } else if !is_ignored {
                items.push(Item { source: Some(place), name: path.file_name().unwrap_or_default().into() });
            }
            if !is_ignored || items.len() > count {
                selection.matches += 1;
                selection.is_one_file = selection.matches == 1 && !found.is_dir();
            }
        }
        // As in Docker, a wildcard may match nothing.
        ensure!(
            selection.matches > before || has_wildcard(pattern),
            "the source {pattern:?} does not exist, or .dockerignore leaves it out"
        );
    }
    Ok(selection)
}

fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn expand(root: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern.split('/').filter(|part| !matches!(*part, "" | ".")) {
        let wildcard = has_wildcard(part).then(|| Pattern::new(&part.replace("**", "*"))).transpose();
        let wildcard = wildcard.with_context(|| format!("the source {pattern:?} is no valid pattern"))?;
        let mut longer = Vec::new();
        for path in &paths {
            let Some(wildcard) = &wildcard else {
                longer.push(path.join(part));
                continue;
            };
            let names = names_in(&root.join(resolve(root, path)?)).unwrap_or_default();
            let matching = names.iter().filter(|name| wildcard.matches(&name.to_string_lossy()));
            longer.extend(matching.map(|name| path.join(name)));
        }
        paths = longer;
    }
    Ok(paths)
}
