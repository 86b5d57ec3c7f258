//! Runs a program together with its *peer*, in another sandbox, and carries the bytes that each writes to the other.
//!
//! The peer is the program's tests or its interactor. It knows the right answers, so a link is all that they share.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use flashpan_backend::agent::{Channel, ChannelEvent, ChannelInput};
use flashpan_backend::{Stdin, host_deadline};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{LinkPlacement, Request, Stream};
use flashpan_types::Status;
use flashpan_types::policy::RunSpec;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::cell_run::CellRun;
use crate::cell_sandbox::CellSandbox;
use crate::error::RuntimeError;
use crate::pool::Pool;

/// Once its peer has finished, a program that is not waited for has this long to end by itself.
const EXIT_GRACE: Duration = Duration::from_millis(50);

/// This follows the marker in a peer's offer to stay.
pub(crate) const OFFER_WORD: &str = "next ";

/// A `PeerRequest` says which peer a program gets, and what the peer is to do.
#[derive(Debug)]
pub struct PeerRequest<'a> {
    pub spec: &'a Arc<RunSpec>,
    /// This holds for both programs.
    pub placement: LinkPlacement,
    pub stdin: &'a [u8],
    /// With this, the peer may stay to serve the next program, whose request it then reads from its standard input. It
    /// offers that by ending its standard error with a line of this secret text, `next`, and how many bytes it has
    /// consumed from and written to the link in all, as in `MARKnext 10 20`. It gets its whole time limits
    /// for each request.
    pub next_marker: Option<&'a str>,
    /// With this last argument, the peer can run in the cell of a program that is rewound. It then exits with a code
    /// above 1 unless its request only computes. It must have a `next_marker`.
    pub beside_argument: Option<&'a str>,
    /// Says, given how the peer ended, whether the program is left to run to its own end. Otherwise it is killed.
    pub waits_for_program: fn(&CellRun) -> bool,
}

/// `LinkedRuns` says how a program and its peer ended.
#[derive(Debug)]
pub struct LinkedRuns {
    pub program: CellRun,
    /// A peer that has stayed is reported as having exited with 0.
    pub peer: CellRun,
    /// Whether the program closed the link, as it does by ending, before the peer had closed it or finished.
    pub did_program_hang_up: bool,
}

/// A `Peer` is a peer's run. It makes progress only while it serves a program.
pub(crate) struct Peer {
    spec: Arc<RunSpec>,
    pool: Arc<Pool>,
    link: Channel,
    traffic: Traffic,
    process: PeerProcess,
    pub earlier_use: EarlierUse,
}

/// An `EarlierUse` says what a peer has in common with earlier ones.
#[derive(Debug, Clone, Copy)]
pub(crate) enum EarlierUse {
    None,
    Sandbox,
    /// The peer has stayed, so its earlier work counts towards its memory and output, and waiting for this request
    /// may have used up its time.
    Process,
}

impl EarlierUse {
    /// Says whether a new peer might not have reached the limit that this `run` did.
    pub fn could_explain(self, run: &CellRun) -> bool {
        match self {
            EarlierUse::None => false,
            EarlierUse::Sandbox => run.is_out_of_memory(),
            EarlierUse::Process => !matches!(run.status, Status::Ok | Status::Error),
        }
    }
}

/// `PeerProcess` is the part of a peer that is not its link.
struct PeerProcess {
    running: BoxFuture<'static, Result<(CellSandbox, CellRun), RuntimeError>>,
    stdin: Option<mpsc::Sender<Vec<u8>>>,
    output: mpsc::UnboundedReceiver<(Stream, Vec<u8>)>,
    /// This is how much the peer has printed for the programs that it has stayed after.
    earlier_output_bytes: usize,
}

/// `Traffic` counts the bytes that have crossed a peer's link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Traffic {
    to_peer: u64,
    from_peer: u64,
}

/// A `PeerEnding` says how a peer finished with a program.
enum PeerEnding {
    Exited(Box<CellSandbox>),
    /// The peer offers to stay, and has seen this much traffic.
    Waiting(Traffic),
}

/// A `PeerRemains` is what is left of a peer for the next program.
pub(crate) enum PeerRemains {
    Running(Box<Peer>),
    Sandbox(Option<Box<CellSandbox>>),
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Peer").field("traffic", &self.traffic).finish_non_exhaustive()
    }
}

