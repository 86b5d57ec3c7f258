//! The entry point that `scripts/fuzz` calls.

use flashpan_types::RunRules;

use crate::formats::{for_each_sample, parse_problem, task_id};
use crate::options::JobOptions;
use crate::row::Row;
use crate::row_reader::RowReader;

/// Reads each row of `bytes` as a problem or, if it is not one, as a sample of the last valid problem.
pub fn fuzz(bytes: &[u8], rules: &RunRules) {
    let mut reader = RowReader::new(bytes);
    let options = JobOptions::default();
    let mut problem = None;
    while let Ok(Some(row)) = reader.read() {
        let text = row.to_string();
        assert_eq!(
            Row::parse(&text).map(|row| row.to_string()).ok().as_ref(),
            Some(&text),
            "a stored row changes"
        );
        let _ = task_id(&row);
        if let Ok(parsed) = parse_problem(&row, &options) {
            problem = Some(parsed);
        } else if let Some(problem) = &problem {
            let _ = for_each_sample(row, |sample| {
                problem.judge_spec(sample, &options, rules)?;
                Ok(())
            });
        }
    }
}
