//! This is the agent's side of preloaded Python, and `preload.py` is the interpreter's.
//!
//! A zygote is an interpreter that has loaded its modules and then only forks. Each fork is a worker, which
//! enters a sandbox and runs one program.

pub mod worker;
pub mod zygote;
