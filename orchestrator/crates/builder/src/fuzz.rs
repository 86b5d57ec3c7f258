//! The entry point for fuzzing.

use crate::dockerfile::Dockerfile;
use crate::lexer::Lexer;

/// Gives `text` to the Dockerfile parser and to the lexer, which must not panic.
pub fn fuzz(text: &str) {
    let _ = Dockerfile::parse(text);
    let lexer = Lexer { escape: '\\', variables: &[("A".into(), "b c".into())].into() };
    let _ = lexer.split(text);
    let _ = lexer.expand(text);
    let _ = lexer.pairs(text);
}
