//! The sources of a `COPY`, packed before it is known where in the image they will go.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashpan_host::detached;
use flashpan_image::name::{Digest, Hashed};
use flashpan_image::store::Store;
use flashpan_image::tree::Tree;
use flashpan_layer::{Ignore, Packer, Task, XATTR_KEY, select};
use flashpan_protocol::User;
use sha2::{Digest as _, Sha256};
use tar::{Archive, Builder, Entry, EntryType, Header};

#[derive(Debug)]
pub struct Parcel {
    tar: File,
    pub is_one_file: bool,
    pub names: usize,
    /// Of all but the times and the host's owners, which differ from one checkout to the next.
    pub fingerprint: Digest,
    pub dirs: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Placement {
    pub destination: PathBuf,
    /// The destination is the one file's new name.
    pub renames: bool,
    /// Directories that are there already, and keep their own modes.
    pub present: BTreeSet<PathBuf>,
    pub owner: Option<User>,
    pub mode: Option<u32>,
}

impl Parcel {
    pub async fn from_context(
        store: &Store,
        context: &Path,
        patterns: Vec<String>,
        ignore: Ignore,
        most: u64,
    ) -> Result<Parcel> {
        let (mut tar, context) = (store.stage()?.into_file(), context.to_owned());
        detached(move || {
            let selection = select::sources(&context, &patterns, &ignore)?;
            let mut packer = BufReader::with_capacity(256 << 10, Packer::new(selection.items)).take(most);
            ensure!(
                io::copy(&mut packer, &mut tar)? < most,
                "its sources exceed {} MiB; --max-size-mib raises the limit",
                most >> 20
            );
            Parcel::survey(tar, selection.is_one_file, false)
        })
        .await
    }

    pub async fn from_tree(store: &Store, tree: &Tree, patterns: Vec<String>) -> Result<Parcel> {
        let tar = store.stage()?.into_file();
        let is_one_file = tree.ask(Task::Copy(patterns), Some(tar.try_clone()?.into())).await?;
        detached(move || Parcel::survey(tar, is_one_file, true)).await
    }

    pub fn survey(mut tar: File, is_one_file: bool, keeps_owners: bool) -> Result<Parcel> {
        tar.rewind()?;
        let (mut hash, mut dirs, mut names) = (Sha256::new(), Vec::new(), 0);
        for entry in Archive::new(BufReader::with_capacity(256 << 10, &tar)).entries()? {
            let mut entry = entry?;
            let (name, header) = (entry.path()?.into_owned(), entry.header());
            let owner = keeps_owners.then_some((header.uid()?, header.gid()?));
            dirs.extend(header.entry_type().is_dir().then(|| name.clone()));
            hash.update(format!(
                "{:?}",
                (name, header.entry_type(), header.mode()?, owner, entry.link_name()?)
            ));
            hash.update(format!("{:?}", attributes(&mut entry)?));
            let mut content = Hashed::new(entry);
            io::copy(&mut content, &mut io::sink())?;
            hash.update(content.digest().hex());
            names += 1;
        }
        Ok(Parcel { tar, is_one_file, names, fingerprint: hash.into(), dirs })
    }

    pub fn place(mut self, placement: &Placement, layer: &mut Builder<impl Write>) -> Result<()> {
        self.tar.rewind()?;
        let locate = |name: &Path| {
            if placement.renames { placement.destination.clone() } else { placement.destination.join(name) }
        };
        for entry in Archive::new(BufReader::with_capacity(256 << 10, &self.tar)).entries()? {
            let mut entry = entry?;
            let (name, mut header) = (locate(&entry.path()?), entry.header().clone());
            if header.entry_type().is_dir() && placement.present.contains(&name) {
                continue;
            }
            placement.owner.into_iter().for_each(|owner| set_owner(&mut header, owner));
            placement.mode.into_iter().for_each(|mode| header.set_mode(mode));
            let attributes = attributes(&mut entry)?;
            layer.append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
            match entry.link_name()?.map(|target| target.into_owned()) {
                Some(target) if header.entry_type().is_hard_link() => {
                    layer.append_link(&mut header, name, locate(&target))
                }
                Some(target) => layer.append_link(&mut header, name, target),
                None => layer.append_data(&mut header, name, entry),
            }?;
        }
        Ok(())
    }
}

fn attributes(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(String, Vec<u8>)>> {
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let pairs =
        records.filter_map(|record| Some((record.key().ok()?.to_owned(), record.value_bytes().to_vec())));
    Ok(pairs.filter(|(key, _)| key.starts_with(XATTR_KEY)).collect())
}

fn set_owner(header: &mut Header, owner: User) {
    header.set_uid(owner.uid.into());
    header.set_gid(owner.gid.into());
}

pub fn add_dir(layer: &mut Builder<impl Write>, name: &Path, owner: User) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Directory);
    header.set_size(0);
    header.set_mode(0o755);
    header.set_mtime(0);
    set_owner(&mut header, owner);
    layer.append_data(&mut header, name, io::empty())
}
