//! Turns a chat model's reply into the code that precedes a problem's tests.
//!
//! | File | Step |
//! |---|---|
//! | `outline.rs` | Splits code into its top-level items, on which all the other steps work |
//! | `task.rs` | Finds the definition that the prompt leaves open, and the names that the tests need |
//! | `selection.rs` | Chooses the block with the answer, and adds what that needs from the other blocks |
//! | `demonstration.rs` | Removes what only shows the answer at work |
//! | `join.rs` | Merges the answer with the prompt, and leaves open what the tests close |
//! | `imports.rs` | Removes the imports that Go and Rust would reject |
//!
//! A reply is untrusted, so every step takes linear time and accepts any text.

#[cfg(test)]
mod data_tests;
mod demonstration;
mod imports;
mod join;
mod outline;
mod selection;
mod task;
#[cfg(test)]
mod tests;

use self::task::Task;
pub use self::task::{LatestAnalysis, MAX_KEPT_QUESTION_BYTES};
use crate::extract::{answer, code_blocks};

/// A `Question` is what a problem says about the code that a reply should have.
#[derive(Debug, Clone, Copy)]
pub struct Question<'a> {
    pub language: &'a str,
    pub preamble: &'a str,
    pub prompt: &'a str,
    /// This is `None` if the code is judged as a program, by its input and output. Otherwise it is all the test code.
    pub tests: Option<&'a str>,
    pub entry_point: Option<&'a str>,
    /// If this is true, the prompt only says which block to choose, and is no part of the result.
    pub is_whole_program: bool,
    /// Whether a reply without fences is read as one block, if it defines what the problem needs.
    pub accepts_bare_code: bool,
}

/// Joins the code in `reply` to its prompt, or returns `None` if the reply is to be used as it is.
///
/// `is_language` says whether a fence's tag names the question's language. `latest` belongs to the question's problem.
pub fn join_reply(
    question: Question<'_>,
    latest: &LatestAnalysis,
    reply: &str,
    is_language: impl Fn(&str) -> bool,
) -> Option<String> {
    let task = Task::new(question, latest);
    let blocks = code_blocks(reply);
    let code = if blocks.is_empty() {
        selection::bare_code(&task, answer(reply))?
    } else {
        selection::select(&task, &blocks, is_language)
    };
    Some(join::join(&task, code))
}

/// Returns the prompt's other functions that `tests` call and that a whole `solution` lacks, preceded by the prompt's
/// imports.
pub fn missing_helpers(prompt: &str, entry_point: &str, tests: &str, solution: &str) -> String {
    let prompt = format!("\n{prompt}");
    let mut parts = prompt.split("\ndef ");
    let imports = parts.next().unwrap_or_default();
    let is_missing = |part: &&str| {
        let call = part.split_inclusive('(').next().unwrap_or_default();
        call != format!("{entry_point}(")
            && tests.contains(call)
            && !solution.contains(&format!("def {call}"))
    };
    let missing: String = parts.filter(is_missing).map(|part| format!("\ndef {part}")).collect();
    if missing.is_empty() { missing } else { format!("\n{imports}{missing}") }
}

/// Returns the code without its `package` line, because the problem supplies that line.
pub fn without_package(code: &str) -> String {
    code.split_inclusive('\n').filter(|line| !line.starts_with("package ")).collect()
}
