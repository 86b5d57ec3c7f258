//! What a request is validated against.

use crate::language::Languages;
use crate::policy::{Constraints, InvalidRequest, RunOptions};

/// `RunRules` holds the languages, defaults and ceilings that turn one caller's request into a `RunSpec`.
#[derive(Debug, Default)]
pub struct RunRules {
    pub constraints: Constraints,
    pub languages: Languages,
}

impl RunRules {
    /// Returns the rules for an API key, whose own `ceilings` hold in addition to these.
    pub fn for_key(&self, ceilings: &RunOptions) -> Result<RunRules, InvalidRequest> {
        Ok(RunRules { constraints: self.constraints.for_key(ceilings)?, languages: self.languages.clone() })
    }
}
