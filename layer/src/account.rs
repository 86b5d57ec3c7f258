//! This module looks up an image's users and groups.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashpan_protocol::User;
use serde::{Deserialize, Serialize};

use crate::resolve::resolve;

const NOBODY: u32 = 65534;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// An `Account` is a user of an image, with what the image's `/etc/passwd` says about that user.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub user: User,
    /// The name and the home are both `None` for a uid that `/etc/passwd` lacks.
    pub name: Option<String>,
    pub home: Option<String>,
}

/// Returns `id` if an image may use it, and otherwise the id of `nobody`. An image has the ids up to 65535; the next
/// id stands for the host's own user while a tree is made.
pub(crate) fn id_or_nobody(id: u64) -> u32 {
    u16::try_from(id).map_or(NOBODY, u32::from)
}

/// Returns the text of a regular file in the tree, or an empty string if there is no such file to read.
pub fn read_text_file(root: &Path, path: &str) -> String {
    let mut bytes = Vec::new();
    if let Ok(full_path) = resolve(root, path.as_ref()).map(|resolved| root.join(resolved))
        && full_path.is_file()
        && let Ok(file) = File::open(full_path)
    {
        let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Finds the row of `/etc/passwd` or `/etc/group` whose name or id is `wanted`, and returns its id and its fields.
/// A number or `root` that has no row is returned with no fields.
pub fn find_row<'a>(table: &'a str, wanted: &str) -> Option<(u64, Vec<&'a str>)> {
    let number = wanted.parse::<u64>().ok();
    for line in table.lines() {
        let fields: Vec<_> = line.split(':').collect();
        let Some(Ok(id)) = fields.get(2).map(|id| id.parse()) else { continue };
        if number.map_or(fields[0] == wanted, |number| number == id) {
            return Some((id, fields));
        }
    }
    let id = if wanted == "root" { 0 } else { number? };
    Some((id, Vec::new()))
}

/// Looks up `USER[:GROUP]`, where each part is a name or a number. As in Docker, an empty user is root, and the
/// group defaults to the user's own or else to root's.
pub fn find(root: &Path, text: &str) -> Result<Account> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let passwd = read_text_file(root, "/etc/passwd");
    let groups = read_text_file(root, "/etc/group");
    let (uid, fields) = find_row(&passwd, if user.is_empty() { "0" } else { user })
        .with_context(|| format!("the image's /etc/passwd has no user {user:?}; add it, or give a number"))?;
    let gid = match group {
        "" => fields.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0),
        _ => {
            let (gid, _) = find_row(&groups, group)
                .with_context(|| format!("the image's /etc/group has no group {group:?}"))?;
            gid
        }
    };
    ensure!(uid.max(gid) <= u16::MAX.into(), "the user {text:?} has an id above 65535; give it a lower one");
    let field =
        |index: usize| fields.get(index).filter(|text| !text.is_empty()).map(|text| (*text).to_owned());
    Ok(Account {
        user: User { uid: id_or_nobody(uid), gid: id_or_nobody(gid) },
        name: field(0),
        home: field(5),
    })
}
