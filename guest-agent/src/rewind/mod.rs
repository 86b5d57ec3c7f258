//! Most cases only read their input, compute and print, and cost far less than the process and the namespaces of a fresh
//! cell. So one cell runs case after case in the same process, the *worker*, which is *rewound* between them: it gets
//! back the memory, registers, descriptors and signal actions that it had where the program's own code began.
//!
//! That is sound only while nothing else has changed. The agent traces the worker, and decides on each system call that
//! could change anything:
//!
//! | The call | What happens |
//! |---|---|
//! | Changes what a rewind puts back | It goes on |
//! | Changes anything else in the process | It goes on, and the next case gets a new fork of the [`template`] |
//! | May change anything outside the process, or show that it has been rewound | The case is given up |
//!
//! A case is also given up at a signal, near a limit other than its time, and at any error here. The host then runs it in
//! a fresh cell. So each error in this module only says why a case needs one.
//!
//! | Module | Job |
//! |---|---|
//! | [`handler`] | Serves the host's request. Start reading there |
//! | [`program`] | Runs one case of the program that is loaded |
//! | [`supervision`] | Runs a traced process until it ends, and holds it to its limits |
//! | [`worker`], [`template`] | Rewind a worker, and start the stopped process that it is a fork of |
//! | [`calls`] | Decides on each system call, and notes what must be put back |
//! | [`tests_process`] | Runs pure Python tests beside the worker |
//! | [`checkpoint`], [`memory`] | Hold the state that a worker is rewound to, and read a process's memory |
//! | [`streams`], [`host`] | Move input and output |

mod calls;
mod checkpoint;
pub mod handler;
mod host;
mod memory;
mod program;
mod streams;
mod supervision;
mod template;
mod tests_process;
mod worker;
