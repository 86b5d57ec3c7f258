//! Grading: one program against its cases, and batch jobs of many samples.
//!
//! ```text
//!   rows ──formats──▶ Problem + sample ──▶ Trial ──judge, in cells──▶ Judgement ──▶ a result row
//!     └──intake──▶ store (SQLite) ◀──runner──┘
//! ```

#![forbid(unsafe_code)]

mod batch;
mod checker;
mod compare;
mod evidence;
mod extract;
mod formats;
mod grader;
mod intake;
mod jobs;
mod json;
mod judge;
mod options;
pub mod report;
mod rows;
mod runner;
mod score;
mod store;
mod suite;
mod verdict;

use flashpan_types::policy::InvalidRequest;

pub use self::batch::{Batch, Progress, Record, State, lock, now, sweep};
pub use self::formats::{Format, with_its_packages};
pub use self::grader::{Grader, GradingContext};
pub use self::intake::{Intake, Problems, Taken};
pub use self::jobs::{Jobs, JobsTable, Rejection, check_counts};
pub use self::json::{Row, mend};
pub use self::judge::judge;
pub use self::options::{Isolate, JobOptions};
pub use self::rows::Rows;
pub use self::runner::{MAX_FAILURES_IN_A_ROW, run};
pub use self::score::{Summary, parse_ks};
pub use self::store::{Sample, Store, whole_row};
pub use self::suite::{RequestedCase, RequestedJudge, Suite, Trial, close_policy};
pub use self::verdict::{CaseResult, Judgement, Verdict};

/// The sample, the problem or the cases cannot be graded as they stand.
fn invalid(message: impl Into<String>) -> InvalidRequest {
    InvalidRequest::new("invalid_field", message)
}

/// Each row is taken as a problem, and as a sample of the last good problem.
#[cfg(feature = "fuzz")]
pub fn fuzz(bytes: &[u8], rules: &flashpan_types::RunRules) {
    let (mut rows, options, mut problem) =
        (Rows::new(bytes), JobOptions::default(), None::<formats::Problem>);
    while let Ok(Some(row)) = rows.read() {
        let text = row.to_string();
        assert_eq!(
            Row::parse(&text).map(|row| row.to_string()).ok().as_ref(),
            Some(&text),
            "a stored row changes"
        );
        drop(formats::task(&row));
        if let Ok(parsed) = formats::Problem::parse(&row, &options) {
            problem = Some(parsed);
        } else if let Some(problem) = &problem {
            drop(formats::each_sample(row, |sample| Ok(problem.trial(sample, &options, rules).map(drop)?)));
        }
    }
}
