//! `flashpan sandbox shell`.

use std::convert::Infallible;
use std::future::pending;
use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use flashpan_protocol::Stream;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::exec::{LAST_WORDS, Place, exit_code, follow, pass_input, start};
use super::screen::Screen;
use crate::Interrupts;
use crate::client::Client;
use crate::client::process::{Control, Ending, Size};
use crate::printer::{self, Neutralise};
use crate::run::{BROKEN_PIPE, printing_failed};

/// As in ssh. Ctrl-C goes to the guest, which may ignore it.
const LEAVE: [u8; 3] = *b"\r~.";
const HUNG_UP: u8 = 128 + 1;

/// A sandbox does not time out under someone who is typing in it.
const SPARE_SECONDS: u32 = 60;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// The program and its arguments (default: a login shell)
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

pub async fn shell(client: &Client, options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    ensure!(io::stdin().is_terminal(), "a shell needs a terminal; without one, use `flashpan sandbox exec`");
    let login = || ["/bin/bash", "-i", "-l"].map(String::from).into();
    let argv = if options.command.is_empty() { login() } else { options.command };
    let (sandbox, mut launch) = options.place.into_launch(client, argv)?;
    // Not this terminal's own name: the image may not know it, and `Screen` passes xterm's sequences.
    launch.env.entry("TERM".into()).or_insert("xterm-256color".into());
    let resizes = signal(SignalKind::window_change())?;
    (launch.terminal, launch.has_stdin) = (Some(size()), true);
    let mut process = match start(&sandbox, launch, interrupts).await? {
        Ok(process) => process,
        Err(code) => return Ok(code),
    };

    let (control, mut screen) = (process.control.clone(), Screen::default());
    let raw = RawMode::enter().context("the terminal cannot be put in raw mode")?;
    let (keys, left) = read_keys();
    let (printer, mut printed) = printer::start_bounded(Neutralise::Never);
    let (outcome, is_whole) = tokio::select! {
        ending = follow(&mut process, &printer, |bytes| screen.push(&bytes).into_bytes()) => (ending, true),
        Err(error) = pass_input(&control, keys) => (Err(error), false),
        Err(error) = follow_size(&control, resizes) => (Err(error), false),
        never = sandbox.keep_alive(SPARE_SECONDS) => match never {},
        failure = &mut printed => {
            (printing_failed(failure?).map(|code| Ending::Code(code.unwrap_or(BROKEN_PIPE))), false)
        }
        _ = left => (Ok(Ending::Code(HUNG_UP)), false),
        code = interrupts.next() => (Ok(Ending::Code(code)), false),
    };
    process.kill().await;
    let flush = async move {
        if printer.send((Stream::Main, screen.finish().into_bytes())).await.is_ok()
            && !printed.is_terminated()
        {
            drop(printer);
            let _ = printed.await;
        }
    };
    tokio::select! {
        () = flush => {}
        () = tokio::time::sleep(LAST_WORDS), if !is_whole => {}
        _ = interrupts.next() => {}
    }
    drop(raw);
    outcome.map(exit_code)
}

/// Holds the settings to go back to.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<RawMode> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(RawMode(before))
    }
}

impl Drop for RawMode {
    /// A terminal that has gone needs no restoring.
    fn drop(&mut self) {
        // Its answers to the guest's last queries must not reach the user's own shell.
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn size() -> Size {
    match termios::tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => Size { cols: size.ws_col, rows: size.ws_row },
        _ => Size { cols: 80, rows: 24 },
    }
}

async fn follow_size(control: &Control, mut resizes: Signal) -> Result<Infallible> {
    while resizes.recv().await.is_some() {
        control.resize(size()).await.context("passing the window's size on")?;
    }
    pending().await
}

/// The second ends when the user leaves or the terminal goes. The queue is long so that `LEAVE` is seen
/// even when the guest reads nothing.
fn read_keys() -> (mpsc::Receiver<Vec<u8>>, oneshot::Receiver<Infallible>) {
    let ((sender, keys), (present, left)) = (mpsc::channel(1024), oneshot::channel());
    std::thread::spawn(move || {
        let (_present, mut bytes, mut last) = (present, [0; 4096], [0, 0, b'\r']);
        while let Ok(length @ 1..) = io::stdin().read(&mut bytes) {
            for &byte in &bytes[..length] {
                last = [last[1], last[2], byte];
                if last == LEAVE {
                    return;
                }
            }
            // The program may have closed its terminal, and still run.
            let _ = sender.blocking_send(bytes[..length].to_vec());
        }
    });
    (keys, left)
}
