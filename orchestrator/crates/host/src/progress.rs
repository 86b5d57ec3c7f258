//! Showing a slow step on standard error: a live line on a terminal, and a line now and then in a log.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(20);

pub type Listener = Arc<dyn Fn(&str) + Send + Sync>;

tokio::task_local! {
    static LISTENER: Listener;
}

/// For work that a remote caller asked for: its notices go to `listener`, and not into the server's log.
pub async fn diverted<T>(listener: Listener, work: impl Future<Output = T>) -> T {
    LISTENER.scope(listener, work).await
}

/// Whether a program reads standard error, and so needs every line in the log's format.
pub static IS_STRUCTURED: AtomicBool = AtomicBool::new(false);

pub fn notice(text: &str) {
    match LISTENER.try_with(|listener| listener(text)) {
        Ok(()) => {}
        Err(_) if IS_STRUCTURED.load(Ordering::Relaxed) => tracing::info!("{text}"),
        // A log on a full disk must not stop the work.
        Err(_) => drop(writeln!(std::io::stderr(), "flashpan: {text}")),
    }
}

#[derive(Debug)]
pub struct Step {
    bar: ProgressBar,
    logged: Instant,
}

impl Step {
    pub fn start(title: &str) -> Step {
        notice(title);
        if LISTENER.try_with(|_| ()).is_ok() {
            return Step { bar: ProgressBar::hidden(), logged: Instant::now() };
        }
        let style =
            ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}").expect("the template is fixed");
        let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(120));
        Step { bar, logged: Instant::now() }
    }

    pub fn report(&mut self, detail: String) {
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            notice(&format!("  {:>3} s  {}", self.bar.elapsed().as_secs(), detail.trim()));
        }
        self.bar.set_message(detail);
    }
}
