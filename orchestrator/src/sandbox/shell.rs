//! `flashpan sandbox shell` runs a command on a terminal, as ssh does.

use std::convert::Infallible;
use std::future::pending;
use std::io::{self, IsTerminal, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use flashpan_client::{ApiClient, RemoteExit, RemoteProcessControl, RemoteProcessSpec, WindowSize};
use flashpan_protocol::Stream;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::attach::{
    FLUSH_TIMEOUT, ProcessFlags, forward_input, forward_output, report_exit, spawn_unless_interrupted,
};
use crate::console::printer::{BoundedPrinter, Neutralise, exit_code_of_write};
use crate::console::screen::ScreenFilter;
use crate::exit_code::HUNG_UP;
use crate::interrupts::Interrupts;

/// These keys leave the shell, as in ssh. Ctrl-C goes to the guest, which may ignore it.
const DISCONNECT_KEYS: [u8; 3] = *b"\r~.";

/// The sandbox's end is kept this far away, so that it does not time out under someone who is typing in it.
const KEEP_ALIVE_SECONDS: u32 = 60;

const LOGIN_SHELL: [&str; 3] = ["/bin/bash", "-i", "-l"];

/// These are the arguments of `flashpan sandbox shell`.
#[derive(Debug, clap::Args)]
pub struct ShellArgs {
    #[command(flatten)]
    process: ProcessFlags,
    /// The program and its arguments (default: a login shell)
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

impl ShellArgs {
    fn into_spec(self) -> RemoteProcessSpec {
        let argv = if self.command.is_empty() { LOGIN_SHELL.map(String::from).into() } else { self.command };
        let mut spec = self.process.into_spec(argv);
        // The image may not know this terminal's own name, and `ScreenFilter` passes xterm's sequences.
        spec.env.entry("TERM".into()).or_insert("xterm-256color".into());
        spec.terminal = Some(window_size());
        spec.has_stdin = true;
        spec
    }
}

/// Runs the command, and returns its exit code. However this ends, the terminal is left as it was found.
pub async fn shell(client: &ApiClient, args: ShellArgs, interrupts: &mut Interrupts) -> Result<u8> {
    ensure!(io::stdin().is_terminal(), "a shell needs a terminal; without one, use `flashpan sandbox exec`");
    let sandbox = args.process.sandbox(client)?;
    let resizes = signal(SignalKind::window_change())?;
    let mut process = match spawn_unless_interrupted(&sandbox, args.into_spec(), interrupts).await? {
        ControlFlow::Continue(process) => process,
        ControlFlow::Break(code) => return Ok(code),
    };

    let control = process.control();
    let mut screen = ScreenFilter::default();
    let raw_mode = RawMode::enter().context("the terminal cannot be put in raw mode")?;
    let keyboard = Keyboard::start();
    let (printer, mut printer_done) = BoundedPrinter::start(Neutralise::Never);
    let mut has_output_ended = false;
    let exit = tokio::select! {
        exit = forward_output(&mut process, &printer, |bytes| screen.push(&bytes).into_bytes()) => {
            has_output_ended = true;
            exit
        }
        Err(error) = forward_input(&control, keyboard.keys) => Err(error),
        Err(error) = forward_resizes(&control, resizes) => Err(error),
        never = sandbox.keep_alive(KEEP_ALIVE_SECONDS) => match never {},
        failed_write = &mut printer_done => exit_code_of_write(failed_write?).map(RemoteExit::Code),
        _ = keyboard.disconnected => Ok(RemoteExit::Code(HUNG_UP)),
        code = interrupts.next() => Ok(RemoteExit::Code(code)),
    };
    process.kill().await;

    let reset_screen = async move {
        printer.print(Stream::Main, screen.finish().into_bytes()).await;
        drop(printer);
        if !printer_done.is_terminated() {
            let _ = printer_done.await;
        }
    };
    tokio::select! {
        () = reset_screen => {}
        () = tokio::time::sleep(FLUSH_TIMEOUT), if !has_output_ended => {}
        _ = interrupts.next() => {}
    }
    drop(raw_mode);
    exit.map(report_exit)
}

/// A `RawMode` keeps the terminal in raw mode until it is dropped.
struct RawMode {
    original: Termios,
}

impl RawMode {
    fn enter() -> io::Result<RawMode> {
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(RawMode { original })
    }
}

impl Drop for RawMode {
    /// Failures are ignored, since a terminal that has gone needs no restoring.
    fn drop(&mut self) {
        // The terminal's answers to the guest's last queries must not reach the user's own shell.
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
    }
}

fn window_size() -> WindowSize {
    match termios::tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => WindowSize { cols: size.ws_col, rows: size.ws_row },
        _ => WindowSize { cols: 80, rows: 24 },
    }
}

async fn forward_resizes(control: &RemoteProcessControl, mut resizes: Signal) -> Result<Infallible> {
    while resizes.recv().await.is_some() {
        control.resize(window_size()).await.context("passing the window's size on")?;
    }
    pending().await
}

/// A `Keyboard` reads what the user types, on a thread of its own.
struct Keyboard {
    keys: mpsc::Receiver<Vec<u8>>,
    /// This completes when the user types [`DISCONNECT_KEYS`], or the terminal goes.
    disconnected: oneshot::Receiver<Infallible>,
}

impl Keyboard {
    fn start() -> Keyboard {
        // The queue is long, so that `DISCONNECT_KEYS` are seen even when the guest reads nothing.
        let (sender, keys) = mpsc::channel(1024);
        let (connected, disconnected) = oneshot::channel();
        std::thread::spawn(move || {
            read_keys(&sender);
            drop(connected);
        });
        Keyboard { keys, disconnected }
    }
}

fn read_keys(sender: &mpsc::Sender<Vec<u8>>) {
    let mut buffer = [0; 4096];
    // The session starts as if at the start of a line.
    let mut last_keys = [0, 0, b'\r'];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        for &key in &buffer[..length] {
            last_keys = [last_keys[1], last_keys[2], key];
            if last_keys == DISCONNECT_KEYS {
                return;
            }
        }
        // The program may have closed its terminal, and still run.
        let _ = sender.blocking_send(buffer[..length].to_vec());
    }
}
