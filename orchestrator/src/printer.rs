//! Passing a program's output on.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc;

use flashpan_protocol::Stream;
use tokio::sync::oneshot;

use super::terminal::Neutraliser;

pub type Printer = mpsc::Sender<(Stream, Vec<u8>)>;
pub type BoundedPrinter = tokio::sync::mpsc::Sender<(Stream, Vec<u8>)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Neutralise {
    /// On a terminal
    Auto,
    Always,
    Never,
}

/// Writes on a thread of its own, so that a stalled reader holds up no deadline and no interrupt.
pub fn start(when: Neutralise) -> (Printer, oneshot::Receiver<io::Result<()>>) {
    let (printer, queue) = mpsc::channel();
    let (done, printed) = oneshot::channel();
    std::thread::spawn(move || done.send(print_all(queue, when)));
    (printer, printed)
}

/// For output that has no limit, which must wait for its reader.
pub fn start_bounded(when: Neutralise) -> (BoundedPrinter, oneshot::Receiver<io::Result<()>>) {
    let (printer, mut queue) = tokio::sync::mpsc::channel(16);
    let (done, printed) = oneshot::channel();
    std::thread::spawn(move || done.send(print_all(std::iter::from_fn(|| queue.blocking_recv()), when)));
    (printer, printed)
}

fn print_all(queue: impl IntoIterator<Item = (Stream, Vec<u8>)>, when: Neutralise) -> io::Result<()> {
    let mut filters = [io::stdout().is_terminal(), io::stderr().is_terminal()].map(|is_terminal| {
        (when == Neutralise::Always || (when == Neutralise::Auto && is_terminal)).then(Neutraliser::default)
    });
    for (stream, bytes) in queue {
        let filter = filters[usize::from(stream == Stream::Stderr)].as_mut();
        print(stream, &filter.map(|filter| filter.push(&bytes).into_bytes()).unwrap_or(bytes))?;
    }
    let mut rests = [Stream::Main, Stream::Stderr].into_iter().zip(filters);
    rests.try_for_each(|(stream, filter)| {
        filter.map_or(Ok(()), |filter| print(stream, filter.finish().as_bytes()))
    })
}

fn print(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Main => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    }
}
