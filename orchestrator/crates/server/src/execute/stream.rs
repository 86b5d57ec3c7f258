//! Answering `POST /execute` with a stream of JSON lines: the output as it comes, and then the result.
//!
//! The run has a task of its own, which appends to a shared [`Transcript`]. The response's body reads the transcript at
//! the caller's pace, so a slow reader never costs the program its time limit.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use flashpan_backend::Stdin;
use flashpan_host::{block_in_place_if_large, lock};
use flashpan_protocol::{CHUNK_BYTES, Stream};
use flashpan_runtime::{AdmittedRun, Outcome, Permit, RuntimeError};
use tokio::sync::mpsc;

use super::response::{CapturedOutput, Chunk, ExecuteResult, StreamEvent};
use crate::body::{AnswerPieces, JsonAnswer};
use crate::error::ApiError;
use crate::headers::NDJSON;
use crate::text::{complete_utf8_len, json_line};

/// A `Transcript` is a run's output so far, and how much of it has been sent.
struct Transcript {
    output: CapturedOutput,
    stdout_sent: usize,
    stderr_sent: usize,
    /// This stream is looked at first. The two take turns, so that neither starves the other.
    next_stream: Stream,
    ending: Option<Result<Outcome, RuntimeError>>,
    /// This is what is left to send of the result's line.
    result: Option<AnswerPieces>,
    /// The permit counts the transcript against the server's memory.
    permit: Permit,
}

/// Starts the run, and returns a response that streams it. Dropping the response's body cancels the run.
pub fn run_and_stream(run: AdmittedRun, stdin: Vec<u8>, permit: Permit) -> Response {
    let transcript = Arc::new(Mutex::new(Transcript {
        output: CapturedOutput::default(),
        stdout_sent: 0,
        stderr_sent: 0,
        next_stream: Stream::Main,
        ending: None,
        result: None,
        permit,
    }));
    let (wake_reader, wakeups) = mpsc::channel(1);
    tokio::spawn(record_run(run, stdin, Arc::clone(&transcript), wake_reader));
    let lines = futures_util::stream::unfold((transcript, wakeups), async |(transcript, mut wakeups)| {
        let line = next_piece(&transcript, &mut wakeups).await?;
        Some((Ok::<_, Infallible>(line), (transcript, wakeups)))
    });
    ([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(lines)).into_response()
}

/// Returns a stream whose only line is `result`.
pub fn result_only(result: ExecuteResult, answer: JsonAnswer, permit: Permit) -> Response {
    let line = answer.into_line(&StreamEvent::Result(Box::new(result)), permit);
    ([(header::CONTENT_TYPE, NDJSON)], line.into_body()).into_response()
}

/// Runs the program into the transcript, until it ends or the reader has gone.
async fn record_run(
    mut run: AdmittedRun,
    stdin: Vec<u8>,
    transcript: Arc<Mutex<Transcript>>,
    wake_reader: mpsc::Sender<()>,
) {
    let mut record_output = |stream, bytes| {
        lock(&transcript).push(stream, bytes);
        // If the channel is full, the wakeup that is waiting there covers this output too.
        let _ = wake_reader.try_send(());
    };
    tokio::select! {
        ending = run.execute(Stdin::Bytes(stdin), &mut record_output) => lock(&transcript).finish(ending),
        () = wake_reader.closed() => {}
    }
    // Closing the channel wakes the reader for the result, which must not wait for the sandbox's teardown.
    drop(wake_reader);
}

/// Waits for the next piece of the answer. Returns `None` after the last.
async fn next_piece(transcript: &Mutex<Transcript>, wakeups: &mut mpsc::Receiver<()>) -> Option<Bytes> {
    let mut is_running = true;
    loop {
        let piece = lock(transcript).next_piece();
        match piece {
            Some(piece) => return Some(piece),
            None if is_running => is_running = wakeups.recv().await.is_some(),
            None => return None,
        }
    }
}

fn other_stream(stream: Stream) -> Stream {
    if stream == Stream::Stderr { Stream::Main } else { Stream::Stderr }
}

impl Transcript {
    fn push(&mut self, stream: Stream, bytes: Vec<u8>) {
        self.permit.force_grow(bytes.len());
        if self.unsent(other_stream(stream)).is_empty() {
            self.next_stream = stream;
        }
        self.output.push(stream, bytes);
    }

    fn finish(&mut self, ending: Result<Outcome, RuntimeError>) {
        if let Ok(outcome) = &ending {
            for (_, content) in &outcome.files {
                self.permit.force_grow(content.len());
            }
        }
        self.ending = Some(ending);
    }

    fn unsent(&self, stream: Stream) -> &[u8] {
        if stream == Stream::Stderr {
            &self.output.stderr[self.stderr_sent..]
        } else {
            &self.output.stdout[self.stdout_sent..]
        }
    }

    /// Returns the next line of output, or a piece of the ending once all output has been sent.
    fn next_piece(&mut self) -> Option<Bytes> {
        for stream in [self.next_stream, other_stream(self.next_stream)] {
            if let Some(event) = self.next_chunk(stream) {
                self.next_stream = other_stream(stream);
                return Some(json_line(&event).into());
            }
        }
        match self.ending.take() {
            Some(Ok(outcome)) => {
                let output = std::mem::take(&mut self.output);
                self.stdout_sent = 0;
                self.stderr_sent = 0;
                self.result = Some(block_in_place_if_large(output.size_with_files(&outcome), || {
                    let mut answer = JsonAnswer::default();
                    let result = output.into_result(outcome, &mut answer);
                    answer.into_line(&StreamEvent::Result(Box::new(result)), self.permit.split_off())
                }));
            }
            Some(Err(error)) => {
                return Some(json_line(&StreamEvent::Error(ApiError::from(error).body)).into());
            }
            None => {}
        }
        self.result.as_mut()?.next()
    }

    /// Returns a piece of one stream. Only the last piece may end in the middle of a character.
    fn next_chunk(&mut self, stream: Stream) -> Option<StreamEvent> {
        let unsent = self.unsent(stream);
        let is_last = self.ending.is_some() && unsent.len() <= CHUNK_BYTES;
        let length =
            if is_last { unsent.len() } else { complete_utf8_len(&unsent[..unsent.len().min(CHUNK_BYTES)]) };
        if length == 0 {
            return None;
        }
        let chunk = Chunk::new(unsent[..length].to_vec());
        if stream == Stream::Stderr {
            self.stderr_sent += length;
            Some(StreamEvent::Stderr(chunk))
        } else {
            self.stdout_sent += length;
            Some(StreamEvent::Stdout(chunk))
        }
    }
}
