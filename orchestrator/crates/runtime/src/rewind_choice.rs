//! Decides whether a case is tried in a rewound process before it gets a fresh cell.
//!
//! A case that is given up there has wasted the attempt, so attempts become rare for programs that keep needing cells.

use std::collections::HashMap;

use flashpan_protocol::Restrictions;
use flashpan_types::policy::RunSpec;

use crate::rewinding_cell::MAX_CASE_BYTES;
use crate::shares::policy_restrictions;

// A language's credit counts roughly in milliseconds. Its cases are tried while that is not negative.
const FIRST_CREDIT: i32 = 128;
const MAX_CREDIT: i32 = 512;
const SAVED_BY_REWINDING: i32 = 12;
const WASTED_BY_GIVING_UP: i32 = 32;
/// This much is regained for each case that is not tried, so at worst one case in 33 is.
const REGAINED_BY_SKIPPING: i32 = 1;

/// A `RewindChoice` remembers how rewinding has gone for one caller's programs.
#[derive(Debug, Default)]
pub(crate) struct RewindChoice {
    pub is_disabled: bool,
    credits: HashMap<String, i32>,
    /// These count the cases of the present program.
    pub rewound: usize,
    given_up: usize,
}

impl RewindChoice {
    /// Forgets the last program's cases.
    pub fn start_program(&mut self) {
        (self.rewound, self.given_up) = (0, 0);
    }

    /// Says whether a process for `spec` can be rewound at all.
    pub fn allows(&self, spec: &RunSpec) -> bool {
        // The filter for rewinding is stricter than these two.
        let restrictions =
            Restrictions { no_spawn: false, strict_filter: false, ..policy_restrictions(&spec.policy) };
        !self.is_disabled
            && (is_python(spec) || is_executable(spec))
            && restrictions == Restrictions::default()
            // With less, a program's wall time is not its CPU time.
            && spec.limits.cpus >= 1.0
            && spec.files().values().map(Vec::len).sum::<usize>() <= MAX_CASE_BYTES
    }

    /// Says whether to try the next of a program's `cases_left`. If `are_more_programs` to come, a Python's template serves
    /// those too, and so pays for a single case.
    pub fn should_try(&mut self, spec: &RunSpec, cases_left: usize, are_more_programs: bool) -> bool {
        let is_worth_starting = self.rewound > 0 || cases_left > 1 || (are_more_programs && is_python(spec));
        // What stopped the first case will stop the others, and a case can be given up late in its time.
        let has_chance_left = self.given_up < if self.rewound == 0 { 1 } else { 2 };
        if !(is_worth_starting && has_chance_left && self.allows(spec)) {
            return false;
        }
        let credit = self.credit(spec);
        let has_credit = *credit >= 0;
        if !has_credit {
            *credit += REGAINED_BY_SKIPPING;
        }
        has_credit
    }

    /// Notes how an attempt has ended.
    pub fn record(&mut self, spec: &RunSpec, was_rewound: bool) {
        *(if was_rewound { &mut self.rewound } else { &mut self.given_up }) += 1;
        let credit = self.credit(spec);
        *credit =
            (*credit + if was_rewound { SAVED_BY_REWINDING } else { -WASTED_BY_GIVING_UP }).min(MAX_CREDIT);
    }

    fn credit(&mut self, spec: &RunSpec) -> &mut i32 {
        self.credits.entry(spec.language.name.clone()).or_insert(FIRST_CREDIT)
    }
}

fn is_python(spec: &RunSpec) -> bool {
    spec.language.run.first().is_some_and(|program| program == "python3")
}

fn is_executable(spec: &RunSpec) -> bool {
    spec.language.run.first().is_some_and(|program| program.starts_with("./"))
}

#[cfg(test)]
mod tests {
    use flashpan_types::language;
    use flashpan_types::policy::{Limits, Policy};

    use super::*;

    fn spec(policy: Policy) -> RunSpec {
        RunSpec::new(language::python(), b"pass".into(), Limits::default(), policy).unwrap()
    }

    /// Returns how many cases are tried of so many programs, given whether each case can be rewound.
    fn attempts(choice: &mut RewindChoice, programs: usize, cases: &[bool]) -> usize {
        let spec = spec(Policy::default());
        let mut attempts = 0;
        for _ in 0..programs {
            choice.start_program();
            for (index, &is_rewound) in cases.iter().enumerate() {
                if choice.should_try(&spec, cases.len() - index, true) {
                    choice.record(&spec, is_rewound);
                    attempts += 1;
                }
            }
        }
        attempts
    }

    #[test]
    fn a_program_is_given_up_at_most_twice_and_once_if_its_first_case_is() {
        assert_eq!(attempts(&mut RewindChoice::default(), 1, &[false, true, true]), 1);
        assert_eq!(attempts(&mut RewindChoice::default(), 1, &[true, false, true, false, true]), 4);
    }

    #[test]
    fn programs_that_keep_needing_cells_are_seldom_tried_and_better_ones_recover() {
        let mut choice = RewindChoice::default();
        assert!((30..40).contains(&attempts(&mut choice, 1000, &[false])));
        assert!(attempts(&mut choice, 1000, &[true]) > 960);
    }

    #[test]
    fn a_single_case_of_one_request_and_a_policy_with_mounts_get_cells() {
        let mut choice = RewindChoice::default();
        assert!(choice.should_try(&spec(Policy::default()), 2, false));
        assert!(!choice.should_try(&spec(Policy::default()), 1, false));
        assert!(!choice.should_try(&spec(Policy { read_only_root: true, ..Policy::default() }), 2, false));
    }
}
