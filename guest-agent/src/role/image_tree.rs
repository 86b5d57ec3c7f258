//! This role does one operation on an image's tree, as root of the image's ids and with no other file in reach.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::mount;
use flashpan_confine::namespace::ForkSide;
use flashpan_layer::{DockerIgnore, PackEntry, TarPacker, TreeOperation, account, prepare, select};
use serde_json::{Value, json};

use super::namespaces;

const BUFFER_BYTES: usize = 256 << 10;

/// Does the operation that the host sends. The message comes with a file that holds the [`TreeOperation`],
/// a file for the answer, and, if the operation reads or writes a layer, the stream for that.
pub fn run_task(tree: &Path) -> Result<u8> {
    let host = IpcSocket::from_stdin()?;
    if let ForkSide::Outside(code) = namespaces::become_image_root(&host)? {
        return Ok(code);
    }
    let ((), descriptors) = host.receive()?;
    let mut files = descriptors.into_iter().map(File::from);
    let operation_file = files.next().context("the task is missing")?;
    let mut answer_file = files.next().context("the task is missing")?;
    let operation = serde_json::from_reader(BufReader::new(operation_file))?;
    let outcome = pivot_into(tree)
        .and_then(|()| perform(operation, files.next()))
        .map_err(|error| format!("{error:#}"));
    answer_file.write_all(json!(outcome).to_string().as_bytes())?;
    host.send(&(), &[])?;
    Ok(0)
}

fn pivot_into(tree: &Path) -> Result<()> {
    fs::create_dir_all(tree)?;
    mount::bind(tree, tree)?;
    mount::restrict(tree, mount::MountFlags::NOEXEC)?;
    mount::pivot(tree)
}

fn perform(operation: TreeOperation, stream: Option<File>) -> Result<Value> {
    let root = Path::new("/");
    let stream = stream.context("the task's stream is missing");
    Ok(match operation {
        TreeOperation::Apply(limits) => {
            json!(flashpan_layer::apply(root, BufReader::with_capacity(BUFFER_BYTES, stream?), limits)?)
        }
        TreeOperation::Pack => {
            pack(select::all_files(root)?, stream?)?;
            Value::Null
        }
        TreeOperation::Copy(patterns) => {
            let sources = select::copy_sources(root, &patterns, &DockerIgnore::default())?;
            pack(sources.items, stream?)?;
            json!(sources.is_one_file)
        }
        TreeOperation::AreDirs(paths) => {
            paths.iter().map(|path| flashpan_layer::is_dir(root, path)).collect()
        }
        TreeOperation::Account(text) => json!(account::find(root, &text)?),
        TreeOperation::MakeMountPoints => json!(prepare::make_mount_points(root)?),
        TreeOperation::Prepare(config) => serde_json::to_value(prepare::prepare_tree(root, config)?)?,
        TreeOperation::Measure => json!(select::disk_usage(root)?),
        TreeOperation::Flush => {
            flashpan_layer::flush(root)?;
            Value::Null
        }
    })
}

fn pack(items: Vec<PackEntry>, stream: File) -> io::Result<()> {
    let mut stream = BufWriter::with_capacity(BUFFER_BYTES, stream);
    io::copy(&mut TarPacker::new(items), &mut stream)?;
    stream.flush()
}
