//! Builds the guest agent as a static executable, for the orchestrator to embed.
//!
//! It is done here because `cargo install` yields one file and reads no `.cargo/config.toml`.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

fn main() -> Result<(), Box<dyn Error>> {
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("..");
    for input in ["confine", "guest-agent", "layer", "protocol", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    let target = env::var("TARGET")?;
    // Beside the profiles' directories, so that checks, tests and builds share one agent.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let build_dir = out.ancestors().nth(4).ok_or("OUT_DIR is too shallow")?.join("agent");

    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "flashpan-agent", "--profile", "agent", "--target", &target])
        .arg("--target-dir")
        .arg(&build_dir)
        .current_dir(&workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // Sharing the outer build's directory would wait for its lock for ever.
        .env("CARGO_BUILD_BUILD_DIR", &build_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build; it needs a static C library (Debian: libc6-dev)".into());
    }

    let agent = fs::read(build_dir.join(target).join("agent/flashpan-agent"))?;
    println!("cargo::rustc-env=FLASHPAN_AGENT_DIGEST={}", hex::encode(Sha256::digest(&agent)));
    Ok(fs::write(out.join("flashpan-agent"), agent)?)
}
