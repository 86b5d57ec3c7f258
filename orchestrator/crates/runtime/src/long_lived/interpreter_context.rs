//! The contexts of the code interpreter. Each is one interpreter process that keeps its state between cells.

use flashpan_types::policy::{InvalidRequest, quote};
use serde::{Deserialize, Serialize};

/// The most contexts that a sandbox may have besides the default ones.
pub const MAX_CONTEXTS: usize = 32;

/// An `InterpreterLanguage` is a language that has a stateful interpreter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InterpreterLanguage {
    Python,
    Javascript,
    Bash,
}

/// An `InterpreterContext` describes one interpreter of a sandbox. Its process starts with its first cell.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InterpreterContext {
    pub id: String,
    pub language: InterpreterLanguage,
    /// The interpreter's working directory. `None` is the one in which commands start.
    pub cwd: Option<String>,
}

impl InterpreterLanguage {
    /// All the languages, in the order in which their default contexts are listed.
    pub(super) const ALL: [InterpreterLanguage; 3] =
        [InterpreterLanguage::Python, InterpreterLanguage::Javascript, InterpreterLanguage::Bash];

    /// Returns the language that a request names. Python is the default.
    pub fn named(name: Option<&str>) -> Result<InterpreterLanguage, InvalidRequest> {
        match name.unwrap_or("python").trim().to_ascii_lowercase().as_str() {
            "python" | "python3" | "py" => Ok(InterpreterLanguage::Python),
            "javascript" | "js" => Ok(InterpreterLanguage::Javascript),
            "bash" | "sh" => Ok(InterpreterLanguage::Bash),
            other => {
                let cure = "use python, javascript or bash, or run it as a command";
                let message = format!("there is no interpreter for {}; {cure}", quote(other));
                Err(InvalidRequest::new("unknown_language", message))
            }
        }
    }

    /// Returns the context that every sandbox has for this language. Its id is the language's name.
    pub(super) fn default_context(self) -> InterpreterContext {
        let id = match self {
            InterpreterLanguage::Python => "python",
            InterpreterLanguage::Javascript => "javascript",
            InterpreterLanguage::Bash => "bash",
        };
        InterpreterContext { id: id.into(), language: self, cwd: None }
    }

    /// Returns the command line that starts this language's kernel.
    pub(super) fn kernel_argv(self) -> Vec<String> {
        macro_rules! kernel {
            ($name:literal) => {
                include_str!(concat!("../../../../../images/kernels/", $name))
            };
        }
        let words: &[&str] = match self {
            InterpreterLanguage::Python => {
                &["python3", "-c", kernel!("python.py"), kernel!("charts.py"), kernel!("results.py")]
            }
            InterpreterLanguage::Javascript => &[
                "/bin/bash",
                "-c",
                r#"exec node --expose-internals -e "$0" 3<&0 </dev/null"#,
                kernel!("javascript.js"),
            ],
            InterpreterLanguage::Bash => &["bash", "-c", kernel!("bash.sh")],
        };
        words.iter().copied().map(String::from).collect()
    }
}
