//! An image's users and groups.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashpan_protocol::User;
use serde::{Deserialize, Serialize};

use crate::resolve;

const NOBODY: u32 = 65534;
const MAX_TABLE: u64 = 4 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub user: User,
    /// Both are absent for a number that `/etc/passwd` lacks.
    pub name: Option<String>,
    pub home: Option<String>,
}

/// An image has the ids up to 65535. The next stands for the host's own user while a tree is made.
pub(crate) fn id_or_nobody(id: u64) -> u32 {
    u16::try_from(id).map_or(NOBODY, u32::from)
}

/// The text of a regular file, or none.
pub fn read(root: &Path, path: &str) -> String {
    let mut bytes = Vec::new();
    let place = resolve(root, path.as_ref()).map(|real| root.join(real)).ok().filter(|place| place.is_file());
    let _ = place.map(|place| File::open(place)?.take(MAX_TABLE).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The row whose name or id is `wanted`, and that id. An id needs no row.
pub fn row<'a>(table: &'a str, wanted: &str) -> Option<(u64, Vec<&'a str>)> {
    let number = wanted.parse::<u64>().ok();
    let mut rows = table.lines().map(|line| line.split(':').collect::<Vec<_>>());
    let found = rows.find_map(|row| {
        let id = row.get(2)?.parse().ok()?;
        number.map_or(row[0] == wanted, |number| number == id).then_some((id, row))
    });
    found.or(number.or((wanted == "root").then_some(0)).map(|id| (id, Vec::new())))
}

/// `USER[:GROUP]`, each a name or a number. As in Docker, root is the user and the group that nothing names.
pub fn find(root: &Path, text: &str) -> Result<Account> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let (passwd, groups) = (read(root, "/etc/passwd"), read(root, "/etc/group"));
    let (uid, fields) = row(&passwd, if user.is_empty() { "0" } else { user })
        .with_context(|| format!("the image's /etc/passwd has no user {user:?}; add it, or give a number"))?;
    let gid = match group {
        "" => fields.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0),
        _ => row(&groups, group).with_context(|| format!("the image's /etc/group has no group {group:?}"))?.0,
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
