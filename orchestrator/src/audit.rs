//! `flashpan audit` checks the signed audit log, and exports what an auditor needs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_audit::verify::{self, IntegrityError, VerifiedRange};
use flashpan_audit::{AuditLog, AuditSettings, PUBLIC_KEY_FILE, PublicKey};
use flashpan_host::store::home::Home;

/// These are the subcommands of `flashpan audit`.
#[derive(Debug, clap::Subcommand)]
pub enum AuditCommand {
    /// Check the log, or one receipt, with the public key alone. Exits with 1 if it has been tampered with
    Verify(VerifyArgs),
    /// Print a signed statement of where the log ends. Keep it elsewhere, and a cut-off tail will show
    Checkpoint,
    /// Print the public key, for an auditor
    Key,
}

/// These are the arguments of `flashpan audit verify`.
#[derive(Debug, clap::Args)]
pub struct VerifyArgs {
    /// A log's directory, or a file with one receipt (default: this machine's log)
    path: Option<PathBuf>,
    /// The key in hex, or a file that has it (default: this machine's)
    #[arg(long, value_name = "KEY")]
    public_key: Option<String>,
    /// From `flashpan audit checkpoint`
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
}

/// Runs `flashpan audit`, and returns its exit code.
pub fn main(command: AuditCommand) -> Result<u8> {
    match command {
        AuditCommand::Checkpoint => print_checkpoint(&Home::open()?)?,
        AuditCommand::Key => print_public_key(&Home::open()?)?,
        AuditCommand::Verify(args) => match verify_log_or_receipt(args) {
            Ok(description) => println!("ok: {description}"),
            Err(error) => {
                println!("FAILED: {}", error.downcast::<IntegrityError>()?);
                return Ok(1);
            }
        },
    }
    Ok(0)
}

/// Opens the log without pruning it, since the server's configuration is not known here.
fn open_log(home: &Home) -> Result<AuditLog> {
    AuditLog::open(home, AuditSettings { keep_files: 0, ..AuditSettings::default() })
}

fn print_checkpoint(home: &Home) -> Result<()> {
    ensure!(
        home.audit_dir().exists(),
        "there is no audit log in {}; set FLASHPAN_HOME as the server has it",
        home.dir().display()
    );
    println!("{}", open_log(home)?.checkpoint()?);
    Ok(())
}

fn print_public_key(home: &Home) -> Result<()> {
    if !home.audit_dir().exists() {
        eprintln!("flashpan: there was no audit log in {}, so this key is new", home.dir().display());
        open_log(home)?;
    }
    println!("{}", PublicKey::read(&home.audit_dir().join(PUBLIC_KEY_FILE))?);
    Ok(())
}

/// Returns a description of what was verified. Tampering is an error of the type [`IntegrityError`].
fn verify_log_or_receipt(args: VerifyArgs) -> Result<String> {
    // The key that came with a copy is never used: whoever forged the copy could have replaced that too.
    let key = match &args.public_key {
        Some(given) => PublicKey::parse(given).map_or_else(|| PublicKey::read(given.as_ref()), Ok)?,
        None => {
            PublicKey::read(&Home::open()?.audit_dir().join(PUBLIC_KEY_FILE)).context("pass --public-key")?
        }
    };
    let path = match args.path {
        Some(path) => path,
        None => Home::open()?.audit_dir(),
    };
    if path.is_dir() {
        return verify_log(&path, &key, args.checkpoint.as_deref());
    }
    ensure!(args.checkpoint.is_none(), "a checkpoint is about a whole log; name the log's directory");
    let record = verify::verify_record(&path, &key)?;
    Ok(format!("a record of kind {}, made at {} and signed by {key}", record["kind"], record["time"]))
}

fn verify_log(dir: &Path, key: &PublicKey, checkpoint_file: Option<&Path>) -> Result<String> {
    let checkpoint = checkpoint_file.map(|file| verify::verify_record(file, key)).transpose()?;
    let VerifiedRange { first, last } = verify::verify_log(dir, key, checkpoint.as_ref())?;
    let span = if last == 0 { "no records".into() } else { format!("records {first} to {last}") };
    let tail = if checkpoint.is_some() {
        "it holds the checkpoint"
    } else {
        "only --checkpoint could show a cut-off tail"
    };
    Ok(format!("{span}, signed by {key}; {tail}"))
}
