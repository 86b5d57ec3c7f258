//! Runs one of the embedded build scripts in a staging directory.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use flashpan_host::helper::{self, Helper};
use flashpan_host::progress::ProgressStep;
use flashpan_host::shortage::FlatError;
use flashpan_host::{last_lines, tools};

/// This goes in front of every script, and makes `mmdebstrap` verify Debian's archive with pinned keys.
const DEBIAN_ARCHIVE: &str = include_str!("../../../../images/debian-archive.sh");

/// A `BuildScript` is a shell script that runs on the host as root over the images' ids.
#[derive(Debug)]
pub struct BuildScript<'a> {
    /// This completes "building ..." in messages.
    pub what: &'a str,
    /// This completes "this is done once and takes ...".
    pub takes: &'a str,
    /// The host must have these programs and files.
    pub needs: &'static [tools::HostDependency],
    pub text: &'static str,
}

impl BuildScript<'_> {
    /// Runs the script in `dir`, with its output in `build.log` there. Dropping the future kills everything that the
    /// script started.
    pub async fn run(self, dir: &Path, arguments: &[OsString]) -> Result<()> {
        let BuildScript { what, takes, needs, text } = self;
        tools::require(&format!("building {what}"), needs)?;
        helper::check_namespaces()?;
        let mut step = ProgressStep::start(&format!("building {what}; this is done once and takes {takes}"));

        let log = File::options().read(true).append(true).create(true).open(dir.join("build.log"))?;
        let mut helper = Helper::program_as_image_root("sh")?;
        helper
            .command
            .args(["-c", &[DEBIAN_ARCHIVE, text].concat(), "build"])
            .args(arguments)
            .current_dir(dir);
        helper.command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        let mut process = helper.start()?;
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            match process.status() {
                None => step.report(tail(&log, 1)?),
                Some(status) if status.success() => return Ok(()),
                Some(status) => {
                    let error = FlatError::from_other_process(tail(&log, 20)?);
                    return Err(error
                        .map_message(|log| format!("building {what} failed ({status}):\n{log}"))
                        .into());
                }
            }
        }
    }
}

/// Makes the file that a script will fill, so that it belongs to this user and not to the image's root.
pub fn create_output(dir: &Path, name: &str) -> Result<()> {
    let path = dir.join(name);
    File::create(&path)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o644))?)
}

fn tail(log: &File, lines: usize) -> Result<String> {
    let mut bytes = [0; 8192];
    let start = log.metadata()?.len().saturating_sub(bytes.len() as u64);
    let length = log.read_at(&mut bytes, start)?;
    Ok(last_lines(&bytes[..length], lines))
}
