//! Works on an image's tree, as the root of its ids and with no other file in reach.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::mount;
use flashpan_confine::namespace::Side;
use flashpan_confine::tube::Tube;
use flashpan_layer::{Ignore, Item, Packer, Task, account, furnish, select};
use serde_json::{Value, json};

const BUFFER: usize = 256 << 10;

/// The host's message comes with a file that holds the [`Task`], one for the answer, and the task's stream.
pub fn work(tree: &Path) -> Result<u8> {
    let host = Tube::from_stdin()?;
    if let Side::Outside(code) = super::build::become_root(&host)? {
        return Ok(code);
    }
    let mut files = host.receive::<()>()?.1.into_iter().map(File::from);
    let (task, answer) = files.next().zip(files.next()).context("the task is missing")?;
    let task = serde_json::from_reader(BufReader::new(task))?;
    let outcome =
        enter(tree).and_then(|()| perform(task, files.next())).map_err(|error| format!("{error:#}"));
    (&answer).write_all(json!(outcome).to_string().as_bytes())?;
    host.send(&(), &[])?;
    Ok(0)
}

fn enter(tree: &Path) -> Result<()> {
    fs::create_dir_all(tree)?;
    mount::bind(tree, tree)?;
    mount::restrict(tree, mount::MountFlags::NOEXEC)?;
    mount::pivot(tree)
}

fn perform(task: Task, stream: Option<File>) -> Result<Value> {
    let (root, stream) = (Path::new("/"), stream.context("the task's stream is missing"));
    Ok(match task {
        Task::Apply(bounds) => {
            json!(flashpan_layer::apply(root, BufReader::with_capacity(BUFFER, stream?), bounds)?)
        }
        Task::Pack => json!(pack(select::whole(root)?, stream?)?),
        Task::Copy(patterns) => {
            let selection = select::sources(root, &patterns, &Ignore::default())?;
            json!(pack(selection.items, stream?).map(|()| selection.is_one_file)?)
        }
        Task::AreDirs(paths) => paths.iter().map(|path| flashpan_layer::is_dir(root, path)).collect(),
        Task::Account(text) => json!(account::find(root, &text)?),
        Task::MountPoints => json!(furnish::mount_points(root)?),
        Task::Furnish(plan) => serde_json::to_value(furnish::furnish(root, plan)?)?,
        Task::Measure => json!(select::measure(root)?),
    })
}

fn pack(items: Vec<Item>, stream: File) -> io::Result<()> {
    let mut stream = BufWriter::with_capacity(BUFFER, stream);
    io::copy(&mut Packer::new(items), &mut stream)?;
    stream.flush()
}
