//! What judging finds.

use flashpan_host::milliseconds;
use flashpan_runtime::Outcome;
use flashpan_types::Status;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Row;

/// How much of each stream a case or a sample shows.
pub const SHOWN: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Accepted,
    WrongAnswer,
    RunError,
    CompileError,
    TimeLimit,
    MemoryLimit,
    OutputLimit,
    CheckerError,
    InternalError,
}

impl Verdict {
    pub fn of(status: Status) -> Verdict {
        match status {
            Status::Ok => Verdict::Accepted,
            Status::Error | Status::DiskLimit | Status::ProcessLimit => Verdict::RunError,
            Status::CompileError => Verdict::CompileError,
            Status::Timeout => Verdict::TimeLimit,
            Status::MemoryLimit => Verdict::MemoryLimit,
            Status::OutputLimit => Verdict::OutputLimit,
        }
    }

    /// Whether it says anything of the program.
    pub fn is_scored(self) -> bool {
        !matches!(self, Verdict::CheckerError | Verdict::InternalError)
    }

    pub fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().into()
    }

    /// As human-eval words it.
    fn result(self, message: &str) -> String {
        match self {
            Verdict::Accepted => "passed".into(),
            Verdict::TimeLimit => "timed out".into(),
            Verdict::CheckerError | Verdict::InternalError => format!("not graded: {message}"),
            _ => format!("failed: {message}"),
        }
    }

    pub fn row(self, message: &str) -> Row {
        let mut row = Row::default();
        row.set("result", self.result(message));
        row.set("passed", self.is_scored().then_some(self == Verdict::Accepted));
        row.set("verdict", self);
        row
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct CaseResult {
    pub verdict: Verdict,
    /// Why it is not accepted, or what the checker said
    pub message: String,
    #[schema(required)]
    pub exit_code: Option<u8>,
    #[schema(required)]
    pub signal: Option<u8>,
    /// The first 2 KiB
    pub stdout: String,
    /// The last 2 KiB
    pub stderr: String,
    pub wall_ms: f64,
    pub cpu_ms: f64,
    pub peak_memory_bytes: u64,
}

#[derive(Debug)]
pub struct Judgement {
    /// That of the first case that is not accepted, if there is one.
    pub verdict: Verdict,
    pub message: String,
    /// Those that ran.
    pub cases: Vec<CaseResult>,
    /// The run of that same case, or else of the last. The compiler's, if it failed.
    pub outcome: Outcome,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

pub fn head(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN)]).into_owned()
}

pub fn tail(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(SHOWN)..]).into_owned()
}

impl Judgement {
    pub fn cases_passed(&self) -> usize {
        self.cases.iter().filter(|case| case.verdict == Verdict::Accepted).count()
    }

    /// What a sample's row gains. `cases` is how many its problem has, if it has cases.
    pub(super) fn row(&self, cases: Option<usize>) -> Row {
        let mut row = self.verdict.row(&self.message);
        let total = |of: fn(&CaseResult) -> f64| {
            (self.cases.iter().map(of).fold(0.0, |sum, time| sum + time) * 1e3).round() / 1e3
        };
        let mut usage = json!({
            "wall_ms": total(|case| case.wall_ms), "cpu_ms": total(|case| case.cpu_ms),
            "peak_memory_bytes": self.cases.iter().map(|case| case.peak_memory_bytes).max().unwrap_or(0),
        });
        if let Some(compiled) = &self.outcome.compilation {
            usage["compile_ms"] = milliseconds(compiled.exit.wall).into();
        }
        row.set("usage", usage);
        if let Some(total) = cases {
            let verdicts: Vec<_> = self.cases.iter().map(|case| case.verdict).collect();
            row.set(
                "case_results",
                json!({"total": total, "passed": self.cases_passed(), "verdicts": verdicts}),
            );
        }
        if self.verdict != Verdict::Accepted {
            // A compiler's first error is the one that matters.
            let stderr = if self.cases.is_empty() { head(&self.stderr) } else { tail(&self.stderr) };
            row.set("failure", json!({"stdout": head(&self.stdout), "stderr": stderr}));
        }
        row.set("receipt_id", &self.outcome.id);
        row
    }
}
