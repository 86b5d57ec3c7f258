//! These path types are validated and normalised when they are parsed, so neither side need trust the other's paths.

use serde::{Deserialize, Serialize};

use crate::constants::WORKSPACE;

/// A path takes at most this many bytes.
pub const MAX_PATH: usize = 1024;
/// One component of a path takes at most this many bytes.
const MAX_NAME: usize = 255;

/// A `WorkspacePath` is a normalised path below the workspace: relative, with no `.`, `..` or empty component.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct WorkspacePath(String);

/// A `PathError` says why a text is not a valid path. Its message is written to follow the path.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("leaves {WORKSPACE}; use a relative path without `..`")]
    Escapes,
    #[error("is not absolute, or has `..`; write it out from `/`")]
    NotAbsolute,
    #[error("names no file; give a path such as `data/input.csv`")]
    NoName,
    #[error("contains a NUL byte; remove it")]
    Nul,
    #[error("is too long; the limits are {MAX_PATH} bytes in all and {MAX_NAME} for one name")]
    TooLong,
}

impl WorkspacePath {
    /// Parses a relative path, or an absolute one that starts with the workspace.
    pub fn new(text: &str) -> Result<Self, PathError> {
        let relative = match text.strip_prefix(WORKSPACE) {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest,
            _ if text.starts_with('/') => return Err(PathError::Escapes),
            _ => text,
        };
        let parts: Vec<_> = relative.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") {
            Err(PathError::Escapes)
        } else if text.contains('\0') {
            Err(PathError::Nul)
        } else if parts.is_empty() || text.ends_with('/') {
            Err(PathError::NoName)
        } else if relative.len() > MAX_PATH || parts.iter().any(|part| part.len() > MAX_NAME) {
            Err(PathError::TooLong)
        } else {
            Ok(WorkspacePath(parts.join("/")))
        }
    }

    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the directories above the file, outermost first.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('/').map(|(end, _)| &self.0[..end])
    }
}

impl TryFrom<String> for WorkspacePath {
    type Error = PathError;

    fn try_from(text: String) -> Result<Self, PathError> {
        WorkspacePath::new(&text)
    }
}

/// A `GuestPath` is a normalised absolute path in a sandbox, other than `/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct GuestPath(String);

impl GuestPath {
    /// Parses an absolute path that has no `..`.
    pub fn new(text: &str) -> Result<Self, PathError> {
        let relative = text.strip_prefix('/').ok_or(PathError::NotAbsolute)?.trim_matches('/');
        match WorkspacePath::new(relative) {
            Ok(path) => Ok(GuestPath(format!("/{}", path.0))),
            Err(PathError::Escapes) => Err(PathError::NotAbsolute),
            Err(error) => Err(error),
        }
    }

    /// Returns the path of the workspace.
    pub fn workspace() -> GuestPath {
        GuestPath(WORKSPACE.into())
    }

    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the path of `name` in this directory.
    pub fn join(&self, name: &str) -> Result<Self, PathError> {
        GuestPath::new(&format!("{}/{name}", self.0))
    }

    /// Returns this path relative to `dir`, or `None` if it lies outside `dir`. For `dir` itself the result is empty.
    pub fn relative_to(&self, dir: &GuestPath) -> Option<&str> {
        let rest = self.0.strip_prefix(&dir.0)?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
    }
}

impl From<&WorkspacePath> for GuestPath {
    fn from(path: &WorkspacePath) -> GuestPath {
        GuestPath(format!("{WORKSPACE}/{}", path.0))
    }
}

impl TryFrom<String> for GuestPath {
    type Error = PathError;

    fn try_from(text: String) -> Result<Self, PathError> {
        GuestPath::new(&text)
    }
}

impl AsRef<std::path::Path> for GuestPath {
    fn as_ref(&self) -> &std::path::Path {
        self.0.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_path_is_absolute_and_plain() {
        assert_eq!(GuestPath::new("//a/./b/").unwrap().as_str(), "/a/b");
        for text in ["a", "/a/../b", ""] {
            assert_eq!(GuestPath::new(text), Err(PathError::NotAbsolute), "{text}");
        }
        assert_eq!(GuestPath::new("/"), Err(PathError::NoName));
    }

    #[test]
    fn a_longer_name_is_not_below_a_shorter_one() {
        let below = |path| {
            GuestPath::new(path).unwrap().relative_to(&GuestPath::new("/a").unwrap()).map(String::from)
        };
        assert_eq!(["/a", "/a/b", "/ab"].map(below), [Some("".into()), Some("b".into()), None]);
    }

    #[test]
    fn equal_paths_are_spelled_alike() {
        for text in ["a/b", "./a//b", "a/./b", "/workspace/a/b"] {
            assert_eq!(WorkspacePath::new(text).unwrap().as_str(), "a/b");
        }
    }

    #[test]
    fn paths_that_leave_the_workspace_are_refused() {
        for text in ["..", "../a", "a/../../b", "/etc/passwd", "/workspace2/a", "/workspace/../etc"] {
            assert_eq!(WorkspacePath::new(text), Err(PathError::Escapes), "{text}");
        }
    }

    #[test]
    fn paths_without_a_file_name_are_refused() {
        for text in ["", ".", "a/", "/workspace"] {
            assert_eq!(WorkspacePath::new(text), Err(PathError::NoName), "{text}");
        }
    }

    #[test]
    fn a_guest_cannot_send_an_escaping_path() {
        let error = serde_json::from_str::<WorkspacePath>(r#""../x""#).unwrap_err();
        assert!(error.to_string().contains("leaves /workspace"));
    }

    #[test]
    fn parents_come_outermost_first() {
        assert_eq!(WorkspacePath::new("a/b/c").unwrap().parents().collect::<Vec<_>>(), ["a", "a/b"]);
    }
}
