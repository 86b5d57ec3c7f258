//! Passing a program's output on to this process's own.
//!
//! The writing is done on a thread of its own, so that a stalled reader holds up no deadline and no interrupt.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use flashpan_protocol::Stream;
use tokio::sync::oneshot;

use super::neutraliser::Neutraliser;
use crate::exit_code::BROKEN_PIPE;

/// A bounded printer holds this many pieces of output.
const BOUNDED_QUEUE_LENGTH: usize = 16;

/// `Neutralise` says when terminal escapes in a guest's output are made harmless.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Neutralise {
    /// On a terminal
    Auto,
    Always,
    Never,
}

/// A `PrinterDone` completes when every clone of a printer is dropped and all is written, or when a write fails.
pub type PrinterDone = oneshot::Receiver<io::Result<()>>;

#[derive(Debug)]
struct OutputPiece {
    stream: Stream,
    bytes: Vec<u8>,
}

/// A `Printer` queues output without waiting, so it suits only output that has a limit of its own.
#[derive(Debug, Clone)]
pub struct Printer(std::sync::mpsc::Sender<OutputPiece>);

impl Printer {
    /// Starts the thread that writes.
    pub fn start(neutralise: Neutralise) -> (Printer, PrinterDone) {
        let (sender, queue) = std::sync::mpsc::channel();
        (Printer(sender), spawn_writer(queue.into_iter(), neutralise))
    }

    /// Queues `bytes`. If the printer has stopped they are dropped, and its [`PrinterDone`] says why.
    pub fn print(&self, stream: Stream, bytes: Vec<u8>) {
        let _ = self.0.send(OutputPiece { stream, bytes });
    }
}

/// A `BoundedPrinter` waits for the reader, so it suits output that has no limit.
#[derive(Debug, Clone)]
pub struct BoundedPrinter(tokio::sync::mpsc::Sender<OutputPiece>);

impl BoundedPrinter {
    /// Starts the thread that writes.
    pub fn start(neutralise: Neutralise) -> (BoundedPrinter, PrinterDone) {
        let (sender, mut queue) = tokio::sync::mpsc::channel(BOUNDED_QUEUE_LENGTH);
        (BoundedPrinter(sender), spawn_writer(std::iter::from_fn(move || queue.blocking_recv()), neutralise))
    }

    /// Queues `bytes` once there is room. If the printer has stopped they are dropped, and its [`PrinterDone`]
    /// says why.
    pub async fn print(&self, stream: Stream, bytes: Vec<u8>) {
        let _ = self.0.send(OutputPiece { stream, bytes }).await;
    }
}

/// Returns the exit code for the result of writing the output: 0, or [`BROKEN_PIPE`] if the reader has gone.
pub fn exit_code_of_write(result: io::Result<()>) -> Result<u8> {
    match result {
        Ok(()) => Ok(0),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(BROKEN_PIPE),
        Err(error) => Err(error).context("writing the output"),
    }
}

/// Writes Flashpan's own text to standard output, and returns the exit code as [`exit_code_of_write`] does.
pub fn print_text(text: impl AsRef<[u8]>) -> Result<u8> {
    exit_code_of_write(io::stdout().write_all(text.as_ref()))
}

fn spawn_writer(queue: impl Iterator<Item = OutputPiece> + Send + 'static, when: Neutralise) -> PrinterDone {
    let (sender, done) = oneshot::channel();
    std::thread::spawn(move || sender.send(write_queue(queue, when)));
    done
}

fn write_queue(queue: impl Iterator<Item = OutputPiece>, neutralise: Neutralise) -> io::Result<()> {
    let mut stdout = StreamWriter::new(io::stdout(), neutralise);
    let mut stderr = StreamWriter::new(io::stderr(), neutralise);
    for OutputPiece { stream, bytes } in queue {
        match stream {
            Stream::Main => stdout.write(&bytes)?,
            Stream::Stderr => stderr.write(&bytes)?,
        }
    }
    stdout.finish()?;
    stderr.finish()
}

/// A `StreamWriter` is standard output or standard error, with its filter if it needs one.
struct StreamWriter<W> {
    stream: W,
    neutraliser: Option<Neutraliser>,
}

impl<W: Write + IsTerminal> StreamWriter<W> {
    fn new(stream: W, neutralise: Neutralise) -> StreamWriter<W> {
        let is_filtered = match neutralise {
            Neutralise::Auto => stream.is_terminal(),
            Neutralise::Always => true,
            Neutralise::Never => false,
        };
        StreamWriter { stream, neutraliser: is_filtered.then(Neutraliser::default) }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &mut self.neutraliser {
            Some(neutraliser) => self.stream.write_all(neutraliser.push(bytes).as_bytes())?,
            None => self.stream.write_all(bytes)?,
        }
        self.stream.flush()
    }

    fn finish(mut self) -> io::Result<()> {
        if let Some(neutraliser) = self.neutraliser {
            self.stream.write_all(neutraliser.finish().as_bytes())?;
        }
        self.stream.flush()
    }
}
