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
//! | `workers.rs` | A worker takes it from the job's queue (`sample_queue.rs`) |
//! | `grader.rs` | The worker looks up the job's owner, and retries while the host is not ready |
//! | `formats/program.rs` | It is joined with its problem, as the benchmark's own harness would join them |
//! | `judge.rs` | It is compiled once, and each test case runs in a fresh cell |
//! | `isolated_tests.rs` | If its tests are code, they run in another sandbox, and call it over a link |
//! | `verdict.rs` | Its judgement becomes a result row, which `workers.rs` writes to the database |

#![forbid(unsafe_code)]

mod case;
mod case_files;
mod cell_policy;
mod checker;
mod compare;
mod empty_sample;
mod end_check;
mod error;
mod evidence;
mod extract;
mod formats;
#[cfg(feature = "fuzz")]
mod fuzz;
#[cfg(test)]
mod golden_tests;
mod grader;
mod intake;
mod isolated_tests;
mod job;
mod job_dir;
mod job_limits;
mod job_record;
#[cfg(test)]
mod job_tests;
mod jobs;
mod json;
mod judge;
mod module_needs;
mod options;
mod packages;
mod problem_cache;
pub mod report;
mod row;
mod row_reader;
mod sample_queue;
mod score;
mod store;
mod suite;
mod tally;
mod test_results;
mod upload;
mod verdict;
mod workers;

pub use self::cell_policy::remove_network_and_shares;
pub use self::error::{InvalidLine, JobError};
pub use self::evidence::{Evidence, EvidenceKind};
pub use self::formats::{
    TEST_FIELDS, TrivialAnswer, first_release_evidence, for_each_sample, has_id_field, reference_samples,
    sample_code, task_id, trivial_answers, written_task_id,
};
#[cfg(feature = "fuzz")]
pub use self::fuzz::fuzz;
pub use self::grader::{Grader, GradingContext};
pub use self::intake::{Intake, JOB_TOO_LARGE, MAX_CODE_BYTES, MAX_PROBLEMS, StagedJob};
pub use self::job::LocalJob;
pub use self::job_dir::{lock_job_dir, remove_stale_job_dirs};
pub use self::job_limits::{JobCount, check_job_limits};
pub use self::job_record::{JobProgress, JobRecord, JobState, JobSubmission, now_rfc3339};
pub use self::jobs::{JobsTable, LocalJobs};
pub use self::json::repair_python_json;
pub use self::judge::{JudgeSpec, judge};
pub use self::module_needs::{ModuleNeeds, UnmetNeed};
pub use self::options::{Format, Isolate, JobOptions};
pub use self::packages::with_image_for_imports;
pub use self::problem_cache::ProblemCache;
pub use self::row::Row;
pub use self::row_reader::{MAX_ROW_BYTES, RowReader};
pub use self::score::{JobSummary, Scores, parse_ks};
pub use self::store::{JobStore, StoredSample};
pub use self::suite::{RequestedCase, RequestedJudge, TestSuite};
pub use self::tally::{ScoredResult, Tally};
pub use self::upload::UploadOptions;
pub use self::verdict::{CaseResult, Judgement, Verdict, result_row};
pub use self::workers::{MAX_INTERNAL_ERRORS_IN_A_ROW, run_job};
