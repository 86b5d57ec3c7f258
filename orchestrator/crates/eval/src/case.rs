//! One test case.

/// A `TestCase` is one run of a program under test: its input, and what it must answer.
#[derive(Debug, Default)]
pub struct TestCase {
    pub stdin: String,
    /// This is the expected output or return value. Without one, the case passes if the program ends well.
    pub expected: Option<String>,
    /// This code is appended to the program for this case alone.
    pub tests: Option<String>,
}
