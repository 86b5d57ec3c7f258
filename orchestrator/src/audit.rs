//! `flashpan audit`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_audit::verify::{self, Fault, Span};
use flashpan_audit::{Log, PUBLIC_KEY, PublicKey, Settings};
use flashpan_host::store::home::Home;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Check the log, or one receipt, with the public key alone. Exits with 1 if it has been tampered with
    Verify(Verify),
    /// Print a signed statement of where the log ends. Keep it elsewhere, and a cut-off tail will show
    Checkpoint,
    /// Print the public key, for an auditor
    Key,
}

#[derive(Debug, clap::Args)]
pub struct Verify {
    /// A log's directory, or a file with one receipt (default: this machine's log)
    path: Option<PathBuf>,
    /// The key in hex, or a file that has it (default: this machine's)
    #[arg(long, value_name = "KEY")]
    public_key: Option<String>,
    /// From `flashpan audit checkpoint`
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
}

pub fn audit(command: Command) -> Result<u8> {
    let open = |home: &Home| Log::open(home, Settings { keep_files: 0, ..Settings::default() });
    match command {
        Command::Checkpoint => {
            let home = Home::open()?;
            let missing = format!(
                "there is no audit log in {}; set FLASHPAN_HOME as the server has it",
                home.dir().display()
            );
            ensure!(home.audit_dir().exists(), missing);
            println!("{}", open(&home)?.checkpoint()?);
        }
        Command::Key => {
            let home = Home::open()?;
            if !home.audit_dir().exists() {
                eprintln!("flashpan: there was no audit log in {}, so this key is new", home.dir().display());
                open(&home)?;
            }
            println!("{}", PublicKey::read(&home.audit_dir().join(PUBLIC_KEY))?);
        }
        Command::Verify(options) => match check(options) {
            Ok(verdict) => println!("ok: {verdict}"),
            Err(error) => {
                println!("FAILED: {}", error.downcast::<Fault>()?);
                return Ok(1);
            }
        },
    }
    Ok(0)
}

fn check(options: Verify) -> Result<String> {
    // Never the key that came with a copy: whoever forged the copy could have replaced that too.
    let key = match &options.public_key {
        Some(given) => PublicKey::parse(given).map_or_else(|| PublicKey::read(given.as_ref()), Ok)?,
        None => PublicKey::read(&Home::open()?.audit_dir().join(PUBLIC_KEY)).context("pass --public-key")?,
    };
    let path = options.path.map_or_else(|| Home::open().map(|home| home.audit_dir()), Ok)?;
    if !path.is_dir() {
        ensure!(options.checkpoint.is_none(), "a checkpoint is about a whole log; name the log's directory");
        let record = verify::single(&path, &key)?;
        return Ok(format!(
            "a record of kind {}, made at {} and signed by {key}",
            record["kind"], record["time"]
        ));
    }
    let checkpoint = options.checkpoint.map(|file| verify::single(&file, &key)).transpose()?;
    let Span { first, last } = verify::log(&path, &key, checkpoint.as_ref())?;
    let span = if last == 0 { "no records".into() } else { format!("records {first} to {last}") };
    let tail = if checkpoint.is_some() {
        "it holds the checkpoint"
    } else {
        "only --checkpoint could show a cut-off tail"
    };
    Ok(format!("{span}, signed by {key}; {tail}"))
}
