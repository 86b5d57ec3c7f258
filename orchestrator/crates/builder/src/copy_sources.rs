//! Packs the sources of a `COPY`, before it is known where in the image they will go.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashpan_host::spawn_detached;
use flashpan_image::name::{Digest, HashingReader};
use flashpan_image::store::ImageStore;
use flashpan_image::tree::Tree;
use flashpan_layer::{DockerIgnore, TarPacker, TreeOperation, XATTR_KEY_PREFIX, select};
use flashpan_protocol::User;
use sha2::{Digest as _, Sha256};
use tar::{Archive, Builder, Entry, EntryType, Header};

/// `CopySources` holds the files that one `COPY` copies, as a tar in a temporary file.
#[derive(Debug)]
pub struct CopySources {
    tar: File,
    /// This is set if the source is a single file, which the destination may rename.
    pub is_one_file: bool,
    pub entry_count: usize,
    /// This digest covers everything but the times and the host's owners, which differ from one checkout to the next.
    pub fingerprint: Digest,
    /// These are the directories among the entries.
    pub dirs: Vec<PathBuf>,
}

/// A `Placement` says where in the image the sources go, and with what owner and mode.
#[derive(Debug)]
pub struct Placement {
    pub destination: PathBuf,
    /// If this is set, the destination is the single file's new name instead of a directory.
    pub is_rename: bool,
    /// These directories are in the image already, and keep their own modes.
    pub existing_dirs: BTreeSet<PathBuf>,
    pub owner: Option<User>,
    pub mode: Option<u32>,
}

/// `SourceOwners` says whether the owners in a tar reach the image, and so belong in its fingerprint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceOwners {
    Kept,
    Ignored,
}

impl CopySources {
    /// Packs the files of the build context that match `patterns`, in less than `max_bytes`.
    pub async fn from_context(
        store: &ImageStore,
        context: &Path,
        patterns: Vec<String>,
        ignore: DockerIgnore,
        max_bytes: u64,
    ) -> Result<CopySources> {
        let mut tar = store.stage()?.into_file();
        let context = context.to_owned();
        spawn_detached(move || {
            let selection = select::copy_sources(&context, &patterns, &ignore)?;
            let mut packer =
                BufReader::with_capacity(256 << 10, TarPacker::new(selection.items)).take(max_bytes);
            ensure!(
                io::copy(&mut packer, &mut tar)? < max_bytes,
                "its sources exceed {} MiB; --max-size-mib raises the limit",
                max_bytes >> 20
            );
            CopySources::from_tar(tar, selection.is_one_file, SourceOwners::Ignored)
        })
        .await
    }

    /// Packs the files of another stage or image that match `patterns`.
    pub async fn from_tree(store: &ImageStore, tree: &Tree, patterns: Vec<String>) -> Result<CopySources> {
        let tar = store.stage()?.into_file();
        let is_one_file = tree.run_task(TreeOperation::Copy(patterns), Some(tar.try_clone()?.into())).await?;
        spawn_detached(move || CopySources::from_tar(tar, is_one_file, SourceOwners::Kept)).await
    }

    /// Reads through a finished tar to count and fingerprint its entries.
    pub fn from_tar(mut tar: File, is_one_file: bool, owners: SourceOwners) -> Result<CopySources> {
        tar.rewind()?;
        let mut hash = Sha256::new();
        let mut dirs = Vec::new();
        let mut entry_count = 0;
        for entry in Archive::new(BufReader::with_capacity(256 << 10, &tar)).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.into_owned();
            let header = entry.header();
            let owner = (owners == SourceOwners::Kept).then_some((header.uid()?, header.gid()?));
            if header.entry_type().is_dir() {
                dirs.push(name.clone());
            }
            hash.update(format!(
                "{:?}",
                (name, header.entry_type(), header.mode()?, owner, entry.link_name()?)
            ));
            hash.update(format!("{:?}", extended_attributes(&mut entry)?));
            let mut content = HashingReader::new(entry);
            io::copy(&mut content, &mut io::sink())?;
            hash.update(content.digest().hex());
            entry_count += 1;
        }
        Ok(CopySources { tar, is_one_file, entry_count, fingerprint: hash.into(), dirs })
    }

    /// Appends the entries to `layer`, as `placement` says.
    pub fn append_to(mut self, placement: &Placement, layer: &mut Builder<impl Write>) -> Result<()> {
        self.tar.rewind()?;
        let locate = |name: &Path| {
            if placement.is_rename { placement.destination.clone() } else { placement.destination.join(name) }
        };
        for entry in Archive::new(BufReader::with_capacity(256 << 10, &self.tar)).entries()? {
            let mut entry = entry?;
            let name = locate(&entry.path()?);
            let mut header = entry.header().clone();
            if header.entry_type().is_dir() && placement.existing_dirs.contains(&name) {
                continue;
            }
            if let Some(owner) = placement.owner {
                set_owner(&mut header, owner);
            }
            if let Some(mode) = placement.mode {
                header.set_mode(mode);
            }
            let attributes = extended_attributes(&mut entry)?;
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

fn extended_attributes(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(String, Vec<u8>)>> {
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let pairs =
        records.filter_map(|record| Some((record.key().ok()?.to_owned(), record.value_bytes().to_vec())));
    Ok(pairs.filter(|(key, _)| key.starts_with(XATTR_KEY_PREFIX)).collect())
}

fn set_owner(header: &mut Header, owner: User) {
    header.set_uid(owner.uid.into());
    header.set_gid(owner.gid.into());
}

/// Appends a directory with mode 755 to `layer`.
pub fn add_dir(layer: &mut Builder<impl Write>, name: &Path, owner: User) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Directory);
    header.set_size(0);
    header.set_mode(0o755);
    header.set_mtime(0);
    set_owner(&mut header, owner);
    layer.append_data(&mut header, name, io::empty())
}
