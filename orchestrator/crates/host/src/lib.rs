//! The machine that Flashpan runs on: its processes, cgroups and tools, and what stands in the way.

#![forbid(unsafe_code)]

pub mod agent_executable;
pub mod cgroups;
pub mod file_lock;
pub mod gateway;
pub mod helper;
pub mod label;
pub mod landing;
pub mod memory;
pub mod metrics;
pub mod process;
pub mod progress;
pub mod store;
pub mod tools;
pub mod uid;

use std::io::Read;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};

/// The cure for whatever `setup --host` can change.
pub fn setup_host_cure() -> String {
    let program = std::env::current_exe().map_or("flashpan".into(), |path| path.display().to_string());
    format!("run `sudo {program} setup --host`")
}

/// Why something cannot work on this host, and what to do about it.
#[derive(Debug, Clone, serde::Serialize, thiserror::Error)]
#[error("{cause}. To fix it, {cure}")]
pub struct HostError {
    pub cause: String,
    pub cure: String,
}

impl HostError {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> HostError {
        HostError { cause: cause.into(), cure: cure.into() }
    }
}

/// How long Flashpan waits for its own machinery. `FLASHPAN_TIME_SCALE` stretches that on a slow host; it
/// never changes a program's limits.
pub fn scaled_timeout(seconds: u32) -> Duration {
    static SCALE: LazyLock<u32> =
        LazyLock::new(|| setting("FLASHPAN_TIME_SCALE").and_then(|text| text.parse().ok()).unwrap_or(1));
    Duration::from_secs(seconds.into()) * SCALE.clamp(1, 100)
}

/// A panic elsewhere is no reason to stop serving.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The failure, with its cure if the host has run out of something. Many have been made text on their way here.
pub fn with_cure(error: &anyhow::Error) -> String {
    const MORE_FILES: &str = "retry, and raise the server's limit on open files (`LimitNOFILE`)";
    const CURES: [(&str, &str); 4] = [
        ("No space left on device", "make room on the disk of FLASHPAN_HOME or FLASHPAN_CACHE"),
        ("Too many open files", MORE_FILES),
        ("out of descriptors", MORE_FILES),
        ("Cannot allocate memory", "retry, and lower `--max-running` or give the server more memory"),
    ];
    let text = format!("{error:#}");
    let cure = CURES.iter().find(|(sign, _)| text.contains(sign));
    cure.map_or_else(|| text.clone(), |(_, cure)| format!("{text}; {cure}"))
}

pub fn since_epoch() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// To the microsecond.
pub fn milliseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e6).round() / 1e3
}

/// An environment variable; an empty one counts as unset.
pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A blocking client that trusts the system's certificates and honours the proxy variables.
pub fn http_client() -> ureq::Agent {
    http_settings().build().into()
}

pub fn http_settings() -> ureq::config::ConfigBuilder<ureq::typestate::AgentScope> {
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(15)))
        .http_status_as_error(false)
}

pub fn is_loopback(url: &hyper::Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

/// Work on many bytes is done off the runtime's threads, where it would delay other runs' timers.
pub fn sized<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > flashpan_protocol::CHUNK { tokio::task::block_in_place(work) } else { work() }
}

/// On a plain thread, which an interrupted process need not wait for. It starts at once.
pub fn detached<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || drop(sender.send(work())));
    async { result.await? }
}

/// Without any byte-order mark, which Bash would take for part of a command.
pub fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "it exceeds the limit of {max_mib} MiB");
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8; save it in that encoding")?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("every kernel that Flashpan runs on has getrandom");
    bytes
}

/// The last lines of another program's output, safe to show on a terminal.
pub fn last_lines(output: &[u8], count: usize) -> String {
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    let tidy = |line: &&str| line.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect();
    lines[lines.len().saturating_sub(count)..].iter().map(tidy).collect::<Vec<String>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn last_lines_carry_no_terminal_escapes() {
        assert_eq!(super::last_lines(b"old\none\r\n\n\x1b[2Jtwo\x07\n", 2), "one\n [2Jtwo ");
    }
}
