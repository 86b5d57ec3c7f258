//! The contexts of the code interpreter. Each is one interpreter process that keeps its state between cells.

use flashpan_types::policy::{InvalidRequest, quote};
use serde::{Deserialize, Serialize};

/// The most contexts that a sandbox may have besides the default ones.
pub const MAX_CONTEXTS: usize = 32;

/// An `InterpreterLanguage` is a language that has a stateful interpreter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
// RENAME: InterpreterLanguage
pub enum Language {
    Python,
    Javascript,
    Bash,
}

/// An `InterpreterContext` describes one interpreter of a sandbox. Its process starts with its first cell.
#[derive(Debug, Clone, Serialize, Deserialize)]
// RENAME: InterpreterContext
pub struct Context {
    pub id: String,
    pub language: Language,
    /// The interpreter's working directory. `None` is the one in which commands start.
    pub cwd: Option<String>,
}

impl Language {
    /// All the languages, in the order in which their default contexts are listed.
    pub(super) const ALL: [Language; 3] = [Language::Python, Language::Javascript, Language::Bash];

    /// Returns the language that a request names. Python is the default.
    pub fn named(name: Option<&str>) -> Result<Language, InvalidRequest> {
        match name.unwrap_or("python").trim().to_ascii_lowercase().as_str() {
            "python" | "python3" | "py" => Ok(Language::Python),
            "javascript" | "js" => Ok(Language::Javascript),
            "bash" | "sh" => Ok(Language::Bash),
            other => {
                let cure = "use python, javascript or bash, or run it as a command";
                let message = format!("there is no interpreter for {}; {cure}", quote(other));
                Err(InvalidRequest::new("unknown_language", message))
            }
        }
    }

    /// Returns the context that every sandbox has for this language. Its id is the language's name.
    pub(super) fn default_context(self) -> Context {
        let id = match self {
            Language::Python => "python",
            Language::Javascript => "javascript",
            Language::Bash => "bash",
        };
        Context { id: id.into(), language: self, cwd: None }
    }

    /// Returns the command line that starts this language's kernel.
    pub(super) fn kernel_argv(self) -> Vec<String> {
        macro_rules! kernel {
            ($name:literal) => {
                include_str!(concat!("../../../../../images/kernels/", $name))
            };
        }
        let words: &[&str] = match self {
            Language::Python => {
                &["python3", "-c", kernel!("python.py"), kernel!("charts.py"), kernel!("results.py")]
            }
            Language::Javascript => &[
                "/bin/bash",
                "-c",
                r#"exec node --expose-internals -e "$0" 3<&0 </dev/null"#,
                kernel!("javascript.js"),
            ],
            Language::Bash => &["bash", "-c", kernel!("bash.sh")],
        };
        words.iter().copied().map(String::from).collect()
    }
}
