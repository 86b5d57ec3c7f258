//! Grading: one program against its test cases, and jobs of many samples.
//!
//! A *problem* has a prompt and tests. A *sample* is one attempt at a problem. A *job* is a set of problems and samples
//! that are graded together. A sample passes through these files, in order:
//!
//! | File | What happens to the sample |
//! |---|---|
//! | `upload.rs` | Its line is read from the body of `POST /jobs` |
//! | `intake.rs` | It is checked against its problem, and written to a staged job |
//! | `store.rs` | It waits in the job's SQLite database, once `jobs.rs` has committed the job |
//! | `workers.rs` | A worker takes it from the job's queue |
//! | `grader.rs` | The worker looks up the job's owner, and retries while the host is not ready |
//! | `formats/program.rs` | It is joined with its problem, as the benchmark's own harness would join them |
//! | `judge.rs` | It is compiled once, and each test case runs in a fresh cell |
//! | `verdict.rs` | Its judgement becomes a result row, which `workers.rs` writes to the database |

#![forbid(unsafe_code)]

mod case;
mod cell_policy;
mod checker;
mod compare;
mod end_check;
mod error;
mod extract;
mod formats;
#[cfg(feature = "fuzz")]
mod fuzz;
#[cfg(test)]
mod golden_tests;
mod grader;
mod intake;
mod job;
mod job_dir;
mod job_limits;
mod job_record;
#[cfg(test)]
mod job_tests;
mod jobs;
mod json;
mod judge;
mod options;
mod packages;
mod problem_cache;
pub mod report;
mod row;
mod row_reader;
mod score;
mod store;
mod suite;
mod upload;
mod verdict;
mod workers;

pub use self::cell_policy::close_policy;
pub use self::error::Rejection;
#[cfg(feature = "fuzz")]
pub use self::fuzz::fuzz;
pub use self::grader::{Grader, GradingContext};
pub use self::intake::{Intake, Taken};
pub use self::job::Batch;
pub use self::job_dir::{lock, sweep};
pub use self::job_limits::{JobCount, check_counts};
pub use self::job_record::{JobSubmission, Progress, Record, State, now};
pub use self::jobs::{Jobs, JobsTable};
pub use self::json::mend;
pub use self::judge::{Trial, judge};
pub use self::options::{Format, Isolate, JobOptions};
pub use self::packages::with_its_packages;
pub use self::problem_cache::Problems;
pub use self::row::Row;
pub use self::row_reader::Rows;
pub use self::score::{JobSummary, parse_ks};
pub use self::store::{Sample, Store};
pub use self::suite::{RequestedCase, RequestedJudge, Suite};
pub use self::verdict::{CaseResult, Judgement, Verdict, whole_row};
pub use self::workers::{MAX_FAILURES_IN_A_ROW, run};
