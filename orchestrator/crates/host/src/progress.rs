//! Shows slow steps on standard error: a live line on a terminal, and a line now and then in a log.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(20);

/// A `NoticeListener` receives the notices of one task.
pub type NoticeListener = Arc<dyn Fn(&str) + Send + Sync>;

tokio::task_local! {
    static LISTENER: NoticeListener;
}

/// Runs `work` with its notices sent to `listener`, and not to the server's log. It is for a remote caller's work.
pub async fn with_listener<T>(listener: NoticeListener, work: impl Future<Output = T>) -> T {
    LISTENER.scope(listener, work).await
}

/// This is set when a program reads standard error, and so needs every line in the log's format.
pub static IS_LOG_STRUCTURED: AtomicBool = AtomicBool::new(false);

/// Tells the user one line: through the task's listener if it has one, and otherwise on standard error.
pub fn notice(text: &str) {
    if LISTENER.try_with(|listener| listener(text)).is_ok() {
        return;
    }
    if IS_LOG_STRUCTURED.load(Ordering::Relaxed) {
        tracing::info!("{text}");
    } else {
        // A log on a full disk must not stop the work.
        let _ = writeln!(std::io::stderr(), "flashpan: {text}");
    }
}

/// A `ProgressStep` shows the progress of one slow step until it is dropped.
#[derive(Debug)]
pub struct ProgressStep {
    bar: ProgressBar,
    last_logged: Instant,
}

impl ProgressStep {
    /// Announces the step, and starts a spinner if standard error is a terminal.
    pub fn start(title: &str) -> ProgressStep {
        notice(title);
        let has_listener = LISTENER.try_with(|_| ()).is_ok();
        if has_listener {
            return ProgressStep { bar: ProgressBar::hidden(), last_logged: Instant::now() };
        }
        let style =
            ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}").expect("the template is fixed");
        let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(120));
        ProgressStep { bar, last_logged: Instant::now() }
    }

    /// Shows what the step is doing now. Without a terminal, it writes at most one line in each `LOG_INTERVAL`.
    pub fn report(&mut self, detail: String) {
        if self.bar.is_hidden() && self.last_logged.elapsed() >= LOG_INTERVAL {
            self.last_logged = Instant::now();
            notice(&format!("  {:>3} s  {}", self.bar.elapsed().as_secs(), detail.trim()));
        }
        self.bar.set_message(detail);
    }
}