impl Peer {
    /// Readies a peer in `sandbox`. It starts with the first program that it serves.
    pub async fn new(mut sandbox: CellSandbox, request: &PeerRequest<'_>) -> Result<Peer, RuntimeError> {
        let link = sandbox.open_link(request.spec, request.placement).await?;
        let earlier_use = if sandbox.is_used { EarlierUse::Sandbox } else { EarlierUse::None };
        let (stdin, requests) = mpsc::channel(1);
        let (sender, output) = mpsc::unbounded_channel();
        let spec = Arc::clone(request.spec);
        let pool = Arc::clone(&sandbox.pool);
        let running = Box::pin(async move {
            // The output limit bounds what is queued.
            let mut pass_on = |stream, bytes| drop(sender.send((stream, bytes)));
            let run = sandbox.run_streaming(&spec, Stdin::Requests(requests), &mut pass_on).await?;
            Ok((sandbox, run))
        });
        Ok(Peer {
            spec: Arc::clone(request.spec),
            pool,
            link,
            traffic: Traffic::default(),
            process: PeerProcess { running, stdin: Some(stdin), output, earlier_output_bytes: 0 },
            earlier_use,
        })
    }

    /// Returns the pool that this peer's sandbox came from, if that is the pool of `image`.
    pub fn pool_of(&self, image: &str) -> Option<&Arc<Pool>> {
        (self.spec.image_name() == image).then_some(&self.pool)
    }

    /// Says whether this peer, which has stayed, can serve `request`. Its output limit holds for its whole life, so it
    /// retires while it still has room.
    pub fn suits(&self, request: &PeerRequest<'_>) -> bool {
        request.next_marker.is_some()
            && self.process.earlier_output_bytes < self.spec.limits.output_bytes / 2
            && self.spec.is_same_run(request.spec)
    }

    /// Has this peer, which has stayed, exit. Returns its sandbox if that can serve another cell.
    pub async fn retire(self: Box<Self>) -> Option<CellSandbox> {
        let Peer { spec, link, process: PeerProcess { running, stdin, .. }, .. } = *self;
        drop(stdin);
        let (sandbox, run) = timeout(scaled_timeout(5), running).await.ok()?.ok()?;
        drop(link);
        sandbox.leave_cell(&spec, &run)
    }

    /// Runs `spec` in `sandbox`, linked to this peer, until both have finished.
    pub async fn serve(
        mut self: Box<Self>,
        request: &PeerRequest<'_>,
        sandbox: &mut CellSandbox,
        spec: &RunSpec,
        stdin: &[u8],
    ) -> Result<(LinkedRuns, PeerRemains), RuntimeError> {
        let mut link = sandbox.open_link(spec, request.placement).await?;
        let agent = sandbox.sandbox.agent.handle();
        let (to_program, to_peer) = (link.input(), self.link.input());
        let has_peer_hung_up = AtomicBool::new(false);
        let (mut is_link_closed, mut did_program_hang_up) = (false, false);
        let (program, peer, ending) = {
            let mut running = pin!(sandbox.run(spec, stdin));
            let mut program = None;
            let mut from_peer = pin!(async {
                forward(&mut self.link, &to_program, &mut self.traffic.from_peer).await;
                has_peer_hung_up.store(true, Ordering::Relaxed);
                pending::<Infallible>().await
            });
            let (peer, ending) = {
                let mut from_program = pin!(forward(&mut link, &to_peer, &mut self.traffic.to_peer));
                let mut finishing =
                    pin!(timeout(host_deadline(&request.spec.limits), self.process.finish(request)));
                loop {
                    tokio::select! {
                        biased;
                        never = &mut from_peer => match never {},
                        () = &mut from_program, if !is_link_closed => {
                            is_link_closed = true;
                            // A program that ends for lack of input may do so before the peer's exit is reported.
                            did_program_hang_up = !has_peer_hung_up.load(Ordering::Relaxed);
                        }
                        finished = &mut finishing => {
                            let is_late = |_| RuntimeError::SandboxFailed(anyhow!("the peer's agent missed the deadline"));
                            break finished.map_err(is_late)??;
                        }
                        run = &mut running, if program.is_none() => program = Some(run?),
                    }
                }
            };
            let waits_for_program = (request.waits_for_program)(&peer);
            let stopping = async {
                if waits_for_program {
                    // The peer's last words may still be on their way.
                    return from_peer.await;
                }
                to_program.clone().end();
                loop {
                    // A kill that comes before the program has started does nothing.
                    sleep(EXIT_GRACE).await;
                    agent.open(Request::Kill);
                }
            };
            let program = match program {
                Some(run) => run,
                None => tokio::select! {
                    run = running => run?,
                    never = stopping => match never {},
                },
            };
            (program, peer, ending)
        };
        // Nothing may be sent once a cell has been told to end, and a channel's close is sent as it is dropped.
        drop(link);
        let remains = match ending {
            // Bytes that either side has not consumed would be taken for the next program's.
            PeerEnding::Waiting(seen) if seen == self.traffic && !is_link_closed => {
                self.earlier_use = EarlierUse::Process;
                PeerRemains::Running(self)
            }
            PeerEnding::Waiting(_) => PeerRemains::Sandbox(None),
            PeerEnding::Exited(sandbox) => {
                drop(self);
                PeerRemains::Sandbox(sandbox.leave_cell(request.spec, &peer).map(Box::new))
            }
        };
        Ok((LinkedRuns { program, peer, did_program_hang_up }, remains))
    }
}

