//! This process's standard streams: reading its input, and printing what a guest wrote without trusting it.

pub mod neutraliser;
pub mod printer;
pub mod screen;
pub mod stdin;
pub mod table;
mod utf8;