impl PeerProcess {
    /// Sends the peer its request, and waits until it has exited or has offered to stay.
    async fn finish(&mut self, request: &PeerRequest<'_>) -> Result<(CellRun, PeerEnding), RuntimeError> {
        if let Some(stdin) = &self.stdin {
            // A peer that has stayed has read its last request, so there is room.
            let _ = stdin.try_send(request.stdin.into());
        }
        if request.next_marker.is_none() {
            self.stdin = None;
        }
        let mut served = CellRun::empty(Instant::now());
        loop {
            tokio::select! {
                biased;
                Some((stream, bytes)) = self.output.recv() => served.add_output(stream, bytes),
                ended = &mut self.running => {
                    let (sandbox, run) = ended?;
                    while let Ok((stream, bytes)) = self.output.try_recv() {
                        served.add_output(stream, bytes);
                    }
                    let run = CellRun { stdout: served.stdout, stderr: served.stderr, ..run };
                    return Ok((run, PeerEnding::Exited(Box::new(sandbox))));
                }
            }
            let output_bytes = served.stdout.len() + served.stderr.len();
            if let Some(seen) = request.next_marker.and_then(|marker| take_offer(&mut served.stderr, marker))
            {
                self.earlier_output_bytes += output_bytes;
                return Ok((served, PeerEnding::Waiting(seen)));
            }
        }
    }
}

/// Passes on and counts what arrives on a link, until its program can write no more. Then closes the other's input.
///
/// Failures are ignored, because a lost agent shows in its program's run.
async fn forward(from: &mut Channel, to: &ChannelInput, count: &mut u64) {
    while let Ok(ChannelEvent::Data(_, bytes)) = from.next().await {
        *count += bytes.len() as u64;
        let _ = to.send(&bytes).await;
    }
    to.clone().end();
}

/// Removes a peer's offer to stay from the end of its standard error, and returns the traffic that the offer names.
fn take_offer(stderr: &mut Vec<u8>, marker: &str) -> Option<Traffic> {
    const MAX_OFFER_BYTES: usize = 128;
    let text = stderr.strip_suffix(b"\n")?;
    let length = text.iter().rev().take(MAX_OFFER_BYTES).take_while(|byte| **byte != b'\n').count();
    let start = text.len() - length;
    let counts = str::from_utf8(&text[start..]).ok()?.strip_prefix(marker)?.strip_prefix(OFFER_WORD)?;
    let (to_peer, from_peer) = counts.split_once(' ')?;
    let seen = Traffic { to_peer: to_peer.parse().ok()?, from_peer: from_peer.parse().ok()? };
    stderr.truncate(start);
    Some(seen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_last_line_with_the_marker_is_an_offer() {
        let mut stderr = b"report\nMARKnext 10 20\n".to_vec();
        assert_eq!(take_offer(&mut stderr, "MARK"), Some(Traffic { to_peer: 10, from_peer: 20 }));
        assert_eq!(stderr, b"report\n");
        for text in ["MARKnext 10 2", "OTHERnext 10 20\n", "MARKnext 10 20\nmore\n", "MARKpassed null\n"] {
            assert_eq!(take_offer(&mut text.into(), "MARK"), None, "{text}");
        }
    }
}
